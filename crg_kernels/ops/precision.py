"""The precision that the kernels compute in."""

import torch
from torch import Tensor

_PIECE_ELEMENTS = 1 << 20


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that results accumulate in: fp32, or fp64 for fp64 inputs."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x.dtype))


def wide_product(x: Tensor, weight: Tensor) -> Tensor:
    """x [N, I] @ weight [O, I].T, with neither the operands nor the result rounded to 16 bits."""
    if x.is_cuda and x.dtype == weight.dtype and x.element_size() == 2:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    dtype = wide_dtype(torch.promote_types(x.dtype, weight.dtype))
    pieces = weight.split(max(_PIECE_ELEMENTS // weight.shape[1], 1))  # This bounds the converted copy.
    with torch.autocast(x.device.type, enabled=False):
        return torch.cat([x.to(dtype) @ piece.to(dtype).T for piece in pieces], 1)
