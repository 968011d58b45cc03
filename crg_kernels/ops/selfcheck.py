"""A small run of every kernel against torch, made before a backend is trusted on a device."""

import torch
from torch import Tensor

from crg_kernels.errors import BackendError
from crg_kernels.ops.contract import Attention, Kernels


def check(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    """Raise BackendError if any kernel disagrees with torch."""
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-4)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        # The expected values come from the CPU, where no TF32 setting can blur them.
        expected = _run_all(Kernels(), torch.device("cpu"), dtype, torch.float64)
        for name, got in _run_all(kernels, device, dtype, dtype).items():
            error = float((got.cpu() - expected[name]).norm() / expected[name].norm())
            # Triton leaves the matmuls and full attention to torch, whose precision is the user's choice.
            if not error <= (max(tolerance, 1e-2) if name.startswith(("linear", "full")) else tolerance):
                raise BackendError(f"its {name} differs from torch's by {error:.2g}")


def _run_all(
    kernels: Kernels, device: torch.device, rounded: torch.dtype, dtype: torch.dtype
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)  # The user's random stream must not move.
    results: dict[str, Tensor] = {}

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(rounded).to(device, dtype)

    def result(name: str, *shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return results.setdefault(name, torch.zeros(shape, device=device, dtype=dtype))

    q, k, v, grad = (random(1, 2, heads, 64) for heads in (4, 2, 2, 4))
    kinds = (torch.arange(144, device=device)[None] // 7 % 3 - 1).to(torch.int8)
    span = torch.tensor([[[0, 144], [5, 131]]], dtype=torch.int32, device=device)
    gates = random(1, 2, 4, 2, dtype=torch.float32)
    a = Attention(q, k, v, random(1, 2, 144, 64), random(1, 2, 144, 64), kinds, span, gates, 0.125)
    routes = result("routes", 1, 2, 4, 2, 64, dtype=torch.float32)
    stats, effects = (result(name, 1, 2, 4, 2, dtype=torch.float32) for name in ("softmax", "effects"))
    kernels.attention(a, result("attention", *q.shape), routes, stats)
    gradients = result("dq", *q.shape), result("dk", *k.shape), result("dv", *v.shape)
    kernels.attention_backward(a, grad, routes, stats, effects, *gradients)

    kernels.full_attention(a.keys, a.values, a.keys, 0.125, result("full_attention", *a.keys.shape))

    x, y, weight = random(2, 64), random(2, 64), random(64, 64)
    kernels.linear(x, weight, result("linear", 2, 64), weight[0], y)
    kernels.linear_backward(x, weight, result("linear_backward", 2, 64))
    kernels.rms_norm(x, weight[0], 1e-6, result("rms_norm", 2, 64), offset=1.0)
    kernels.rms_norm_backward(y, x, weight[0], 1e-6, result("rms_norm_backward", 2, 64), offset=1.0)
    cos, sin = random(2, 2, 16, dtype=torch.float32)
    kernels.rope(result("rope", 2, 64).copy_(x), cos, sin)
    kernels.swiglu(x, y, result("swiglu", 2, 64))
    kernels.swiglu_backward(weight[:2], x, y, result("d_gate", 2, 64), result("d_up", 2, 64))
    kernels.geglu(x, y, result("geglu", 2, 64))
    kernels.geglu_backward(weight[:2], x, y, result("GELU's d_gate", 2, 64), result("GELU's d_up", 2, 64))
    kernels.scale(x, 0.5, result("scale", 2, 64).copy_(y), accumulate=True)
    return results
