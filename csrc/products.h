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

#ifndef AHEAD
#define AHEAD 2048
#endif
#ifndef HINT
#define HINT 2
#endif
#ifndef BLOCK
#define BLOCK 16
#endif

// A core reads faster from several places than from one, so a matrix is walked as four streams.
constexpr int kStreams = 4;
constexpr Index kPrefetchBytes = AHEAD;

// Takes an integer: the address may lie past the matrix, where a pointer may not.
CRG_INLINE void prefetch(std::uintptr_t at) { __builtin_prefetch(reinterpret_cast<const void*>(at), 0, HINT); }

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

// The rows of the tallest tile when `count` rows are cut into the fewest, and evenly.
inline Index tile_height(Index count) { return count ? ceil_div(count, ceil_div(count, kTileRows)) : 1; }

// out[r][n[s]] = x[r] . w[n[s]], for one row n[s] of each stream.
template <Dtype kType, int kRows>
CRG_INLINE void dot_tile(Rows x, const Matrix& w, const Index (&n)[kStreams], Rows out) {
  constexpr Index kSize = size_of(kType);
  Vec sums[kRows][kStreams] = {};
  const char* stream[kStreams];
  CRG_UNROLL for (int s = 0; s < kStreams; ++s) stream[s] = w.data + n[s] * w.stride;
  const auto step = [&](Index i, Index count) __attribute__((always_inline)) {
    Vec weights[kStreams];
    CRG_UNROLL for (int s = 0; s < kStreams; ++s) weights[s] = load<kType>(stream[s] + i * kSize, count);
    CRG_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec value = load<Dtype::f32>(x[r] + i, count);
      CRG_UNROLL for (int s = 0; s < kStreams; ++s) sums[r][s] = fma(value, weights[s], sums[r][s]);
    }
  };
  constexpr Index kLine = 64 / kSize;
  const Index columns = w.columns;
  Index i = 0;
  for (; i + kLine <= columns; i += kLine) {
    CRG_UNROLL for (int s = 0; s < kStreams; ++s) prefetch(std::uintptr_t(stream[s]) + i * kSize + kPrefetchBytes);
    CRG_UNROLL for (Index j = 0; j < kLine; j += kLanes) step(i + j, kLanes);
  }
  for (; i + kLanes <= columns; i += kLanes) step(i, kLanes);
  if (i < columns) step(i, columns - i);
  CRG_UNROLL for (int r = 0; r < kRows; ++r) {
    const Quad totals = sum4(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
    CRG_UNROLL for (int s = 0; s < kStreams; ++s) out[r][n[s]] = totals[s];
  }
}

// out [count, w.rows] = x [count, w.columns] @ w.T
inline void dots(Rows x, Index count, const Matrix& w, Rows out) {
  const Index length = ceil_div(w.rows, kStreams), height = tile_height(count);
  with_dtype(w.dtype, [&](auto type) {
    for (Index i = 0; i < length; ++i) {
      Index n[kStreams];  // Streams that have ended repeat the last row.
      CRG_UNROLL for (int s = 0; s < kStreams; ++s) n[s] = min(s * length + i, w.rows - 1);
      for (Index r = 0; r < count; r += height) {
        with_count(min(height, count - r), [&](auto rows) {
          dot_tile<decltype(type)::value, decltype(rows)::value>(x.from(r), w, n, out.from(r));
        });
      }
    }
  });
}

// out[r][column...] += the sum over n of x[r][n] * w[n][column...], for `kVectors` vectors of columns.
template <Dtype kType, int kRows, int kVectors>
CRG_INLINE void mix_tile(Rows x, const Matrix& w, Index column, Index count, Rows out, std::uintptr_t ahead) {
  constexpr Index kBytes = kLanes * size_of(kType);
  Vec sums[kRows][kVectors] = {};
  const char* from = w.data + column * size_of(kType);
  const Index rows = w.rows, stride = w.stride;
  for (Index n = 0; n < rows; ++n) {
    CRG_UNROLL for (Index b = 0; b < kVectors * kBytes; b += 64) prefetch(ahead + n * stride + b);
    Vec weights[kVectors];
    CRG_UNROLL for (int c = 0; c < kVectors; ++c) weights[c] = load<kType>(from + n * stride + c * kBytes, count);
    CRG_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec value = splat(x[r][n]);
      CRG_UNROLL for (int c = 0; c < kVectors; ++c) sums[r][c] = fma(value, weights[c], sums[r][c]);
    }
  }
  CRG_UNROLL for (int r = 0; r < kRows; ++r) {
    CRG_UNROLL for (int c = 0; c < kVectors; ++c) {
      float* to = out[r] + column + c * kLanes;
      store_lanes(to, load<Dtype::f32>(to, count) + sums[r][c], count);
    }
  }
}

// out [count, w.columns] += x [count, w.rows] @ w
inline void mix(Rows x, Index count, const Matrix& w, Rows out) {
  constexpr Index kBlock = BLOCK;  // Rows of w summed in registers, while the next block is fetched.
  const Index height = tile_height(count);
  with_dtype(w.dtype, [&](auto type) {
    constexpr Dtype kType = decltype(type)::value;
    for (Index n = 0; n < w.rows; n += kBlock) {
      const Matrix block = w.slice(n, min(n + kBlock, w.rows));
      const std::uintptr_t next = std::uintptr_t(block.data) + kBlock * w.stride;
      for (Index c = 0; c < w.columns;) {
        const Index left = w.columns - c;
        const std::uintptr_t ahead = next + c * size_of(kType);
        for (Index r = 0; r < count; r += height) {
          with_count(min(height, count - r), [&](auto rows) {
            constexpr int kRows = decltype(rows)::value;
            if (left >= 4 * kLanes) mix_tile<kType, kRows, 4>(x.from(r, n), block, c, kLanes, out.from(r), ahead);
            else mix_tile<kType, kRows, 1>(x.from(r, n), block, c, left, out.from(r), ahead);
          });
        }
        c += left >= 4 * kLanes ? 4 * kLanes : kLanes;
      }
    }
  });
}

}  // namespace
}  // namespace crg
