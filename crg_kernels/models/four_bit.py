"""The input gradient of bitsandbytes' 4-bit product on a CPU with AVX512-BF16.

There the first forward without gradients repacks the weights, for a kernel that has no backward.
Giving that kernel one leaves the weights and the stock model's results as they are.
"""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor


def register_gradient() -> None:
    if "bitsandbytes" in sys.modules:
        _register()


@cache
def _register() -> None:
    name = "bitsandbytes::gemv_4bit"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Autograd"):
        torch.library.register_autograd(name, _backward, setup_context=_keep_weight)


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.weight = inputs[1:]  # Not save_for_backward, which refuses weights repacked in inference mode.


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    from bitsandbytes import functional

    weight, shape, absmax, code, blocksize = ctx.weight
    quant_type = "fp4" if code[1] > 0 else "nf4"  # As the kernel tells them apart.
    state: Any = functional.QuantState(absmax, shape, code, blocksize, quant_type, grad.dtype)
    if absmax.ndim == 2:  # Repacked, with the scales as [block, output].
        state.absmax = absmax.T.flatten().float()
        state.packing_format_for_cpu = True
        state.original_qshape = (weight.numel(), 1)
        state.original_nested = False
        state.original_dtype = grad.dtype
        weight, state = functional._convert_weight_packed_for_cpu_inverse(weight, state)
    return grad @ functional.dequantize_4bit(weight, state), None, None, None, None, None
