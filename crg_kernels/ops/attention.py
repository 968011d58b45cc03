"""Route attention on plain tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from crg_kernels.errors import InputError
from crg_kernels.ops.backends import Backend, kernels
from crg_kernels.ops.contract import Attention
from crg_kernels.ops.library import empty_per_route, gradients, packed
from crg_kernels.ops.precision import wide_dtype


class Split(NamedTuple):
    """The result of `split_routes`; `route_effects` takes it."""

    routes: Tensor  # [B, R, H, 2, D] fp32
    stats: Tensor  # [B, R, H, 2] fp32

    @property
    def visual(self) -> Tensor:
        """O_vis, [B, R, H, D]."""
        return self.routes[:, :, :, 0]

    @property
    def text(self) -> Tensor:
        """O_txt, [B, R, H, D]."""
        return self.routes[:, :, :, 1]


class RouteGradients(NamedTuple):
    """The result of `route_effects`."""

    effects: Tensor  # [B, R, H, 2] fp32: (Δvis, Δtxt)
    dq: Tensor
    dk: Tensor
    dv: Tensor


def attention_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    visual: Tensor,
    *,
    span: Tensor | None = None,
    gates: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Attention:
    """Check and complete the inputs of the attention ops. `Attention` gives the shapes.

    `visual` is a bool mask of the visual keys, or int8 with TEXT, VISUAL or PADDING for each key.
    By default a row sees the whole cache, the gates are 1 and the scale is D ** -0.5.
    """
    if q.ndim != 4 or keys.ndim != 4:
        raise InputError(f"q must be [B, R, H, D] and keys [B, Hkv, T, D]; got {q.shape} and {keys.shape}.")
    batch, rows, heads, size = q.shape
    kv_heads, length = keys.shape[1:3]
    if not (size and kv_heads and heads) or heads % kv_heads:
        raise InputError(f"{heads} query heads of size {size} cannot be grouped over {kv_heads} KV heads.")
    if (window is not None and window < 1) or (softcap is not None and not softcap > 0):
        raise InputError(f"window and softcap must be positive or None; got {window} and {softcap}.")
    if span is None:
        span = torch.arange(2, dtype=torch.int32, device=q.device).mul(length).expand(batch, rows, 2)
    elif span.dtype == torch.int64:
        span = span.clamp(0, length).int()
    gate_dtype = wide_dtype(q.dtype)
    gates = q.new_ones((batch, rows, heads, 2), dtype=gate_dtype) if gates is None else gates.to(gate_dtype)
    kinds = visual.to(torch.int8) if visual.dtype == torch.bool else visual
    for name, tensor, shape, dtype in (
        ("k", k, (batch, rows, kv_heads, size), q.dtype),
        ("v", v, (batch, rows, kv_heads, size), q.dtype),
        ("keys", keys, (batch, kv_heads, length, size), q.dtype),
        ("values", values, (batch, kv_heads, length, size), q.dtype),
        ("visual", kinds, (batch, length), torch.int8),
        ("span", span, (batch, rows, 2), torch.int32),
        ("gates", gates, (batch, rows, heads, 2), gate_dtype),
    ):
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != q.device:
            raise InputError(
                f"{name} must be {shape} {dtype} on {q.device}; "
                f"got {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}."
            )
    tensors = map(packed, (q, k, v, keys, values, kinds, span, gates))
    return Attention._make((*tensors, size**-0.5 if scale is None else scale, window or 0, softcap or 0.0))


def gated_attention(a: Attention, backend: Backend = "auto") -> Tensor:
    """g_vis * O_vis + g_txt * O_txt, as [B, R, H, D]. Differentiable in q, k, v and the gates."""
    if _needs_dispatcher(a):
        return torch.ops.crg.attention(*a, backend)[0]
    out = torch.empty_like(a.q, memory_format=torch.contiguous_format)
    kernels(backend, out.device, out.dtype).attention(a, out, None, None)
    return out


def split_routes(a: Attention, backend: Backend = "auto") -> Split:
    """O_vis and O_txt of every head, from one read of the cache. Differentiable in q, k and v."""
    if _needs_dispatcher(a):
        return Split(*torch.ops.crg.attention(*a, backend)[1:])
    split = Split(empty_per_route(a.q, a.q.shape[3]), empty_per_route(a.q))
    kernels(backend, a.q.device, a.q.dtype).attention(a, None, *split)
    return split


def route_effects(a: Attention, split: Split, grad: Tensor, backend: Backend = "auto") -> RouteGradients:
    """<G, O_vis> and <G, O_txt> of every head, with the attention backward, for G = `grad` [B, R, H, D]."""
    q = a.q
    if grad.shape != q.shape or grad.dtype != q.dtype or split.routes.shape != (*a.gates.shape, q.shape[3]):
        raise InputError(f"grad must be like q, {tuple(q.shape)} {q.dtype}, and split must come from q.")
    if _needs_dispatcher(a):
        with torch.no_grad():
            return RouteGradients(*torch.ops.crg.attention_backward(grad, *split, *a, backend))
    return RouteGradients(*gradients(a, grad, *split, backend))


def _needs_dispatcher(a: Attention) -> bool:
    """Plain eager calls go straight to the kernel: on a short cache, dispatch would cost more than it."""
    if torch.is_grad_enabled():
        if a.keys.requires_grad or a.values.requires_grad:
            raise InputError("The cache is a constant and gets no gradient. Pass keys and values detached.")
        if a.q.requires_grad or a.k.requires_grad or a.v.requires_grad or a.gates.requires_grad:
            return True
    return (
        torch.compiler.is_compiling()
        or type(a.q) is not Tensor
        or a.q.is_meta
        or torch.is_autocast_enabled(a.q.device.type)
    )
