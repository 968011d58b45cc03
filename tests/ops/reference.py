"""Every op in plain PyTorch, sharing nothing with the package, and the accuracy rule.

In fp64 these are the truth. In a kernel's own dtype they are the yardstick for its error.
"""

import torch
from torch.nn import functional as F


def attention(a, grad, dtype):
    """The forward's outputs and the backward's, by name, a row at a time."""
    q, k, v, gates = (x.detach().to(dtype).requires_grad_() for x in (a.q, a.k, a.v, a.gates))
    batch, rows, heads, _ = q.shape
    routes, stats = zip(*(_row(a, b, r, q, k, v) for b in range(batch) for r in range(rows)), strict=True)
    routes = torch.stack(routes).unflatten(0, (batch, rows))
    stats = torch.stack(stats).view(batch, rows, heads, 3)
    out = gates[..., :1] * routes[..., 0, :] + gates[..., 1:] * routes[..., 1, :]
    effects, dq, dk, dv = torch.autograd.grad(out, (gates, q, k, v), grad.to(dtype))
    top, total, own_weight = stats.detach().unbind(-1)
    forward = {"out": out.detach(), "routes": routes.detach(), "top": top, "total": total}
    return forward | {"own_weight": own_weight, "effects": effects, "dq": dq, "dk": dk, "dv": dv}


def seen_positions(a, b, r):
    start, end = a.span[b, r].tolist()
    kinds = a.kinds[b].tolist()
    positions = range(max(start, 0), max(min(end, len(kinds)), 0))
    if a.window:
        positions = positions[max(len(positions) - (a.window - 1), 0) :]
    return [j for j in positions if kinds[j] >= 0]


def _row(a, b, r, q, k, v):
    seen = seen_positions(a, b, r)
    keys, values = (
        torch.cat([cache[b][:, seen].to(q.dtype), own[b, r, :, None]], 1)
        for cache, own in ((a.keys, k), (a.values, v))
    )
    visual = F.pad(a.kinds[b][seen] == 1, (0, 1))
    scores = q[b, r].unflatten(0, (len(keys), -1)) @ keys.mT * a.scale
    if a.softcap:
        scores = a.softcap * torch.tanh(scores / a.softcap)
    alpha = scores.softmax(-1)
    routes = torch.stack([(alpha * visual) @ values, (alpha * ~visual) @ values], 2)
    top = scores.amax(-1, keepdim=True)
    total = (scores - top).exp().sum(-1, keepdim=True)
    return routes.flatten(0, 1), torch.cat([top, total, alpha[..., -1:]], -1)


def linear(x, weight, bias=0, residual=0):
    return x @ weight.T + bias + residual


def rms_norm(x, weight, eps):
    groups = x.unflatten(1, (-1, len(weight)))
    return (groups * torch.rsqrt(groups.pow(2).mean(-1, keepdim=True) + eps) * weight).flatten(1)


def rope(x, cos, sin):
    heads = x.unflatten(1, (-1, 2 * cos.shape[1]))
    low, high = heads.chunk(2, -1)
    return (heads * cos.tile(2)[:, None] + torch.cat([-high, low], -1) * sin.tile(2)[:, None]).flatten(1)


def swiglu(gate, up):
    return F.silu(gate) * up


def geglu(gate, up):
    return F.gelu(gate, approximate="tanh") * up


def multiply(gate, x, sigmoid):
    return (gate.sigmoid() if sigmoid else gate).repeat_interleave(x.shape[1] // gate.shape[1], 1) * x


def gradient(function, grad, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, grad)[0]


def rms(x):
    return float(x.double().square().mean().sqrt())


def errors(got, plain, exact):
    """The root mean square errors of a kernel and of plain PyTorch."""
    assert got.shape == plain.shape == exact.shape
    assert plain.isfinite().all(), "plain PyTorch overflows, so this case shows nothing"
    return rms(got.double() - exact), rms(plain.double() - exact)


def assert_accurate(name, got, plain, exact, cancelled=0.0):
    """`got` errs at most twice as much as `plain`. A NaN fails.

    On a handful of numbers `plain` can be exact by luck, so rounding itself is always allowed: once
    in the dtype, or a few times in an fp32 sum, whose terms may be of a larger size `cancelled`.
    """
    error, yardstick = errors(got, plain, exact)
    once = torch.finfo(plain.dtype).eps / 2 * rms(exact)
    rounding = max(once, 4 * torch.finfo(torch.float32).eps * max(rms(exact), cancelled))
    assert error <= max(2 * yardstick, rounding), f"{name}: {error=:.3g}, {yardstick=:.3g}, {rounding=:.3g}"
