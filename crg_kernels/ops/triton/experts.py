"""The kernels of a mixture of experts. A *pair* is one choice of one row."""

import triton
import triton.language as tl

from crg_kernels.ops.triton.primitives import at, columns, dot, load, load_vector, store, store_vector


@triton.jit
def _shares(scores: tl.tensor, chosen: tl.tensor, CHOICES: tl.constexpr) -> tl.tensor:
    """The softmax of the chosen among a row's scores."""
    is_choice = columns(CHOICES) < CHOICES
    picked = tl.where(is_choice, load(scores + chosen, is_choice), -float("inf"))
    powers = tl.exp(picked - tl.max(picked, 0))
    return powers / tl.sum(powers, 0)


@triton.jit
def _scaled(shares: tl.tensor, scales: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    if scales is not None:
        shares *= tl.load(scales + chosen).to(tl.float32)
    return shares


@triton.jit
def choose(
    scores: tl.tuple,
    scales: tl.tensor,
    chosen: tl.tuple,
    weights: tl.tuple,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    row = (tl.program_id(0),)
    expert, choice = columns(EXPERTS), columns(CHOICES)
    ranked = load_vector(at(scores, row), EXPERTS)
    ranked = tl.where(ranked == ranked, ranked, float("inf"))  # A NaN is chosen, and so reaches the result.
    is_left = expert < EXPERTS
    best = tl.zeros_like(choice)
    for rank in range(CHOICES):
        top = tl.max(tl.where(is_left, ranked, -float("inf")), 0)
        winner = tl.min(tl.where(is_left & (ranked == top), expert, EXPERTS), 0)
        best = tl.where(choice == rank, winner, best)
        is_left = is_left & (expert != winner)
    tl.store(at(chosen, row) + choice, best, mask=choice < CHOICES)
    store_vector(at(weights, row), _scaled(_shares(at(scores, row), best, CHOICES), scales, best), CHOICES)


@triton.jit
def choose_backward(
    grad: tl.tuple,
    scores: tl.tuple,
    scales: tl.tensor,
    chosen: tl.tuple,
    out: tl.tuple,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    row = (tl.program_id(0),)
    choice = columns(CHOICES)
    best = tl.load(at(chosen, row) + choice, mask=choice < CHOICES, other=0)
    shares = _shares(at(scores, row), best, CHOICES)
    weighted = _scaled(shares, scales, best) * load_vector(at(grad, row), CHOICES)
    d_chosen = weighted - shares * tl.sum(weighted, 0)
    is_its_expert = (columns(EXPERTS)[:, None] == best[None, :]) & (choice < CHOICES)[None, :]
    store_vector(at(out, row), tl.sum(tl.where(is_its_expert, d_chosen[None, :], 0.0), 1), EXPERTS)


@triton.jit(do_not_specialize=["rows"])
def product(
    x: tl.tuple,
    weight: tl.tuple,
    chosen: tl.tuple,
    out: tl.tuple,
    rows: tl.tensor,
    CHOICES: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Program (pair, block of columns) works only if its pair is the first of its expert in a tile of rows.

    It then reads that part of the expert once, for all of the tile's rows that chose it.
    """
    own_row = tl.program_id(0) // CHOICES
    expert = tl.load(at(chosen, (own_row,)) + tl.program_id(0) % CHOICES)
    row = own_row // ROWS * ROWS + tl.arange(0, ROWS)
    choice = columns(CHOICES)[None, :]
    exists = (row < rows)[:, None] & (choice < CHOICES)
    matches = tl.load(at(chosen, (row,))[:, None] + choice, mask=exists, other=-1) == expert
    rank = tl.max(tl.where(matches, choice, -1), 1)
    is_served = (rank >= 0)[:, None]
    if tl.min(tl.where(rank >= 0, row, rows), 0) == own_row:
        pair = (row, tl.maximum(rank, 0))
        column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
        inputs, matrix = at(x, pair)[:, None], at(weight, (expert,))
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, DEPTH, STEP):
            depth = start + tl.arange(0, STEP)
            left = tl.load(inputs + depth[None, :], mask=is_served & (depth < DEPTH)[None, :], other=0.0)
            inner = depth[:, None]
            offsets = inner * weight[2] + column if TRANSPOSED else inner + column * weight[2]
            right = tl.load(matrix + offsets, mask=(inner < DEPTH) & (column < WIDTH), other=0.0)
            total = dot(left, right.to(left.dtype), total)
        outputs, mask = at(out, pair)[:, None] + column, is_served & (column < WIDTH)
        if ACCUMULATE:
            total += load(outputs, mask)
        store(outputs, total, mask)


@triton.jit
def sum_choices(
    products: tl.tuple,
    out: tl.tuple,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        total += load(at(products, (row, choice)) + column, column < WIDTH)
    if ACCUMULATE:
        total += load(at(out, (row,)) + column, column < WIDTH)
    store(at(out, (row,)) + column, total, column < WIDTH)
