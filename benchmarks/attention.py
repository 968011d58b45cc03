"""One decode step's attention, by our ops and by their peers."""

import torch
from torch.nn import functional as F

from crg_kernels import ops, reference

# Query heads, KV heads and head size.
SHAPES = {"SmolVLM": (15, 5, 64), "LLaVA-7B": (32, 32, 128), "Qwen2.5-VL-7B": (28, 4, 128)}
OPS = ("split", "effects", "gated")


def cache_bytes(shape, keys, batch, dtype):
    return 2 * batch * shape[1] * keys * shape[2] * dtype.itemsize


def contenders(shape, keys, batch, dtype, device, backend="auto"):
    """Name -> a function that makes the call to time. All attend to the same `keys` keys."""
    heads, kv_heads, size = shape
    torch.manual_seed(0)
    q, grad = torch.randn(2, batch, heads, 1, size, dtype=dtype, device=device)
    k, v = (torch.randn(batch, kv_heads, keys, size, dtype=dtype, device=device) for _ in range(2))
    position = torch.arange(keys, device=device).expand(batch, -1)
    visual = (position >= 5) & (position < keys * 3 // 4)
    gates = torch.rand(batch, 1, heads, 2, device=device)
    own = [x.transpose(1, 2) for x in (q, k[:, :, -1:], v[:, :, -1:])]
    a = ops.attention_inputs(*own, k[:, :, :-1], v[:, :, :-1], visual[:, :-1], gates=gates)

    def plain(q=q, k=k, v=v, gates=gates):
        o_vis, o_txt = reference.route_attention(q, k, v, visual, None, a.scale)
        g_vis, g_txt = gates[:, 0, :, None, None].unbind(-1)
        return (g_vis * o_vis + g_txt * o_txt).to(dtype)

    def plain_effects():
        leaves = [x.detach().requires_grad_() for x in (q, k, v, gates)]
        with torch.enable_grad():
            out = plain(*leaves)
        return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)

    def our_effects():
        split, g = ops.split_routes(a, backend), grad.transpose(1, 2)
        return lambda: ops.route_effects(a, split, g, backend)

    packed = q.view(batch, kv_heads, -1, size)
    return {
        "split": lambda: lambda: ops.split_routes(a, backend),
        "effects": our_effects,
        "gated": lambda: lambda: ops.gated_attention(a, backend),
        "reference split": lambda: lambda: reference.route_attention(q, k, v, visual, None, a.scale),
        "reference effects": plain_effects,
        "reference gated": lambda: plain,
        "sdpa": lambda: lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
        # A KV head's query heads as rows of one query, which is often SDPA's faster form.
        "sdpa packed": lambda: lambda: F.scaled_dot_product_attention(packed, k, v),
    }
