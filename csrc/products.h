// The two products of a few fp32 rows with a large matrix that is read once, where it lies.
// The linear layers and attention are both built from them.
//
// Each output element goes through the same operations in the same order whatever the tile
// shape, so a row's result does not depend on the rows beside it.
#pragma once

#include "simd.h"

namespace crg {
namespace {

struct Matrix {
  const char* data;
  Dtype dtype;
  Index rows, columns;
  Index stride;  // In bytes.

  Matrix slice(Index begin, Index end) const { return {data + begin * stride, dtype, end - begin, columns, stride}; }
};

struct Rows {
  float* data;
  Index stride;  // In floats.

  float* operator[](Index r) const { return data + r * stride; }
  Rows from(Index r, Index column = 0) const { return {data + r * stride + column, stride}; }
};

// A core reads faster from several places than from one, so a matrix is walked as four streams of rows.
constexpr int kStreams = 4;
constexpr Index kPrefetchBytes = 2048;
constexpr int kTileRows = 6;

// The vectors of weights that meet each of `rows` rows in a tile, whose sums fill 3/4 of the registers.
constexpr int tile_width(int rows) { return 4 * rows + 6 <= kRegisters ? 4 : 2; }

// Fetches ahead in each stream at an even pace, so that memory stays busy while rows share what has arrived.
// Addresses are integers: they may lie past the matrix, where a pointer may not.
struct Prefetcher {
  std::uintptr_t at, spacing, step, end;

  CRG_INLINE void advance() {
    if (__builtin_expect(at >= end, 0)) {  // On to the streams of whatever follows, such as the next keys.
      at += (kStreams - 1) * spacing;
      end = ~std::uintptr_t(0);
    }
    CRG_UNROLL for (int s = 0; s < kStreams; ++s) __builtin_prefetch(reinterpret_cast<const void*>(at + s * spacing), 0, 2);
    at += step;
  }
};

template <Dtype kValue> struct DtypeTag { static constexpr Dtype value = kValue; };
template <int kValue> struct CountTag { static constexpr int value = kValue; };

template <class F> CRG_INLINE void with_dtype(Dtype dtype, F&& body) {
  if (dtype == Dtype::bf16) body(DtypeTag<Dtype::bf16>{});
  else if (dtype == Dtype::f16) body(DtypeTag<Dtype::f16>{});
  else body(DtypeTag<Dtype::f32>{});
}

template <int kMost = kTileRows, class F> CRG_INLINE void with_count(Index count, F&& body) {
  if (count == kMost) body(CountTag<kMost>{});
  else if constexpr (kMost > 1) with_count<kMost - 1>(count, body);
}

// `count` rows cut into the fewest tiles, and evenly.
struct Tiling {
  Index count, tiles = ceil_div(count, kTileRows), height = tiles ? ceil_div(count, tiles) : 1;

  template <class F> CRG_INLINE void for_tiles(F&& body) const {
    for (Index r = 0; r < count; r += height) with_count(min(height, count - r), [&](auto rows) { body(r, rows); });
  }

