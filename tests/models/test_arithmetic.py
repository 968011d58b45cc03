"""16-bit towers and prefills on a CPU that has no instructions for them."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import crg_kernels as crg
from crg_kernels.models import arithmetic
from tests import checks, tiny

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


class Products(TorchDispatchMode):
    """Notes the dtype of each matrix product with many rows."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and len(out) > 8:
            self.dtypes.add(out.dtype)
        return out


@pytest.fixture(autouse=True)
def _no_instructions(monkeypatch):
    monkeypatch.setattr(arithmetic, "lacks_instructions", lambda dtype: dtype.itemsize == 2)
    monkeypatch.setattr(arithmetic, "_SHORT_PROMPT", 20)
    monkeypatch.setattr(arithmetic, "_CHUNK_ELEMENTS", 1500)


@pytest.mark.parametrize("decoder", checks.DECODERS)
@checks.over_both_main_methods
@each_dtype
def test_generate_multiplies_in_fp32_and_leaves_stock_alone(method, decoder, dtype):
    model, inputs = tiny.model().to(dtype), tiny.cast(tiny.inputs(), dtype)
    with checks.enable(model, decoder=decoder, backend="cpu"), Products() as ours:
        model.generate(**inputs, max_new_tokens=2)
    with Products() as stock:
        model.generate(**inputs, max_new_tokens=2)
    assert (ours.dtypes, stock.dtypes) == ({torch.float32}, {dtype})


@each_dtype
def test_gates_by_hand_multiply_in_fp32_and_keep_their_gradient(dtype):
    def gradient(model, inputs):
        text = torch.ones(4, 6, requires_grad=True)
        with crg.gated(model.requires_grad_(), text=text):
            with Products() as products:
                logits = model(**inputs).logits
            logits[0, -1, 20].backward()
        assert products.dtypes == {torch.float32}
        return text.grad

    got = gradient(tiny.model().to(dtype), tiny.cast(tiny.inputs(), dtype))
    assert checks.relative_error(got, gradient(tiny.model(), tiny.inputs())) < 0.15


@each_dtype
@pytest.mark.parametrize("tokens", [5, 33])
@torch.no_grad()
def test_a_product_is_the_exact_one_rounded_once(dtype, tokens):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((2, tokens, 100), (70, 100), (70,)))
    with arithmetic.widening(tiny.model().to(dtype)):
        got = F.linear(x, weight, bias)
    exact = F.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


def test_only_a_towers_unmasked_attention_runs_on_our_kernel(monkeypatch):
    from crg_kernels.ops.cpu import CpuKernels

    model, inputs = tiny.model().bfloat16(), tiny.cast(tiny.inputs(), torch.bfloat16)
    monkeypatch.setattr(arithmetic, "has_slow_bf16_attention", lambda: False)
    expected = checks.gated(model, inputs, 1)
    queries, kernel = [], CpuKernels.full_attention
    monkeypatch.setattr(
        CpuKernels, "full_attention", lambda *args: queries.append(args[1].shape[2]) or kernel(*args)
    )
    monkeypatch.setattr(arithmetic, "has_slow_bf16_attention", lambda: True)
    monkeypatch.setattr(arithmetic, "_FEW_QUERIES", 4)
    got = checks.gated(model, inputs, 1)
    assert set(queries) == {17}  # The patches and the class token.
    assert checks.relative_error(got.routes.visual, expected.routes.visual) < 0.1


@each_dtype
def test_a_patched_function_of_torchs_runs_once(dtype, monkeypatch):
    model, inputs, silu = tiny.model().to(dtype), tiny.cast(tiny.inputs(), dtype), F.silu
    assert arithmetic.modes_are_safe()
    monkeypatch.setattr(F, "silu", lambda *args, **kwargs: 2 * silu(*args, **kwargs))
    expected = checks.logits_of(checks.stock(model, inputs, 1))
    got = checks.logits_of(checks.gated(model, inputs, 1, {"max_heads": 0}))
    assert checks.relative_error(got, expected) < 0.05
