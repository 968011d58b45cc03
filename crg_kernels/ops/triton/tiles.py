"""What the attention forward and backward share: who reads which keys, and their scores.

Program (tile, split) takes up to QUERIES of one KV head's (row, query head) pairs, against one
split of the keys that those rows see. It leaves a partial result, and a second kernel merges each
head's partials with the row's own key.
"""

import triton
import triton.language as tl

from crg_kernels.ops.triton.primitives import at, load_rows, tanh

_BEYOND = tl.constexpr(2**31 - 1)

# Their values and alignments change from token to token, and must not cause a recompilation.
VARYING = ["kinds", "kinds_stride", "length", "reach", "rows", "splits"]


@triton.jit
def tile_queries(
    rows: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tuple:
    """This program's sequence and KV head; then, for each query, its row, its head and whether it exists."""
    tiles = tl.cdiv(rows * GROUP, QUERIES)
    owner = tl.program_id(0) // tiles
    kv = owner % (HEADS // GROUP)
    query = tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)
    return owner // (HEADS // GROUP), kv, query // GROUP, kv * GROUP + query % GROUP, query < rows * GROUP


@triton.jit
def merged_head(rows: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """The (sequence, row, head) of a program that merges."""
    row = tl.program_id(0) // HEADS
    return row // rows, row % rows, tl.program_id(0) % HEADS


@triton.jit
def split_spans(
    spans: tl.tensor, exists: tl.tensor, length: tl.tensor, reach: tl.tensor, KEYS: tl.constexpr
) -> tl.tuple:
    """Each query's [start, end) within this program's split. The splits share the live keys evenly."""
    end = tl.minimum(tl.maximum(tl.load(spans + 1, mask=exists, other=0), 0), length)
    start = tl.maximum(tl.maximum(tl.load(spans, mask=exists, other=0), 0), end - reach)
    high = tl.max(tl.where(start < end, end, 0), 0)
    low = tl.min(tl.where(start < end, start, high), 0)
    share = tl.cdiv(tl.cdiv(high - low, KEYS), tl.num_programs(1)) * KEYS
    first = low + tl.program_id(1) * share
    return tl.maximum(start, first), tl.minimum(end, first + share)


@triton.jit
def next_run(start: tl.tensor, end: tl.tensor, done: tl.tensor) -> tl.tuple:
    """The next [begin, stop) from `done` on that some query sees whole; it is empty when none is left.

    Rows nearly always overlap in one run. Keys between their spans must stay unread, because a
    weight of zero does not cancel a NaN.
    """
    start = tl.maximum(start, done)
    begin = tl.min(tl.where(start < end, start, _BEYOND), 0)
    return begin, tl.max(tl.where((start == begin) & (start < end), end, 0), 0)


@triton.jit
def read_kinds(kinds: tl.tensor, position: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The kinds at `position`; all from `stop` on is padding.

    Loops read these one step ahead. Triton would otherwise see an 8-bit load feeding the products,
    and lay their operands out for 8-bit data, which loses `ldmatrix`.
    """
    return tl.load(kinds + position, mask=position < stop, other=-1).to(tl.int32)


@triton.jit
def read_cache(
    keys: tl.tuple,
    values: tl.tuple,
    index: tl.tuple,
    kind: tl.tensor,
    dtype: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """The keys and values at `index`, with zeros for padding."""
    k, v = load_rows(at(keys, index), kind >= 0, SIZE), load_rows(at(values, index), kind >= 0, SIZE)
    return k.to(dtype), v.to(dtype)


@triton.jit
def visible(position: tl.tensor, kind: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """[QUERIES, KEYS]: which query sees which key."""
    return (position[None, :] >= start[:, None]) & (position[None, :] < end[:, None]) & (kind[None, :] >= 0)


@triton.jit
def by_route(kind: tl.tensor, visual: tl.tensor, text: tl.tensor) -> tl.tensor:
    """[QUERIES, KEYS]: each query's `visual` or `text` value, as the key's kind says."""
    return tl.where(kind[None, :] > 0, visual[:, None], text[:, None])


@triton.jit
def load_pair(pointers: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """Two adjacent numbers for each query. Absent queries get ones, which are safe to divide by."""
    return tl.load(pointers, mask=exists, other=1.0), tl.load(pointers + 1, mask=exists, other=1.0)


@triton.jit
def score(product: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    scaled = product * scale
    if softcap is not None:
        scaled = softcap * tanh(scaled / softcap)
    return scaled


@triton.jit
def own_score(q: tl.tensor, k: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """The score of a row's own key, over the last axis.

    The forward and backward kernels sum in different orders and may fuse the scaling differently.
    In fp32, a huge score would then differ between them by enough to ruin exp(score - top).
    """
    scaled = (tl.sum(q.to(tl.float64) * k.to(tl.float64), -1) * scale).to(tl.float32)
    return score(scaled, 1.0, softcap)