  // A step is taken for every four cache lines that a tile reads, and all tiles read the same lines.
  Prefetcher prefetcher(const Matrix& w, Index row, Index length, Index rows_ahead) const {
    const Index offset = row * w.stride + max(rows_ahead * w.stride, kPrefetchBytes);
    const std::uintptr_t start = std::uintptr_t(w.data), spacing = length * w.stride;
    return {start + offset, spacing, std::uintptr_t(ceil_div(64, tiles)), start + spacing};
  }
};

// The rows of each stream that the tiles go over in turn: what the nearest cache holds with room to spare.
inline Index block_depth(const Matrix& w) { return ceil_div(kPrefetchBytes, w.columns * size_of(w.dtype)); }

// out[r][n[s]] = x[r] . w[n[s]], for one row n[s] of each of `kWidth` streams.
template <Dtype kType, int kRows, int kWidth>
CRG_INLINE void dot_tile(Rows x, const Matrix& w, const Index* n, Rows out, Prefetcher& prefetcher) {
  constexpr Index kSize = size_of(kType);
  Vec sums[kRows][kWidth] = {};
  const char* stream[kWidth];
  CRG_UNROLL for (int s = 0; s < kWidth; ++s) stream[s] = w.data + n[s] * w.stride;
  const auto step = [&](Index i, Index count) __attribute__((always_inline)) {
    Vec weights[kWidth];
    CRG_UNROLL for (int s = 0; s < kWidth; ++s) weights[s] = load<kType>(stream[s] + i * kSize, count);
    CRG_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec value = in_register(load<Dtype::f32>(x[r] + i, count));
      CRG_UNROLL for (int s = 0; s < kWidth; ++s) sums[r][s] = fma(value, weights[s], sums[r][s]);
    }
  };
  constexpr Index kStride = 64 / kSize * kStreams / kWidth;
  const Index columns = w.columns;
  Index i = 0;
  for (; i + kStride <= columns; i += kStride) {
    prefetcher.advance();
    CRG_UNROLL for (Index j = 0; j < kStride; j += kLanes) step(i + j, kLanes);
  }
  if (i < columns) prefetcher.advance();
  for (; i + kLanes <= columns; i += kLanes) step(i, kLanes);
  if (i < columns) step(i, columns - i);
  constexpr int kSums = kRows * kWidth;
  const auto sum_at = [&](int j) __attribute__((always_inline)) { return j < kSums ? sums[j / kWidth][j % kWidth] : Vec{}; };
  CRG_UNROLL for (int j = 0; j < kSums; j += 4) {
    const Quad totals = sum4(sum_at(j), sum_at(j + 1), sum_at(j + 2), sum_at(j + 3));
    CRG_UNROLL for (int t = j; t < j + 4; ++t) {
      if (t < kSums) out[t / kWidth][n[t % kWidth]] = totals[t - j];
    }
  }
}

// out [count, w.rows] = x [count, w.columns] @ w.T
template <Dtype kType> inline void dots_of(Rows x, Index count, const Matrix& w, Rows out) {
  if (!count) return;
  const Index length = ceil_div(w.rows, kStreams);
  const Tiling tiling{count};
  const Index depth = tiling.tiles == 1 ? length : block_depth(w);
  for (Index start = 0; start < length; start += depth) {
    Prefetcher prefetcher = tiling.prefetcher(w, start, length, tiling.tiles == 1 ? 0 : depth);
    tiling.for_tiles([&](Index r, auto rows) {
      constexpr int kRows = decltype(rows)::value, kWidth = tile_width(kRows);
      for (Index i = start; i < min(start + depth, length); ++i) {
        Index n[kStreams];  // Streams that have ended repeat the last row.
        CRG_UNROLL for (int s = 0; s < kStreams; ++s) n[s] = min(s * length + i, w.rows - 1);
        for (int s = 0; s < kStreams; s += kWidth) dot_tile<kType, kRows, kWidth>(x.from(r), w, n + s, out.from(r), prefetcher);
      }
    });
  }
}

inline void dots(Rows x, Index count, const Matrix& w, Rows out) {
  with_dtype(w.dtype, [&](auto type) { dots_of<decltype(type)::value>(x, count, w, out); });
}

constexpr Index kMostDepth = 16;

// The rows of a matrix that are summed in registers, and the factors that a tile's rows give them.
struct Block {
  Index size = 0;
  const char* rows[kStreams * kMostDepth];
  float factors[kStreams * kMostDepth][kTileRows];
};

// out[r][column...] += the sum over n of factors[n][r] * rows[n][column...], for `kWidth` vectors of columns.
template <Dtype kType, int kRows, int kWidth>
CRG_INLINE void mix_tile(const Block& block, Index column, Index count, Rows out, Prefetcher& prefetcher) {
  constexpr Index kBytes = kLanes * size_of(kType), kStride = 64 * kStreams / (kWidth * kBytes);
  Vec sums[kRows][kWidth] = {};
  const auto step = [&](Index n) __attribute__((always_inline)) {
    const char* from = block.rows[n] + column * size_of(kType);
    Vec weights[kWidth];
    CRG_UNROLL for (int c = 0; c < kWidth; ++c) weights[c] = load<kType>(from + c * kBytes, count);
    CRG_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec value = splat(block.factors[n][r]);
      CRG_UNROLL for (int c = 0; c < kWidth; ++c) sums[r][c] = fma(value, weights[c], sums[r][c]);
    }
  };
  Index n = 0;
  for (; kWidth > 1 && n + kStride <= block.size; n += kStride) {
    prefetcher.advance();
    CRG_UNROLL for (Index j = 0; j < kStride; ++j) step(n + j);
  }
  for (; n < block.size; ++n) step(n);
  CRG_UNROLL for (int r = 0; r < kRows; ++r) {
    CRG_UNROLL for (int c = 0; c < kWidth; ++c) {
      float* to = out[r] + column + c * kLanes;
      store_lanes(to, load<Dtype::f32>(to, count) + sums[r][c], count);
    }
  }
}

// out [count, w.columns] += x [count, w.rows] @ w
template <Dtype kType> inline void mix_of(Rows x, Index count, const Matrix& w, Rows out) {
  if (!count) return;
  const Index length = ceil_div(w.rows, kStreams), depth = min(ceil_div(block_depth(w), 4) * 4, kMostDepth);
  const Tiling tiling{count};
  for (Index i = 0; i < length; i += depth) {
    Prefetcher prefetcher = tiling.prefetcher(w, i, length, depth);
    tiling.for_tiles([&](Index r, auto rows) {
      constexpr int kRows = decltype(rows)::value, kWidth = tile_width(kRows);
      Block block;
      for (int s = 0; s < kStreams; ++s) {
        const Index end = min(s * length + min(i + depth, length), w.rows);
        for (Index n = s * length + i; n < end; ++n, ++block.size) {
          block.rows[block.size] = w.data + n * w.stride;
          CRG_UNROLL for (int t = 0; t < kRows; ++t) block.factors[block.size][t] = x[r + t][n];
        }
      }
      Index c = 0;
      for (; c + kWidth * kLanes <= w.columns; c += kWidth * kLanes) {
        mix_tile<kType, kRows, kWidth>(block, c, kLanes, out.from(r), prefetcher);
      }
      for (; c < w.columns; c += kLanes) mix_tile<kType, kRows, 1>(block, c, w.columns - c, out.from(r), prefetcher);
    });
  }
}

inline void mix(Rows x, Index count, const Matrix& w, Rows out) {
  with_dtype(w.dtype, [&](auto type) { mix_of<decltype(type)::value>(x, count, w, out); });
}

}  // namespace
}  // namespace crg
