"""Unmerged PEFT adapters. The reference runs them through PEFT's own forward."""

import pytest
import torch

import crg_kernels as crg
from tests import checks, tiny

peft = pytest.importorskip("peft")

INPUTS = tiny.inputs(rows=tiny.PADDED)
EVERY_PROJECTION = r".*language_model.*_proj|lm_head"
each_decoder = pytest.mark.parametrize("decoder", checks.DECODERS)


def lora(targets=EVERY_PROJECTION, **options):
    return peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)


def generate(adapted, inputs=INPUTS):
    return adapted.generate(**inputs, max_new_tokens=10, **checks.EVERYTHING)


@pytest.mark.parametrize("enable_first", [False, True])
@each_decoder
@checks.over_both_main_methods
def test_adapters_on_disabled_and_merged(method, decoder, enable_first):
    model = tiny.model()
    plain = checks.reference(model, INPUTS)
    if enable_first:
        checks.enable(model, decoder=decoder)
    adapted = peft.get_peft_model(model, lora(lora_alpha=12, lora_dropout=0.1)).eval()
    if not enable_first:
        checks.enable(adapted, decoder=decoder)
    got = generate(adapted)
    assert not torch.equal(got.sequences, plain.sequences)
    assert all(weight.grad is None for weight in adapted.parameters())
    with adapted.disable_adapter():
        checks.assert_same(generate(adapted), plain)
    adapted.merge_adapter()
    checks.assert_same(generate(adapted), got)
    adapted.unmerge_adapter()
    merged = adapted.merge_and_unload()
    checks.assert_same(generate(merged), got)
    checks.assert_same(got, checks.reference(merged, INPUTS))


@each_decoder
@checks.over_both_main_methods
def test_switching_combining_and_training_adapters(method, decoder):
    adapted = peft.get_peft_model(tiny.model(), lora(), "first")
    adapted.add_adapter("second", lora(r".*language_model.*(q|down)_proj", r=3, use_rslora=True))
    model = adapted.eval().get_base_model()
    checks.enable(adapted, decoder=decoder)
    answers = set()
    for active in ("first", "second", ["first", "second"], "first"):
        adapted.base_model.set_adapter(active)
        checks.assert_same(got := generate(adapted), checks.reference(model, INPUTS))
        answers.add(str(got.sequences))
        model.lm_head.lora_B["first"].weight.data.mul_(-2)  # As a step of training would, in place.
    assert len(answers) == 4


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
@pytest.mark.parametrize("lookahead", [0, 3])
def test_in_other_families(name, lookahead):
    model, inputs = tiny.model(name), tiny.inputs(name, tiny.PADDED)
    adapted = peft.get_peft_model(model, lora(r".*language_model.*_proj")).eval()
    checks.enable(adapted, decoder="fused", lookahead=lookahead)
    checks.assert_same(generate(adapted, inputs), checks.reference(model, inputs))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_fp32_adapters_on_a_16_bit_model(backend):
    model = tiny.model().half()
    peft.get_peft_model(model, lora()).eval()
    assert model.lm_head.lora_A["default"].weight.dtype == torch.float32
    settings = {"decoder": "fused", "backend": backend}
    checks.assert_close_on_the_same_tokens(model, tiny.cast(INPUTS, torch.float16), 0.03, settings)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"use_dora": True}, "is a Dora"), ({"lora_bias": True}, "more than two")],
    ids=str,
)
def test_other_kinds_of_adapter_take_the_general_decoder(options, reason):
    model = tiny.model(attention_bias=True)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=r".*language_model.*q_proj", **options)
    )
    with pytest.warns(crg.CRGWarning, match=reason):
        got = checks.gated(adapted.eval(), INPUTS)
    checks.assert_same(got, checks.reference(model, INPUTS))
