"""A model's own 16-bit linear layers on a backend's kernels, for the general decoder.

The head's result stays in fp32, because methods subtract logits, and bf16 steps by 0.125 at 16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from crg_kernels import ops


class KernelProducts(TorchFunctionMode):
    """It takes the head, and with `all_layers` the others too. No weight gets a gradient."""

    def __init__(self, head: Any, backend: ops.Backend, all_layers: bool) -> None:
        super().__init__()
        self._head, self._backend, self._all_layers = head, backend, all_layers

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not F.linear or kwargs or not self._takes(*args[:2]):
            return function(*args, **kwargs or {})
        x, weight = args[:2]
        bias = args[2] if len(args) > 2 else None
        kernels = ops.kernels(self._backend, x.device, x.dtype)
        dtype = torch.float32 if weight is self._head.weight else x.dtype
        product = _Product.apply if x.requires_grad and torch.is_grad_enabled() else _product
        return product(x, _Layer(weight, bias, kernels, dtype))

    def _takes(self, x: Tensor, weight: Tensor) -> bool:
        is_wanted = self._all_layers or weight is self._head.weight
        if not is_wanted or type(weight) not in (nn.Parameter, Tensor):
            return False
        is_16_bit = x.dtype == weight.dtype and x.dtype in (torch.bfloat16, torch.float16)
        return is_16_bit and weight.ndim == 2 and weight.stride(1) == 1 and x.device == weight.device


class _Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    kernels: ops.Kernels
    dtype: torch.dtype  # Of its result.


def _product(x: Tensor, layer: _Layer) -> Tensor:
    out = x.new_empty((*x.shape[:-1], len(layer.weight)), dtype=layer.dtype)
    with torch.no_grad():
        layer.kernels.linear(_rows(x), layer.weight, _rows(out), layer.bias)
    return out


def _rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: _Layer) -> Tensor:
        ctx.layer = layer  # Not save_for_backward, which refuses a weight made in inference mode.
        return _product(x, layer)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        weight = ctx.layer.weight
        dx = weight.new_empty((*grad.shape[:-1], weight.shape[1]))
        ctx.layer.kernels.linear_backward(_rows(grad), weight, _rows(dx))
        return dx, None
