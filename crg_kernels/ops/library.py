"""Route attention as `torch.ops.crg.*`, with autograd and fake kernels."""

from typing import Any

import torch
from torch import Tensor

from crg_kernels import meter
from crg_kernels.ops.backends import kernels
from crg_kernels.ops.contract import Attention
from crg_kernels.ops.precision import wide_dtype

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor keys, Tensor values, Tensor kinds, Tensor span, Tensor gates, "
    "float scale, int window, float softcap, str backend"
)
torch.library.define("crg::attention", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)")
torch.library.define(
    "crg::attention_backward",
    f"(Tensor grad, Tensor routes, Tensor stats, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
)


def packed(x: Tensor) -> Tensor:
    """`x` with a contiguous last dimension, as the kernels need it."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def empty_per_route(q: Tensor, *trailing: int) -> Tensor:
    """[B, R, H, 2, *trailing], in the dtype that results accumulate in."""
    return q.new_empty((*q.shape[:3], 2, *trailing), dtype=wide_dtype(q.dtype))


@torch.library.register_fake("crg::attention")
def _empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), empty_per_route(q, q.shape[3]), empty_per_route(q)


@torch.library.register_fake("crg::attention_backward")
def _empty_gradients(
    grad: Tensor, routes: Tensor, stats: Tensor, q: Tensor, k: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return empty_per_route(q), q.new_empty(q.shape), k.new_empty(k.shape), k.new_empty(k.shape)


def gradients(a: Attention, grad: Tensor, routes: Tensor, stats: Tensor, backend: str) -> tuple[Tensor, ...]:
    """(effects, dq, dk, dv) straight from the kernel."""
    outputs = _empty_gradients(grad, routes, stats, a.q, a.k)
    kernels(backend, a.q.device, a.q.dtype).attention_backward(a, packed(grad), routes, stats, *outputs)
    return outputs


def _parse(inputs: tuple[Any, ...]) -> tuple[Attention, str]:
    *tensors, scale, window, softcap, backend = inputs
    return Attention._make((*map(packed, tensors), scale, window, softcap)), backend


@torch.library.impl("crg::attention", "default")
def _attention(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    a, backend = _parse(inputs)
    outputs = _empty_outputs(a.q)
    with torch.autocast(a.q.device.type, enabled=False):
        kernels(backend, a.q.device, a.q.dtype).attention(a, *outputs)
    return outputs


@torch.library.impl("crg::attention_backward", "default")
def _attention_backward(grad: Tensor, routes: Tensor, stats: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    a, backend = _parse(inputs)
    with torch.autocast(a.q.device.type, enabled=False), meter.phase("effects"):
        return gradients(a, grad, routes, stats, backend)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _, routes, stats = output
    *tensors, scale, window, softcap, backend = inputs
    ctx.save_for_backward(routes, stats, *tensors)
    ctx.options = scale, window, softcap, backend
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, d_routes: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_out is None and d_routes is None:
        return (None,) * 12
    routes, stats, q, *others, gates = ctx.saved_tensors

    def through(grad: Tensor, gates: Tensor) -> tuple[Tensor, ...]:
        return torch.ops.crg.attention_backward(grad, routes, stats, q, *others, gates, *ctx.options)

    d_gates, parts = None, []
    if d_out is not None:
        d_gates, *d_qkv = through(d_out, gates)
        parts.append(d_qkv)
    if d_routes is not None:  # A route is the gated output with its own gate at 1 and the other at 0.
        for route, one_hot in enumerate(torch.eye(2, dtype=gates.dtype, device=gates.device)):
            _effects, *d_qkv = through(d_routes[:, :, :, route].to(q.dtype), one_hot.expand_as(gates))
            parts.append(d_qkv)
    dq, dk, dv = (sum(rest, first) for first, *rest in zip(*parts, strict=True))
    return dq, dk, dv, None, None, None, None, d_gates, None, None, None, None


torch.library.register_autograd("crg::attention", _backward, setup_context=_save)
