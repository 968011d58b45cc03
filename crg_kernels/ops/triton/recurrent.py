"""The kernels of the short convolution and of the gated delta rule."""

import triton
import triton.language as tl

from crg_kernels.ops.recurrent import L2_NORM_EPS
from crg_kernels.ops.triton.primitives import at, columns, load, load_vector, sigmoid, store, store_vector

_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def _place(places: tl.tuple) -> tl.tuple:
    """The sequence and the position of this program's row."""
    place = at(places, (tl.program_id(0),))
    return tl.load(place), tl.load(place + 1)


@triton.jit
def _slot(position: tl.tensor, ring: tl.tensor) -> tl.tensor:
    return (position % ring + ring) % ring  # Triton's remainder has the sign of the position.


@triton.jit
def convolve(
    past: tl.tuple,
    weight: tl.tuple,
    bias: tl.tensor,
    places: tl.tuple,
    x: tl.tuple,
    grad: tl.tuple,
    out: tl.tuple,
    ring: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Program (row, block of channels). With a `grad`, it is the backward pass."""
    row = (tl.program_id(0),)
    sequence, position = _place(places)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = channel < CHANNELS
    last_tap = at(weight, (channel,)) + TAPS - 1
    own_tap = load(last_tap, exists)
    y = own_tap * load(at(x, row) + channel, exists)
    for distance in tl.static_range(1, TAPS):
        earlier = at(past, (sequence, _slot(position - distance, ring)))
        y += load(last_tap - distance, exists) * load(earlier + channel, exists)
    if bias is not None:
        y += load(bias + channel, exists)
    if grad is None:
        result = y * sigmoid(y) if SILU else y
    else:
        result = load(at(grad, row) + channel, exists) * own_tap
        if SILU:
            result *= sigmoid(y) * (1.0 + y * sigmoid(-y))
    store(at(out, row) + channel, result, exists)


# A DeltaNet reaches these as `net`: the views of its fields, in order, and the size of its ring.
# SHAPE is (H, Hk, Dk, Dv).
# A program holds the columns `column` of a head's state, as no column depends on another.


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    grown = 1.0 + small
    rounded_small = tl.where(grown == 1.0, 1.0, grown - 1.0)  # Dividing by it undoes the rounding of the sum.
    return tl.maximum(x, 0.0) + tl.where(grown == 1.0, small, tl.log(grown) * small / rounded_small)


@triton.jit
def _unit(qkv: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """A query or a key at unit length, and the inverse of its length. The keys follow the queries."""
    x = load_vector(qkv + index * SIZE, SIZE)
    inverse = tl.rsqrt(tl.sum(x * x, 0) + _L2_NORM_EPS)
    return x * inverse, inverse


@triton.jit
def _values(qkv: tl.tensor, head: tl.tensor, column: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return qkv + 2 * SHAPE[1] * SHAPE[2] + head * SHAPE[3] + column


@triton.jit
def _gates(net: tl.tuple, a: tl.tensor, b: tl.tensor, head: tl.tensor) -> tl.tuple:
    """The decay, beta, and the derivative of the decay's logarithm with respect to a."""
    rate = tl.exp(tl.load(net[5][0] + head).to(tl.float32))
    time = tl.load(a + head).to(tl.float32) + tl.load(net[6][0] + head).to(tl.float32)
    beta = sigmoid(tl.load(b + head).to(tl.float32))
    return tl.exp(-rate * _softplus(time)), beta, -rate * sigmoid(time)


@triton.jit
def _stepped(
    state: tl.tensor, net: tl.tuple, inputs: tl.tuple, head: tl.tensor, column: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """The state after a position, whose `inputs` are the addresses of its qkv, a and b."""
    qkv, a, b = inputs
    k, _ = _unit(qkv, SHAPE[1] + head // (SHAPE[0] // SHAPE[1]), SHAPE[2])
    v = load(_values(qkv, head, column, SHAPE), column < SHAPE[3])
    decay, beta, _ = _gates(net, a, b, head)
    state *= decay
    delta = beta * (v - tl.sum(k[:, None] * state, 0))
    return state + k[:, None] * delta[None, :]


@triton.jit
def _stored(
    net: tl.tuple, sequence: tl.tensor, head: tl.tensor, column: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    key = columns(SHAPE[2])
    pointers = at(net[0], (sequence, head, key))[:, None] + column[None, :]
    return pointers, (key < SHAPE[2])[:, None] & (column < SHAPE[3])[None, :]


@triton.jit
def _state_before(
    net: tl.tuple, place: tl.tuple, head: tl.tensor, column: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    sequence, end = place
    pointers, mask = _stored(net, sequence, head, column, SHAPE)
    state = load(pointers, mask)
    position = tl.load(net[1][0] + sequence)
    end = tl.minimum(end, position + net[7])
    while position < end:
        slot = (sequence, _slot(position, net[7]))
        inputs = (at(net[2], slot), at(net[3], slot), at(net[4], slot))
        state = _stepped(state, net, inputs, head, column, SHAPE)
        position += 1
    return state


@triton.jit
def delta_rule(
    net: tl.tuple,
    places: tl.tuple,
    qkv: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Program (row, head, block of columns)."""
    row, head = (tl.program_id(0),), tl.program_id(1)
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    state = _state_before(net, _place(places), head, column, SHAPE)
    state = _stepped(state, net, (at(qkv, row), at(a, row), at(b, row)), head, column, SHAPE)
    q, _ = _unit(at(qkv, row), head // (SHAPE[0] // SHAPE[1]), SHAPE[2])
    store(at(out, row) + head * SHAPE[3] + column, scale * tl.sum(q[:, None] * state, 0), column < SHAPE[3])


@triton.jit
def delta_rule_backward(
    net: tl.tuple,
    places: tl.tuple,
    qkv: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    grad: tl.tuple,
    d_qkv: tl.tuple,
    d_a: tl.tuple,
    d_b: tl.tuple,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Program (row, key head), which sums over the value heads that it serves."""
    GROUP: tl.constexpr = SHAPE[0] // SHAPE[1]
    row, key_head = (tl.program_id(0),), tl.program_id(1)
    column = columns(SHAPE[3])
    q, inverse_q = _unit(at(qkv, row), key_head, SHAPE[2])
    k, inverse_k = _unit(at(qkv, row), SHAPE[1] + key_head, SHAPE[2])
    dq, dk = tl.zeros_like(q), tl.zeros_like(k)
    for member in range(GROUP):
        head = key_head * GROUP + member
        state = _state_before(net, _place(places), head, column, SHAPE)
        decay, beta, slope = _gates(net, at(a, row), at(b, row), head)
        g = scale * load_vector(at(grad, row) + head * SHAPE[3], SHAPE[3])
        v = load(_values(at(qkv, row), head, column, SHAPE), column < SHAPE[3])
        recalled = decay * tl.sum(state * g[None, :], 1)
        error = tl.sum(g * v, 0) - tl.sum(k * recalled, 0)
        written = beta * tl.sum(q * k, 0)
        dq += recalled + beta * error * k
        dk += beta * error * q - written * recalled
        store(_values(at(d_qkv, row), head, column, SHAPE), written * g, column < SHAPE[3])
        store(at(d_a, row) + head, slope * tl.sum((q - written * k) * recalled, 0), None)
        store(at(d_b, row) + head, error * written * (1.0 - beta), None)
    d_query = at(d_qkv, row) + key_head * SHAPE[2]
    store_vector(d_query, inverse_q * (dq - q * tl.sum(dq * q, 0)), SHAPE[2])
    store_vector(d_query + SHAPE[1] * SHAPE[2], inverse_k * (dk - k * tl.sum(dk * k, 0)), SHAPE[2])


@triton.jit
def delta_rule_advance(net: tl.tuple, ends: tl.tensor, SHAPE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Program (sequence, head, block of columns)."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    end = tl.load(ends + sequence)
    if end > tl.load(net[1][0] + sequence):
        state = _state_before(net, (sequence, end), head, column, SHAPE)
        pointers, mask = _stored(net, sequence, head, column, SHAPE)
        tl.debug_barrier()  # The thread that reads an element need not be the one that overwrites it.
        store(pointers, state, mask)
