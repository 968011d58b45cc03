"""How the vision tower and the prefill multiply. They run the model's own modules."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from crg_kernels.models import quantised
from crg_kernels.ops import backends

_PRODUCTS = (
    F.linear,
    F.scaled_dot_product_attention,
    F.conv2d,
    F.conv3d,
    torch.matmul,
    Tensor.matmul,
    torch.bmm,
)
_FEW_ROWS = 4  # Up to here, converting a weight takes longer than multiplying by it.
_SHORT_PROMPT = 128  # Up to here, our kernel for a few rows is quicker than converting the weight.
_FEW_QUERIES = 128  # Up to here, rearranging the keys and values takes too much of our kernel's time.
_CHUNK_ELEMENTS = 1 << 22  # This bounds the fp32 copies.


@contextmanager
def prefilling(model: Any) -> Iterator[None]:
    """Quantised weights are dequantised, as in the fused decoder, and a CPU avoids torch's slow paths."""
    with quantised.dequantising(model), widening(model), _tower_attention(model):
        yield


def widening(model: Any) -> AbstractContextManager[Any]:
    return _Widening(model.dtype) if needs_widening(model) else nullcontext()


def needs_widening(model: Any) -> bool:
    return model.device.type == "cpu" and lacks_instructions(model.dtype) and modes_are_safe()


def modes_are_safe() -> bool:
    """Under a function mode, torch would run a patch of one of its Python functions twice."""
    functions = (x for x in vars(F).values() if isinstance(x, FunctionType))
    return all(x.__globals__.get("__name__", "").partition(".")[0] == "torch" for x in functions)


@cache
def lacks_instructions(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies matrices of this dtype more slowly than fp32 ones."""
    capabilities = torch.cpu.get_capabilities()
    needed = {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
        torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    }
    return dtype in needed and not any(map(capabilities.get, needed[dtype]))


class _Widening(TorchFunctionMode):
    """Computes products of `dtype` in fp32 and rounds the result, as 16-bit instructions would."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _PRODUCTS or torch.compiler.is_compiling() or not self._takes(args[:2], kwargs):
            return function(*args, **kwargs)
        product = self._linear if function is F.linear else partial(self._product, function)
        if torch.is_grad_enabled():  # Autograd would keep the fp32 copies.
            return checkpoint(partial(product, **kwargs), *args, use_reentrant=False)
        return product(*args, **kwargs)

    def _takes(self, operands: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        is_plain = all(type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu for x in operands)
        if len(operands) < 2 or not is_plain or "out" in kwargs or torch.is_autocast_enabled("cpu"):
            return False
        first, second = operands
        has_many_rows = second.ndim > 1 and first.shape[:-1].numel() > _FEW_ROWS
        return has_many_rows and first.dtype == second.dtype == self._dtype

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.flatten(0, -2)
        out = x.new_empty(len(rows), len(weight))
        kernels = backends.choose(x.device, x.dtype).kernels
        is_short = len(rows) <= _SHORT_PROMPT and weight.stride(1) == 1 and not torch.is_grad_enabled()
        if is_short and kernels.name == "cpu":  # It converts the weight as it reads it.
            kernels.linear(rows.contiguous(), weight, out, bias)
        else:
            self._linear_in_pieces(rows, weight, bias, out)
        return out.unflatten(0, x.shape[:-1])

    def _linear_in_pieces(self, rows: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        width = max(_CHUNK_ELEMENTS // weight.shape[1], 1)
        height = max(_CHUNK_ELEMENTS // max(weight.shape[1], min(width, len(weight))), 1)
        for first in range(0, len(weight), width):
            columns = slice(first, first + width)
            wide_weight, wide_bias = weight[columns].float(), None if bias is None else bias[columns].float()
            for start in range(0, len(rows), height):
                part = slice(start, start + height)
                out[part, columns] = F.linear(rows[part].float(), wide_weight, wide_bias)

    def _product(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        def widened(x: Tensor) -> Tensor:
            return x.float() if x.dtype == self._dtype else x

        args, kwargs = tree_map_only(Tensor, widened, (args, kwargs))
        return function(*args, **kwargs).to(self._dtype)


def _tower_attention(model: Any) -> AbstractContextManager[Any]:
    is_faster = model.device.type == "cpu" and model.dtype == torch.bfloat16 and has_slow_bf16_attention()
    return _TowerAttention() if is_faster and modes_are_safe() else nullcontext()


def has_slow_bf16_attention() -> bool:
    """With bf16 instructions and no AMX, torch's attention runs at a fifth of the rate of its products."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16")) and not capabilities.get("amx_bf16")


class _TowerAttention(TorchFunctionMode):
    """Runs unmasked attention on our kernel."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not F.scaled_dot_product_attention or not self._takes(args, kwargs):
            return function(*args, **kwargs)
        q, k, v = args
        out = torch.empty_like(q)
        scale = q.shape[-1] ** -0.5 if kwargs.get("scale") is None else kwargs["scale"]
        backends.choose(q.device, q.dtype).kernels.full_attention(q, k, v, scale, out)
        return out

    def _takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        is_unmasked = kwargs.get("attn_mask") is None and not kwargs.get("is_causal")
        if len(args) != 3 or not is_unmasked or kwargs.get("dropout_p") or torch.compiler.is_compiling():
            return False
        q = args[0]
        are_alike = all(x.shape == q.shape and x.dtype == torch.bfloat16 and x.stride(-1) == 1 for x in args)
        needs_gradient = any(x.requires_grad for x in args)
        return are_alike and q.is_cpu and q.ndim == 4 and q.shape[2] > _FEW_QUERIES and not needs_gradient
