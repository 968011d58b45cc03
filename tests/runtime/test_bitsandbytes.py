"""Quantised weights, on each of the paths that bitsandbytes takes on some CPU."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

import crg_kernels as crg
from tests import checks, tiny

bitsandbytes = pytest.importorskip("bitsandbytes")
UNQUANTISED = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.model(hidden_size=192, intermediate_size=128, head_dim=32, initializer_range=0.07)
    model.save_pretrained(folder := tmp_path_factory.mktemp("wide"))
    return folder


def load(folder, repacks=False, **options):
    quantisation = BitsAndBytesConfig(llm_int8_skip_modules=UNQUANTISED, **options)
    model = AutoModelForImageTextToText.from_pretrained(
        folder, quantization_config=quantisation, device_map="cpu"
    )
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = repacks
    return model


def repacked_product(x, packed, shape, absmax, code, blocksize):
    """The AVX512-BF16 kernel. A byte holds two neighbours in a row, among blocks of 32 rows."""
    nibbles = torch.cat([packed.view(-1, 32) & 15, packed.view(-1, 32) >> 4], 1)
    levels = nibbles.view(shape[0] // 32, shape[1] // 2, 32, 2).transpose(1, 2).reshape(shape)
    weight = code[levels.long()] * absmax.T.repeat_interleave(blocksize, 1)
    return (x.bfloat16().float() @ weight.T).to(x.dtype)


@pytest.fixture
def avx512_bf16():
    with torch.library._scoped_library("bitsandbytes", "IMPL") as library:
        if not bitsandbytes.functional.has_avx512bf16():
            library.impl("gemv_4bit", repacked_product, "CPU")
        yield


@pytest.mark.parametrize("bits", [4, 8])
def test_the_effects_are_the_references(folder, bits):
    model = load(folder, **{f"load_in_{bits}bit": True})
    assert f"Linear{bits}bit" in type(model.get_decoder().layers[1].mlp.up_proj).__name__
    checks.assert_close_on_the_same_tokens(model, tiny.inputs(), 0.15)


@pytest.mark.usefixtures("avx512_bf16")
@pytest.mark.parametrize("stock_call_first", [False, True])
@pytest.mark.parametrize(("kind", "nested"), [("fp4", False), ("nf4", True)])
def test_repacked_weights_give_the_effects_of_plain_ones(folder, kind, nested, stock_call_first):
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    model, inputs = load(folder, repacks=True, **options), tiny.inputs()
    if stock_call_first:
        with torch.inference_mode():
            model.generate(**inputs, max_new_tokens=2)
    got, expected = crg.effects(model, **inputs), crg.effects(load(folder, **options), **inputs)
    assert model.get_decoder().layers[1].mlp.up_proj.weight.quant_state.packing_format_for_cpu
    assert got.token == expected.token
    assert checks.relative_error(got.visual, expected.visual) < 0.05
    assert checks.relative_error(got.text, expected.text) < 0.05
    checks.assert_close_on_the_same_tokens(model, inputs, 0.15)
