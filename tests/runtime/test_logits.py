"""A 16-bit model's logits are never rounded to 16 bits, since methods and exact effects subtract them."""

import pytest
import torch

from tests import checks, tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def in_bf16(name="llava"):
    return tiny.model(name).to(DEVICE, torch.bfloat16), tiny.cast(tiny.inputs(name), DEVICE, torch.bfloat16)


@pytest.mark.parametrize("decoder", checks.DECODERS)
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", ["llava", "paligemma2"])
def test_ungated_and_gated_logits_keep_their_low_bits(name, backend, decoder):
    for settings in ({"max_heads": 0}, {}):
        output = checks.gated(*in_bf16(name), 2, settings | {"backend": backend, "decoder": decoder})
        logits = checks.logits_of(output)
        assert (logits != logits.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", ["llava", "qwen3_5_moe"])
def test_exact_effects(name, backend):
    checks.assert_exact_effects_survive_16_bits(*in_bf16(name), backend)
