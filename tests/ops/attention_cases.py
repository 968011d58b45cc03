"""The bodies of the attention tests."""

from dataclasses import dataclass, replace

import torch

from crg_kernels.ops import PADDING, TEXT, VISUAL, Attention
from tests.ops import reference
from tests.ops.harness import NAN, Tensors, compare
from tests.ops.reference import assert_accurate, rms


@dataclass(frozen=True)
class AttentionCase:
    batch: int = 1
    rows: int = 2
    kv_heads: int = 1
    group: int = 4
    size: int = 64
    length: int = 150
    kinds: str = "mixed"  # or "runs", "text", "visual", "padded", "padding"
    spans: str = "causal"  # or "whole", "ragged", "apart", "outside"
    window: int = 0
    softcap: float = 0.0
    huge: bool = False
    grad_std: float = 1.0
    strided: bool = False
    broadcast: bool = False
    seed: int = 0


EDGE_CASES = {
    "no-cache": AttentionCase(length=0),
    "no-visual-key": AttentionCase(kinds="text", length=65, size=80),
    "only-own-text-key": AttentionCase(kinds="visual", length=64, spans="whole", size=96),
    "only-padding": AttentionCase(kinds="padding", length=20),
    "spans-apart": AttentionCase(rows=4, group=2, spans="apart", kinds="padded", size=16),
    "spans-outside": AttentionCase(rows=4, group=2, spans="outside", length=40, window=30, size=32),
    "window-of-one": AttentionCase(window=1),
    "softcap": AttentionCase(softcap=1.5, window=70, size=256),
    "wide-softcap": AttentionCase(softcap=50.0, length=30, size=128, strided=True),
    "huge-scores": AttentionCase(huge=True, kinds="padded"),
    "tiny-gradient": AttentionCase(grad_std=2**-12, length=129),
    "broadcast": AttentionCase(batch=2, kv_heads=2, group=1, broadcast=True, spans="whole", length=17),
    "two-tiles-of-queries": AttentionCase(rows=3, group=11, length=33, size=16, spans="ragged"),
    "widest-head": AttentionCase(size=512, length=40),
}


def _kinds(case, make):
    shape = case.batch, case.length
    position = torch.arange(case.length)
    return {
        "mixed": make.integers(TEXT, VISUAL, *shape),
        "padded": make.integers(PADDING, VISUAL, *shape),
        "runs": (position // make.integers(5, 70, case.batch, 1) + 2) % 3 - 1,
        "text": torch.full(shape, TEXT),
        "visual": torch.full(shape, VISUAL),
        "padding": torch.full(shape, PADDING),
    }[case.kinds].to(make.device, torch.int8)


def _spans(case, make):
    row, length = torch.arange(case.rows), case.length
    outside = torch.tensor([[-7, length + 9], [length, 3], [-(2**31), 2**31 - 1], [-9, -(2**31)]])
    spans = {
        "whole": torch.tensor([0, length]),
        "causal": torch.stack([0 * row, (length - row.flip(0)).clamp(min=0)], -1),
        "ragged": make.integers(0, length, case.batch, case.rows, 2).sort().values,
        "apart": torch.stack([3 * row.flip(0), 3 * row.flip(0) + 2], -1) * length // (3 * case.rows),
        "outside": outside[row % len(outside)],
    }[case.spans]
    return spans.to(make.device, torch.int32).expand(case.batch, case.rows, 2).contiguous()


def attention_case(case, device, dtype):
    """(inputs, G, the maker of its tensors). The cache is NaN wherever no row may look."""
    make = Tensors(device, dtype, case.seed, case.strided)
    heads = (case.batch, case.rows, case.kv_heads * case.group)
    own = (case.batch, case.rows, case.kv_heads, case.size)
    cache = (case.batch, case.kv_heads, case.length, case.size)
    # Huge scores are exact in every dtype: rounded ones would make plain PyTorch a useless yardstick.
    draw = (lambda *shape: make.holding(make.integers(-1, 1, *shape))) if case.huge else make.normal
    gates = make.holding(make.integers(0, 48, *heads, 2) / 32, torch.float32)
    kinds, span = _kinds(case, make), _spans(case, make)
    if case.broadcast:
        gates, kinds, span = (
            gates[:1, :1, :1].expand_as(gates),
            kinds[:1].expand_as(kinds),
            span[:1, :1].expand_as(span),
        )
    tensors = draw(*heads, case.size), draw(*own), make.normal(*own), draw(*cache), make.normal(*cache)
    scale = 64.0 if case.huge else case.size**-0.5
    a = Attention(*tensors, kinds, span, gates, scale, case.window, case.softcap)
    for b in range(case.batch):
        seen = {j for r in range(case.rows) for j in reference.seen_positions(a, b, r)}
        unused = [j for j in range(case.length) if j not in seen]
        a.keys[b][:, unused] = a.values[b][:, unused] = NAN
    return a, make.normal(*a.q.shape, std=case.grad_std), make


def attention_outputs(a, make):
    pairs = {name: make.nan(*a.gates.shape, dtype=torch.float32) for name in ("stats", "effects")}
    like = {"out": a.q, "out_alone": a.q, "dq": a.q, "dk": a.k, "dv": a.v}
    routes = make.nan(*a.gates.shape, a.q.shape[3], dtype=torch.float32)
    return pairs | {name: make.nan(*x.shape, dtype=x.dtype) for name, x in like.items()} | {"routes": routes}


def run_attention(kernels, a, grad, o, sequences=None):
    kernels.attention(a, o["out_alone"], None, None, sequences)
    kernels.attention(a, o["out"], o["routes"], o["stats"], sequences)
    gradients = o["effects"], o["dq"], o["dk"], o["dv"]
    kernels.attention_backward(a, grad, o["routes"], o["stats"], *gradients, sequences)


def _with_reference(a, grad, outputs):
    """(got, plain, exact) of each output, and all exact values."""
    exact, plain = (reference.attention(a, grad, dtype) for dtype in (torch.float64, a.q.dtype))
    got = dict(outputs)
    got["top"], got["total"] = got.pop("stats").unbind(-1)
    exact["out_alone"], plain["out_alone"] = exact["out"], plain["out"]
    return {name: (x, plain[name], exact[name]) for name, x in got.items()}, exact


def assert_attention_accurate(a, grad, outputs):
    compared, exact = _with_reference(a, grad, outputs)
    # A score's gradient is alpha * (<G, g v> - <G, out>). When one key has all the weight, autograd's two
    # terms are one number, but a one-pass backward sums them separately.
    group = a.q.shape[2] // a.k.shape[2]
    mean = a.scale * (grad * exact["out"]).norm(dim=-1)
    own = a.scale * a.gates[..., 1] * (grad.double() * a.v.repeat_interleave(group, 2)).norm(dim=-1)
    cancelled = {
        "dq": rms(mean) * rms(a.k),
        "dk": rms((own + mean) * exact["own_weight"]) * rms(a.q) * group**0.5,
    }
    for name, triple in compared.items():
        assert_accurate(name, *triple, cancelled.get(name, 0.0))


def check_error_ratios(target, dtype):
    """The accuracy rule with no floor at all, on enough heads that luck plays no part."""
    case = AttentionCase(rows=2, kv_heads=4, group=7, size=128, length=200, kinds="runs")
    a, grad, make = attention_case(case, target.device, dtype)
    outputs = attention_outputs(a, make)
    run_attention(target.kernels, a, grad, outputs)
    found = {name: reference.errors(*x) for name, x in _with_reference(a, grad, outputs)[0].items()}
    ratios = {name: error / yardstick for name, (error, yardstick) in found.items()}
    assert all(ratio <= 2 for ratio in ratios.values()), ratios
    return ratios


def check_attention(target, dtype, case):
    a, grad, make = attention_case(case, target.device, dtype)
    inputs = (*a[:8], grad)
    before = [x.clone() for x in inputs]
    outputs = attention_outputs(a, make)
    run_attention(target.kernels, a, grad, outputs)
    assert_attention_accurate(a, grad, outputs)
    make.assert_margins_untouched()
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)


