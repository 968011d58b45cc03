"""Products of a few rows with a quantised weight, which is decoded tile by tile and never stored."""

import triton
import triton.language as tl

from crg_kernels.ops import weights
from crg_kernels.ops.triton.primitives import at, dot, load, rounded, store

_SMALLEST_BLOCK = tl.constexpr(32)  # Every block size of bitsandbytes is a multiple of it.
_NESTED_BLOCK = tl.constexpr(weights.NESTED_BLOCK)


@triton.jit
def _int8_tile(
    levels: tl.tuple, absmax: tl.tensor, row: tl.tensor, column: tl.tensor, shape: tl.tuple
) -> tl.tensor:
    inside = (row < shape[0])[:, None] & (column < shape[1])[None, :]
    values = tl.load(at(levels, (row,))[:, None] + column[None, :], mask=inside, other=0).to(tl.float32)
    return values * (load(absmax + row, row < shape[0]) / 127)[:, None]


@triton.jit
def _four_bit_tile(
    levels: tl.tuple,
    absmax: tl.tensor,
    code: tl.tensor,
    nested: tl.tuple,
    row: tl.tensor,
    start: tl.tensor,
    shape: tl.tuple,
    COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    has_row = (row < shape[0])[:, None]
    pair = (start // 2 + tl.arange(0, COLUMNS // 2))[None, :]
    packed = tl.load(at(levels, (row,))[:, None] + pair, mask=has_row & (2 * pair < shape[1]), other=0)
    packed = packed.to(tl.int32)
    values = tl.interleave(tl.load(code + (packed >> 4)), tl.load(code + (packed & 15)))

    RUNS: tl.constexpr = COLUMNS // _SMALLEST_BLOCK
    column = (tl.arange(0, RUNS) * _SMALLEST_BLOCK + start)[None, :]
    block = row[:, None] * (shape[1] // BLOCK_SIZE) + column // BLOCK_SIZE
    inside = has_row & (column < shape[1])
    scales = tl.load(absmax + block, mask=inside, other=0)
    if nested is not None:
        nested_code, nested_absmax, offset = nested
        factors = load(nested_absmax + block // _NESTED_BLOCK, inside)
        scales = tl.load(nested_code + scales.to(tl.int32)) * factors + tl.load(offset)
    by_run = tl.reshape(values, (row.shape[0], RUNS, _SMALLEST_BLOCK)) * scales[:, :, None]
    return tl.reshape(by_run, (row.shape[0], COLUMNS))


@triton.jit(do_not_specialize=["count"])
def product(
    x: tl.tuple,
    out: tl.tuple,
    bias: tl.tensor,
    residual: tl.tuple,
    levels: tl.tuple,
    absmax: tl.tensor,
    code: tl.tensor,
    nested: tl.tuple,
    count: tl.tensor,
    shape: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x @ weight.T, or x @ weight if TRANSPOSED. `code` is None for an 8-bit weight.

    Program (tile of rows, tile of outputs) goes through x's columns, DEPTH at a time.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(1) * OUTPUTS
    output = first + tl.arange(0, OUTPUTS)
    inputs, outputs = shape[0 if TRANSPOSED else 1], shape[1 if TRANSPOSED else 0]
    dtype: tl.constexpr = x[0].dtype.element_ty
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(0, inputs, DEPTH):
        column = start + tl.arange(0, DEPTH)
        inside = (row < count)[:, None] & (column < inputs)[None, :]
        part = tl.load(at(x, (row,))[:, None] + column[None, :], mask=inside, other=0.0)
        if TRANSPOSED:
            if code is None:
                tile = _int8_tile(levels, absmax, column, output, shape)
            else:
                tile = _four_bit_tile(levels, absmax, code, nested, column, first, shape, OUTPUTS, BLOCK_SIZE)
        elif code is None:
            tile = tl.trans(_int8_tile(levels, absmax, output, column, shape))
        else:
            tile = tl.trans(
                _four_bit_tile(levels, absmax, code, nested, output, start, shape, DEPTH, BLOCK_SIZE)
            )
        total = dot(part, rounded(tile, dtype), total)
    inside = (row < count)[:, None] & (output < outputs)[None, :]
    if bias is not None:
        total += load(bias + output, output < outputs)[None, :]
    if residual is not None:
        total += load(at(residual, (row,))[:, None] + output[None, :], inside)
    tl.debug_barrier()  # The residual may be `out`, and the thread that reads an element need not write it.
    store(at(out, (row,))[:, None] + output[None, :], total, inside)
