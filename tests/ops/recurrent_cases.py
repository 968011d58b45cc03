"""The bodies of the tests of the short convolution and of the gated delta rule."""

import torch
from torch.nn import functional as F

from crg_kernels.ops.recurrent import Convolution, DeltaNet
from tests.ops import reference
from tests.ops.harness import Tensors, compare

RING, STARTS = 6, (10, 1)  # The first sequence wraps around the ring.


def places_of(make, rows):
    """Each row's sequence and position, in no order, and with repeats if there are enough rows."""
    sequences = make.integers(0, 1, rows)
    positions = torch.tensor(STARTS)[sequences] + make.integers(0, 3, rows)
    return torch.stack([sequences, positions], 1).int().to(make.device)


def ring_of(make, width, before):
    """NaN wherever no row looks, which is all but `before` positions before a start and 3 from it on."""
    ring = make.nan(len(STARTS), RING, width)
    for sequence, start in enumerate(STARTS):
        for position in range(start - before, start + 3):
            ring[sequence, position % RING] = make.normal(width)
    return ring


def convolution_case(make, weights, rows, channels, taps, silu):
    weight, bias = weights.normal(channels, taps), None if silu else weights.normal(channels)
    layer = Convolution(ring_of(make, channels, taps - 1), weight, bias, silu)
    return layer, places_of(make, rows), make.normal(rows, channels), make.normal(rows, channels)


def _convolve(layer, places, x):
    taps = layer.weight.shape[1]
    earlier = [layer.past[s, [p % RING for p in range(end - taps + 1, end)]] for s, end in places.tolist()]
    inputs = torch.cat([torch.stack(earlier).to(x.dtype), x[:, None]], 1)
    out = (inputs * layer.weight.T.to(x.dtype)).sum(1) + (0 if layer.bias is None else layer.bias.to(x.dtype))
    return F.silu(out) if layer.silu else out


def check_convolve(target, dtype, case):
    make, weights = case.makers(target, dtype)
    for taps, silu in ((3, False), (4, True)):
        layer, places, x, grad = convolution_case(make, weights, *case.shape, taps, silu)

        def forward(x, layer=layer, places=places):
            return _convolve(layer, places, x)

        out, dx = make.nan(*x.shape), make.nan(*x.shape)
        target.kernels.convolve(layer, places, x, out)
        target.kernels.convolve_backward(layer, places, x, grad, dx)
        compare("convolve", out, forward, x)
        compare("its backward", dx, lambda grad, x, f=forward: reference.gradient(f, grad, x), grad, x)
    make.assert_margins_untouched()


def delta_case(make, weights, rows, key_heads, group, key_size, value_size):
    """The layer, the rows' places and inputs, and a gradient."""
    heads = key_heads * group
    widths = 2 * key_heads * key_size + heads * value_size, heads, heads
    states = Tensors(make.device, torch.float32, strided=make.strided)
    state = states.normal(len(STARTS), heads, key_size, value_size)
    starts = torch.tensor(STARTS, dtype=torch.int32, device=make.device)
    rings = (ring_of(make, width, 0) for width in widths)
    layer = DeltaNet(state, starts, *rings, weights.holding(weights.normal(heads) - 2), weights.normal(heads))
    inputs = tuple(make.normal(rows, width) for width in widths)
    return layer, places_of(make, rows), inputs, make.normal(rows, heads * value_size)


def _step(layer, state, qkv, a, b):
    """One position of one sequence, in the delta rule's matrix form. Returns the state and the output."""
    heads, key_size, value_size = state.shape
    qk, v = qkv[: -heads * value_size].view(2, -1, key_size), qkv[-heads * value_size :].view(heads, 1, -1)
    qk = qk / (qk.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    q, k = qk.repeat_interleave(heads // qk.shape[1], 1)[:, :, None]
    alpha = torch.exp(-layer.a_log.to(a).exp() * F.softplus(a + layer.dt_bias.to(a)))[:, None, None]
    beta = b.sigmoid()[:, None, None]
    state = alpha * (state - beta * k.mT @ (k @ state)) + beta * k.mT @ v
    return state, (q @ state).flatten() / key_size**0.5


def _state_before(layer, sequence, end, dtype):
    state = layer.state[sequence].to(dtype)
    for position in range(STARTS[sequence], end):
        inputs = (
            x[sequence, position % RING].to(dtype) for x in (layer.past_qkv, layer.past_a, layer.past_b)
        )
        state, _ = _step(layer, state, *inputs)
    return state


def check_delta_rule(target, dtype, case):
    make, weights = case.makers(target, dtype)
    sizes = 2, min(case.groups, 2), 3 + case.width % 126, 1 + case.width * 7 % 135
    layer, places, inputs, grad = delta_case(make, weights, case.rows, *sizes)

    def forward(*inputs):
        states = [_state_before(layer, *place, inputs[0].dtype) for place in places.tolist()]
        return torch.stack([_step(layer, *own)[1] for own in zip(states, *inputs, strict=True)])

    out, gradients = make.nan(*grad.shape), [make.nan(*x.shape) for x in inputs]
    target.kernels.delta_rule(layer, places, *inputs, out)
    target.kernels.delta_rule_backward(layer, places, *inputs, grad, *gradients)
    compare("delta_rule", out, forward, *inputs)
    for index, name in enumerate(("d_qkv", "d_a", "d_b")):

        def backward(grad, *inputs, index=index):
            inputs = [x.detach().requires_grad_() for x in inputs]
            return torch.autograd.grad(forward(*inputs), inputs[index], grad)[0]

        compare(name, gradients[index], backward, grad, *inputs, cancelled=1.0)

    advanced, ends = layer._replace(state=layer.state.clone()), [STARTS[0] + 3, STARTS[1]]
    target.kernels.delta_rule_advance(advanced, layer.starts.new_tensor(ends))
    compare("advance", advanced.state[0], lambda x: _state_before(layer, 0, ends[0], x.dtype), layer.state)
    assert torch.equal(advanced.state[1], layer.state[1])
    target.kernels.copy_positions(layer.starts.new_tensor(ends), layer.starts)
    assert layer.starts.tolist() == ends
    make.assert_margins_untouched()


RECURRENT_CHECKS = [check_convolve, check_delta_rule]
