// Products with quantised weights in whole numbers, which take fewer instructions than fp32 ones.
//
// Each run of activations is scaled to 15 bits, which is finer than a 16-bit model's own, and so are a
// 4-bit weight's values. Eight products then fit in 32 bits.
#pragma once

#include "nibbles.h"

namespace crg {
namespace {

#ifdef __AVX2__
constexpr Index kWholeRun = 64;
constexpr float kLargestWhole = 16383;

// Each kind of level has `unit`, which a value of 1 stands for, and:
//   values(from, to)     a run of weights as four vectors of 16 bits
//   arrange(from, to)    a run of activations, of 32 bits each, in the same order
struct WholeBytes {
  static constexpr Index kRunBytes = kWholeRun;
  static constexpr int kLevelStreams = kStreams;
  static constexpr float unit = 1;

  CRG_INLINE void values(const char* from, __m256i* to) const {
    CRG_UNROLL for (int j = 0; j < 4; ++j) to[j] = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + j));
  }

  static void arrange(const __m256i* from, __m256i* to) {
    for (int j = 0; j < 4; ++j) to[j] = _mm256_permute4x64_epi64(_mm256_packs_epi32(from[2 * j], from[2 * j + 1]), 0xd8);
  }
};

struct WholeNibbles {
  static constexpr Index kRunBytes = kWholeRun / 2;
  static constexpr int kLevelStreams = 1;  // Decoding takes longer than reading.
  __m256i low_bytes, high_bytes;
  float unit = 0;

  explicit WholeNibbles(const float* code) {
    for (int i = 0; i < 16; ++i) unit = max(unit, __builtin_fabsf(code[i]) / kLargestWhole);
    std::int16_t whole[16];
    for (int i = 0; i < 16; ++i) whole[i] = std::int16_t(_mm_cvt_ss2si(_mm_set_ss(code[i] / unit)));
    low_bytes = byte_plane(whole, 0), high_bytes = byte_plane(whole, 1);
  }

  CRG_INLINE void values(const char* from, __m256i* to) const {
    const __m256i packed = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)), nibble = _mm256_set1_epi8(15);
    const __m256i levels[2] = {_mm256_srli_epi16(packed, 4) & nibble, packed & nibble};
    CRG_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const __m256i low = _mm256_shuffle_epi8(low_bytes, levels[odd]), high = _mm256_shuffle_epi8(high_bytes, levels[odd]);
      to[2 * odd] = _mm256_unpacklo_epi8(low, high), to[2 * odd + 1] = _mm256_unpackhi_epi8(low, high);
    }
  }

  // The even ones come before the odd ones. A vector's halves hold those of columns 32 apart.
  static void arrange(const __m256i* from, __m256i* to) {
    __m256i even[4], odd[4];
    for (int j = 0; j < 4; ++j) {
      const __m256 first = __m256(_mm256_permute2x128_si256(from[j], from[4 + j], 0x20));
      const __m256 second = __m256(_mm256_permute2x128_si256(from[j], from[4 + j], 0x31));
      even[j] = __m256i(_mm256_shuffle_ps(first, second, 0x88)), odd[j] = __m256i(_mm256_shuffle_ps(first, second, 0xdd));
    }
    for (int half = 0; half < 2; ++half) {
      to[half] = _mm256_packs_epi32(even[2 * half], even[2 * half + 1]);
      to[2 + half] = _mm256_packs_epi32(odd[2 * half], odd[2 * half + 1]);
    }
  }
};

// A run's absmax in one row of weights.
struct NoScale { float operator()(Index) const { return 1; } };
struct BlockScale {
  const float* by_block;
  int shift;  // From a run to its block.
  float operator()(Index run) const { return by_block[run >> shift]; }
};

