"""Logits in fp32 from a model's own 16-bit head. Methods subtract logits, and bf16 steps by 0.125 at 16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from crg_kernels.ops.precision import wide_product


class UnroundedHead(TorchFunctionMode):
    def __init__(self, head: Any) -> None:
        super().__init__()
        self._head = head

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is F.linear and not kwargs and args[1] is self._head.weight:
            x, weight, *rest = args
            if weight.is_floating_point() and weight.element_size() == 2 and x.dtype == weight.dtype:
                logits = _Product.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
                return logits + rest[0] if rest and rest[0] is not None else logits
        return function(*args, **kwargs or {})


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight.detach()  # Not save_for_backward, which refuses one made in inference mode.
        return wide_product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.to(ctx.weight.dtype) @ ctx.weight, None
