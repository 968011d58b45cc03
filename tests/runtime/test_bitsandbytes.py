"""Quantised weights, on each of the paths that bitsandbytes takes on some CPU."""

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

import crg_kernels as crg
from crg_kernels.models import quantised
from tests import checks, tiny

bitsandbytes = pytest.importorskip("bitsandbytes")
UNQUANTISED = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
KINDS = {
    "int8": {"load_in_8bit": True},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested fp4": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "nf4 stored as bf16": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_quant_storage": "bfloat16",
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.model(hidden_size=192, intermediate_size=128, head_dim=32, initializer_range=0.07)
    model.save_pretrained(folder := tmp_path_factory.mktemp("wide"))
    return folder


def load(folder, repacks=False, dtype=torch.float32, **options):
    quantisation = BitsAndBytesConfig(llm_int8_skip_modules=UNQUANTISED, **options)
    model = AutoModelForImageTextToText.from_pretrained(
        folder, quantization_config=quantisation, device_map="cpu", dtype=dtype
    )
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = repacks
    return model


def dequantised(folder, model):
    """A plain model with the weights that bitsandbytes says these stand for."""
    plain = AutoModelForImageTextToText.from_pretrained(folder, dtype=model.dtype).requires_grad_(False)
    for name, module in model.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            plain.get_submodule(name).weight.copy_(weight)
        elif isinstance(module, bitsandbytes.nn.Linear8bitLt):
            weight = bitsandbytes.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
            plain.get_submodule(name).weight.copy_(weight)
    return plain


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


@checks.over_both_main_methods
@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_are_the_references_on_the_dequantised_weights(folder, kind, method):
    model = load(folder, repacks=True, **KINDS[kind])
    plain, before = dequantised(folder, model), checks.state_of(model)
    for rows in (tiny.ONE, tiny.PADDED):
        expected = checks.reference(plain, tiny.inputs(rows=rows))
        for lookahead in (0, 3, "auto"):
            settings = {"decoder": "fused", "lookahead": lookahead}
            checks.assert_same(checks.gated(model, tiny.inputs(rows=rows), settings=settings), expected)
    assert checks.state_of(model) == before


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("kind", ["int8", "nested fp4"])
def test_the_other_backends(folder, kind, backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("the GPU tests run the Triton backend")
    model = load(folder, **KINDS[kind])
    layer = model.get_decoder().layers[0].mlp.up_proj
    x, out = torch.randn(3, layer.in_features), torch.empty(3, layer.out_features)
    crg.ops.kernels(backend, x.device, x.dtype).linear(x, quantised.weight_of(layer, x.dtype), out)
    torch.testing.assert_close(out, dequantised(folder, model).get_decoder().layers[0].mlp.up_proj(x))


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_adapters_on_quantised_weights(folder, kind):
    model = load(folder, **KINDS[kind])
    plain = dequantised(folder, model)
    for each in (model, plain):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=r".*language_model.*_proj", init_lora_weights=False)
        peft.get_peft_model(each, config).eval()
    got = checks.gated(model, tiny.inputs(), settings={"decoder": "fused"})
    checks.assert_same(got, checks.reference(plain, tiny.inputs()))


@pytest.mark.parametrize("decoder", checks.DECODERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_the_effects_are_near_those_of_bitsandbytes_own_arithmetic(folder, kind, dtype, decoder):
    model = load(folder, dtype=dtype, **KINDS[kind])
    checks.assert_close_on_the_same_tokens(model, tiny.cast(tiny.inputs(), dtype), 0.15, {"decoder": decoder})


def test_blocks_that_span_rows_go_to_the_general_decoder(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    with pytest.warns(crg.CRGWarning, match="a form that no kernel reads"):
        checks.enable(load(tmp_path, **KINDS["nf4"]))


@pytest.mark.usefixtures("avx512_bf16")
@pytest.mark.parametrize("decoder", checks.DECODERS)
@pytest.mark.parametrize("stock_call_first", [False, True])
@pytest.mark.parametrize(("kind", "nested"), [("fp4", False), ("nf4", True)])
def test_repacked_weights_give_the_effects_of_plain_ones(folder, kind, nested, stock_call_first, decoder):
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    model, inputs = load(folder, repacks=True, **options), tiny.inputs()
    if stock_call_first:
        with torch.inference_mode():
            model.generate(**inputs, max_new_tokens=2)
    got = crg.effects(model, config=crg.CRGConfig(decoder=decoder), **inputs)
    expected = crg.effects(load(folder, **options), **inputs)
    state = model.get_decoder().layers[1].mlp.up_proj.weight.quant_state
    assert getattr(state, "packing_format_for_cpu", False) == (stock_call_first or decoder == "general")
    assert got.token == expected.token
    assert checks.relative_error(got.visual, expected.visual) < 0.05
    assert checks.relative_error(got.text, expected.text) < 0.05
    checks.assert_close_on_the_same_tokens(model, inputs, 0.15, {"decoder": decoder})