def check_one_key_takes_all(target, dtype):
    """Scores near 1e9, where one unit in the last place overflows exp."""
    a, grad, make = attention_case(AttentionCase(length=3, size=96), target.device, dtype)
    a = a._replace(scale=1e8 / 3)
    outputs = attention_outputs(a, make)
    run_attention(target.kernels, a, grad, outputs)
    exact = reference.attention(a, grad, torch.float64)
    assert exact["dv"].any(), "no row's own key won"
    for name in ("out", "routes", "dv"):
        assert_accurate(name, outputs[name], exact[name].to(dtype), exact[name])


def check_far_offsets(target, axis):
    """The cache's last index on `axis` lies past element 2^31. Memory between is never touched."""
    case = AttentionCase(batch=3, rows=1, kv_heads=3, group=1, size=16, length=3, spans="whole")
    a, grad, make = attention_case(case, target.device, torch.bfloat16)
    strides = list(a.keys.stride())
    strides[axis] = 2**30 + 1024  # Each stride fits in 32 bits, and their multiples do not.
    memory = torch.empty(2**31 + 4096, dtype=a.q.dtype, device=target.device)
    keys, values = (memory.as_strided(a.keys.shape, strides, offset) for offset in (0, 512))
    outputs = attention_outputs(a, make)
    run_attention(
        target.kernels, a._replace(keys=keys.copy_(a.keys), values=values.copy_(a.values)), grad, outputs
    )
    assert_attention_accurate(a, grad, outputs)


def check_replay(target, dtype):
    """A captured region follows its tensors' contents: here, spans that grow, move and empty."""
    case = AttentionCase(length=200, spans="whole")
    a, grad, make = attention_case(case, target.device, dtype)
    outputs = attention_outputs(a, make)
    weight, normed = make.normal(case.size), make.nan(case.rows, case.group * case.size)

    def region(kernels):
        run_attention(kernels, a, grad, outputs)
        kernels.rms_norm(outputs["out"][0].flatten(1), weight, 1e-6, normed)

    a.span[..., 1] = 5
    replay = target.kernels.capture(region, target.device)
    for seed, spans in enumerate(([[0, 199], [0, 200]], [[70, 140], [9, 9]]), 1):
        fresh, _, _ = attention_case(replace(case, seed=seed), target.device, dtype)
        a.q.copy_(fresh.q)
        a.span.copy_(torch.tensor([spans]))
        for x in (*outputs.values(), normed):
            x.fill_(NAN)
        replay()
        assert_attention_accurate(a, grad, outputs)
        compare(
            "rms_norm", normed, lambda *x: reference.rms_norm(*x, 1e-6), outputs["out"][0].flatten(1), weight
        )