// `to` gets the whole numbers, and after them the unit of each run's products.
template <class Levels> void round_runs(const Levels& levels, const float* x, Index columns, float* to) {
  for (Index i = 0; i < columns; i += kWholeRun) {
    Vec sizes{}, zeros{};  // The second turns into NaN if any is not finite.
    for (Index j = 0; j < kWholeRun; j += kLanes) {
      const Vec value = load<Dtype::f32>(x + i + j);
      sizes = larger(sizes, larger(value, -value));
      zeros += value * 0.f;
    }
    const float step = max(largest(sizes) / kLargestWhole, __FLT_MIN__);
    to[columns / 2 + i / kWholeRun] = step * levels.unit + sum(zeros);
    __m256i whole[8], arranged[4];
    for (int j = 0; j < 8; ++j) whole[j] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i + 8 * j) * (1 / step));
    Levels::arrange(whole, arranged);
    std::memcpy(to + i / 2, arranged, sizeof arranged);
  }
}

// out[r][n[s]] = x[r] . w[n[s]], for rows of x from `round_runs`.
template <int kRows, int kWidth, class Levels, class Scale>
CRG_INLINE void whole_tile(const Levels& levels, Rows x, const Matrix& w, const Index* n, const Scale* scales, Rows out) {
  __m256 sums[kWidth][kRows] = {};
  for (Index run = 0; run < w.columns / kWholeRun; ++run) {
    CRG_UNROLL for (int s = 0; s < kWidth; ++s) {
      const char* const from = w.data + n[s] * w.stride + run * Levels::kRunBytes;
      prefetch(from, kPrefetchBytes);
      __m256i weights[4];
      levels.values(from, weights);
      CRG_UNROLL for (int r = 0; r < kRows; ++r) {
        const __m256i* values = reinterpret_cast<const __m256i*>(x[r]) + 4 * run;
        const auto products = [&](int j) { return _mm256_madd_epi16(weights[j], _mm256_loadu_si256(values + j)); };
        const __m256i total = _mm256_add_epi32(_mm256_add_epi32(products(0), products(1)), _mm256_add_epi32(products(2), products(3)));
        const __m256 unit = _mm256_set1_ps(x[r][w.columns / 2 + run]) * scales[s](run);
        sums[s][r] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(total), unit, sums[s][r]);
      }
    }
  }
  CRG_UNROLL for (int s = 0; s < kWidth; ++s) {
    CRG_UNROLL for (int r = 0; r < kRows; ++r) {
      const Quad four = _mm256_castps256_ps128(sums[s][r]) + _mm256_extractf128_ps(sums[s][r], 1);
      const Quad two = four + _mm_movehl_ps(four, four);
      out[r][n[s]] = two[0] + two[1];
    }
  }
}

// As `dots`, with `buffer` for count * columns floats. `scale_of(n)` gives the scale of the matrix's row n.
template <class Levels, class ScaleOf>
void whole_dots(const Levels& levels, Rows x, Index count, const Matrix& w, ScaleOf scale_of, Rows out, float* buffer) {
  const Rows rounded{buffer, w.columns};
  for (Index r = 0; r < count; ++r) round_runs(levels, x[r], w.columns, rounded[r]);
  const Tiling tiling{count};
  constexpr int kCount = Levels::kLevelStreams;
  const Index length = ceil_div(w.rows, kCount);
  for (Index i = 0; i < length; ++i) {
    Index n[kCount];  // Streams that have ended repeat the last row.
    decltype(scale_of(0)) scales[kCount];
    CRG_UNROLL for (int s = 0; s < kCount; ++s) n[s] = min(s * length + i, w.rows - 1), scales[s] = scale_of(n[s]);
    tiling.for_tiles([&](Index r, auto tile) {
      constexpr int kRows = decltype(tile)::value, kWidth = kRows < kCount ? kCount / kRows : 1;
      for (int s = 0; s < kCount; s += kWidth) whole_tile<kRows, kWidth>(levels, rounded.from(r), w, n + s, scales + s, out.from(r));
    });
  }
}
#endif

}  // namespace
}  // namespace crg
