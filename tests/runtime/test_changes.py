"""The fused decoder gives way to the general one, and says so, whenever the code that it bypasses changes."""

import functools
import warnings

import pytest
import torch
from torch import nn
from transformers import AttentionInterface, LlavaForConditionalGeneration
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama as llama
from transformers.models.phi3 import modeling_phi3 as phi3
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

import crg_kernels as crg
from crg_kernels.runtime.fused.passes import Passes
from tests import checks, tiny

INPUTS = tiny.inputs()


def scaled(owner, name):
    """A patch that is far too slight for any tolerance to notice, and that takes the original's names."""

    def patch(model, monkeypatch):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *x, **y: original(*x, **y) * 0.999))

    return patch


def wrapped(owner, name):
    def patch(model, monkeypatch):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *x, **y: original(*x, **y)))

    return patch


def global_hook(model, monkeypatch):
    def hook(module, args, output):
        return output * 0.999 if isinstance(module, llama.LlamaMLP) else None

    monkeypatch.setitem(nn.modules.module._global_forward_hooks, -1, hook)


def mlp_of(model):
    return model.get_decoder().layers[2].mlp


CHANGES = {
    "LlamaMLP.forward has been patched": scaled(llama.LlamaMLP, "forward"),
    "Linear.forward has been patched": scaled(nn.Linear, "forward"),
    "silu has been patched": scaled(nn.functional, "silu"),
    "rotate_half has been patched": scaled(llama, "rotate_half"),
    "apply_rotary_pos_emb has been patched": wrapped(llama, "apply_rotary_pos_emb"),
    "Generation.forward has been patched": wrapped(LlavaForConditionalGeneration, "forward"),
    "LlamaRMSNorm.forward has been patched": lambda _, patch: patch.setattr(
        llama.LlamaRMSNorm, "forward", phi3.Phi3RMSNorm.forward
    ),
    "a global module hook": global_hook,
    "LlamaMLP has a hook": lambda model, _: mlp_of(model).register_full_backward_hook(lambda *_: None),
    "an added tensor, scale": lambda model, _: mlp_of(model).register_buffer("scale", torch.ones(1)),
    "an added module": lambda model, _: mlp_of(model).add_module("adapter", nn.Linear(2, 2)),
    "its act_fn is a": lambda model, _: mlp_of(model).add_module("act_fn", nn.GELU()),
}


def crg_warnings(caught):
    return [str(warning.message) for warning in caught if warning.category is crg.CRGWarning]


@pytest.mark.parametrize("enable_first", [True, False])
@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_takes_effect_and_is_named_once(reason, enable_first, monkeypatch):
    model = tiny.model()
    with warnings.catch_warnings(record=True, action="always") as caught:
        if enable_first:
            checks.enable(model)
        CHANGES[reason](model, monkeypatch)
        if not enable_first:
            checks.enable(model)
        model.generate(**INPUTS, max_new_tokens=1)
        got = model.generate(**INPUTS, max_new_tokens=4, **checks.EVERYTHING)
    (message,) = crg_warnings(caught)
    assert reason in message
    checks.assert_same(got, checks.reference(model, INPUTS, 4))


def own_experts_function(model, monkeypatch):
    stock = ALL_EXPERTS_FUNCTIONS["batched_mm"]
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._local_mapping, "batched_mm", lambda *args: stock(*args))
    model.set_experts_implementation("batched_mm")


def swap_recurrent_layers(model, monkeypatch):
    layers = model.get_decoder().layers
    layers[0], layers[2] = layers[2], layers[0]


def delta_net_of(model):
    return model.get_decoder().layers[0].linear_attn


HYBRID_CHANGES = {
    "Experts.forward has been patched": wrapped(qwen.Qwen3_5MoeExperts, "forward"),
    "_apply_gate has been patched": wrapped(qwen.Qwen3_5MoeExperts, "_apply_gate"),
    "a replaced _apply_gate": lambda model, _: vars(mlp_of(model).experts).update(_apply_gate=abs),
    "_norm has been patched": wrapped(qwen.Qwen3_5MoeRMSNorm, "_norm"),
    "'batched_mm' of its experts": own_experts_function,
    "l2norm has been patched": wrapped(qwen, "l2norm"),
    "causal_conv1d_update has been patched": wrapped(qwen, "causal_conv1d_update"),
    "an added tensor, bias": lambda model, _: mlp_of(model).gate.register_buffer("bias", torch.ones(3)),
    "its convolution is 'relu'": lambda model, _: vars(delta_net_of(model)).update(activation="relu"),
    "its gated norm is 'relu'": lambda model, _: vars(delta_net_of(model).norm).update(activation="relu"),
    "reordered": swap_recurrent_layers,
}


@pytest.mark.parametrize("reason", HYBRID_CHANGES)
def test_a_change_to_experts_or_to_a_recurrent_layer_is_named(reason, monkeypatch):
    model = tiny.model("qwen3_5_moe")
    HYBRID_CHANGES[reason](model, monkeypatch)
    with pytest.raises(crg.UnsupportedError, match=reason):
        checks.enable(model, decoder="fused")


def test_the_fused_decoder_returns_when_the_patch_goes(monkeypatch):
    model = tiny.model()
    checks.enable(model, decoder="fused")
    with monkeypatch.context() as patch:
        global_hook(model, patch)
        with pytest.raises(crg.UnsupportedError, match="global module hook"):
            model.generate(**INPUTS, max_new_tokens=1)
    got = model.generate(**INPUTS, max_new_tokens=4, **checks.EVERYTHING)
    checks.assert_same(got, checks.reference(model, INPUTS, 4))


@pytest.mark.parametrize(
    ("region", "buffer", "reason"),
    [("upper_layers", "logits", "the model's logits"), ("backward", "effects", "autograd's effects")],
)
def test_a_failed_self_check_is_named(region, buffer, reason, monkeypatch):
    original = getattr(Passes, region)

    def faulty(passes, *args, **kwargs):
        original(passes, *args, **kwargs)
        getattr(passes, buffer).mul_(1.05)

    monkeypatch.setattr(Passes, region, faulty)
    model = tiny.model()
    with pytest.warns(crg.CRGWarning, match=f"does not reproduce {reason}"):
        got = checks.gated(model, INPUTS, 4, {"backend": "torch"})
    checks.assert_same(got, checks.reference(model, INPUTS, 4))


def test_only_an_unasked_for_general_decoder_is_announced():
    look_alike = tiny.model(model_type="granite", head_dim=8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        checks.gated(tiny.model(), INPUTS, 1)
        checks.gated(look_alike, INPUTS, 1, {"decoder": "general"})
        assert crg_warnings(caught) == []
        checks.gated(look_alike, INPUTS, 1)
    (message,) = crg_warnings(caught)
    assert "GraniteModel is not a Llama" in message


def test_a_users_attention_function_is_not_bypassed_in_silence():
    AttentionInterface.register("mine", lambda *args, **kwargs: sdpa_attention_forward(*args, **kwargs))
    with pytest.warns(crg.CRGWarning, match="'mine' is not transformers' own"):
        crg.enable(tiny.model(attention="mine"), config=checks.CONFIG)
