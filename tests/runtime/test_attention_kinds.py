"""Models loaded with each kind of attention. Only the GPU kernels are stood in for."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations import flex_attention as flex_integration
from transformers.integrations.flash_attention import flash_attention_forward

import crg_kernels as crg
from tests import checks, tiny

HUB_KERNEL = "kernels-community/flash-attn2"
KINDS = ["flash_attention_2", "flash_attention_3", HUB_KERNEL, "flex_attention", "eager"]


def dense(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """flash_attn_func, whose mask is aligned to the last key."""
    distance = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    seen = (distance >= 0) if causal else torch.ones_like(distance, dtype=torch.bool)
    if window_size[0] >= 0:
        seen &= distance <= window_size[0]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, seen, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def ragged(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
):
    """flash_attn_varlen_func."""
    queries = q.split(cu_seqlens_q.diff().tolist())
    keys, values = (x.split(cu_seqlens_k.diff().tolist()) for x in (k, v))
    rows = zip(queries, keys, values, strict=True)
    return torch.cat(
        [dense(a[None], b[None], c[None], 0, softmax_scale, causal, window_size)[0] for a, b, c in rows]
    )


@pytest.fixture(params=KINDS)
def load(request, monkeypatch):
    def kernels(name, *_, **__):
        assert name == request.param
        return dense, ragged, None, flash_utils._pad_input, flash_utils._unpad_input

    def uncompiled_flex(query, key, value, training=False, **options):
        return flex_attention(query, key, value, **options)

    def uncompiled_block_mask(*args, create=masking_utils.create_block_mask, **options):
        return create(*args, **options | {"_compile": False})

    monkeypatch.setattr(flash_utils, "_lazy_imports", kernels)
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)
    monkeypatch.setattr(flex_integration, "compile_friendly_flex_attention", uncompiled_flex)
    monkeypatch.setattr(masking_utils, "create_block_mask", uncompiled_block_mask)
    monkeypatch.setitem(AttentionInterface._global_mapping, HUB_KERNEL, flash_attention_forward)
    monkeypatch.setitem(
        AttentionMaskInterface._global_mapping, HUB_KERNEL, masking_utils.flash_attention_mask
    )

    def loaded(name):
        model = tiny.model(name)
        model.get_decoder().config._attn_implementation_internal = request.param
        return model

    return loaded


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("decoder", checks.DECODERS)
@checks.over_both_main_methods
def test_gated_tokens_are_those_with_sdpa(method, load, decoder):
    inputs = tiny.inputs("llava_next", tiny.PADDED)  # Its window is shorter than the answer's end.
    model, expected = load("llava_next"), checks.reference(tiny.model("llava_next"), inputs, 4)
    checks.assert_same(checks.gated(model, inputs, 4, {"decoder": decoder}), expected)
    checks.assert_same(checks.reference(model, inputs, 4), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_plain_forward_and_gates_by_hand_use_the_models_own_attention(load):
    inputs = tiny.inputs("qwen2_5_vl")
    model, plain = load("qwen2_5_vl"), tiny.model("qwen2_5_vl")
    with checks.enable(model):
        assert checks.relative_error(model(**inputs).logits, plain(**inputs).logits) < 1e-5
    with crg.gated(model, visual=0.3, positions="all"), crg.gated(plain, visual=0.3, positions="all"):
        assert checks.relative_error(model(**inputs).logits, plain(**inputs).logits) < 1e-5
