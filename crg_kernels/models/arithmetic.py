"""How the vision tower and the prefill multiply. They run the model's own modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from crg_kernels.models import quantised

_OTHER_PRODUCTS = (F.scaled_dot_product_attention, F.conv2d, F.conv3d, torch.matmul, Tensor.matmul, torch.bmm)
_FEW_ROWS = 4  # Up to here, converting a weight takes longer than multiplying by it.
_CHUNK_ELEMENTS = 1 << 22  # This bounds the fp32 copies.


@contextmanager
def prefilling(model: Any) -> Iterator[None]:
    """Quantised weights are dequantised, as in the fused decoder, and slow 16-bit products run in fp32."""
    is_slow = model.device.type == "cpu" and lacks_instructions(model.dtype)
    with quantised.dequantising(model), Widening(model.dtype) if is_slow else nullcontext():
        yield


@cache
def lacks_instructions(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies matrices of this dtype more slowly than fp32 ones."""
    capabilities = torch.cpu.get_capabilities()
    needed = {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
        torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    }
    return dtype in needed and not any(map(capabilities.get, needed[dtype]))


class Widening(TorchFunctionMode):
    """Computes products of `dtype` in fp32 and rounds the result, as 16-bit instructions would."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.linear and self._takes(args[:2], kwargs):
            return self._linear(*args, **kwargs)
        if function in _OTHER_PRODUCTS and self._takes(args[:2], kwargs):
            return self._product(function, args, kwargs)
        return function(*args, **kwargs)

    def _takes(self, operands: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        is_plain = all(type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu for x in operands)
        if len(operands) < 2 or not is_plain or "out" in kwargs or torch.is_autocast_enabled("cpu"):
            return False
        return all(x.dtype == self._dtype for x in operands) and operands[0].shape[:-1].numel() > _FEW_ROWS

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.flatten(0, -2)
        out = x.new_empty(len(rows), len(weight))
        width = max(_CHUNK_ELEMENTS // weight.shape[1], 1)
        height = max(_CHUNK_ELEMENTS // max(weight.shape[1], min(width, len(weight))), 1)
        for first in range(0, len(weight), width):
            columns = slice(first, first + width)
            wide_weight, wide_bias = weight[columns].float(), None if bias is None else bias[columns].float()
            for start in range(0, len(rows), height):
                part = slice(start, start + height)
                out[part, columns] = F.linear(rows[part].float(), wide_weight, wide_bias)
        return out.unflatten(0, x.shape[:-1])

    def _product(self, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        def widened(x: Tensor) -> Tensor:
            return x.float() if x.dtype == self._dtype else x

        args, kwargs = tree_map_only(Tensor, widened, (args, kwargs))
        return function(*args, **kwargs).to(self._dtype)
