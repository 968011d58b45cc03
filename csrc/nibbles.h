// Turning 4-bit levels into their values. A byte holds two neighbours, the first in its high half.
#pragma once

#include "products.h"

namespace crg {
namespace {

constexpr Index kRun = 32;  // The weights that are decoded together. Every block size is a multiple of it.

// The address may lie past the tensor, where a pointer may not.
CRG_INLINE void prefetch(const char* start, Index offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(start) + offset), 0, 2);
}

#ifdef __AVX2__
// One byte of each of 16 values, in both halves of a vector, where a byte shuffle can look it up.
template <class T> inline __m256i byte_plane(const T* values, int byte) {
  char plane[32];
  for (int i = 0; i < 32; ++i) plane[i] = reinterpret_cast<const char*>(values + i % 16)[byte];
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(plane));
}
#endif

// The exact values.
struct Codebook {
  float values[16];
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m256i planes[4];
#endif

  explicit Codebook(const float* code) {
    std::memcpy(values, code, sizeof values);
#if defined(__AVX2__) && !defined(__AVX512F__)
    for (int byte = 0; byte < 4; ++byte) planes[byte] = byte_plane(code, byte);
#endif
  }

  // By the low four bits of each lane.
  CRG_INLINE Vec look_up(Bits levels) const {
#ifdef __AVX512F__
    return _mm512_permutexvar_ps(__m512i(levels), _mm512_loadu_ps(values));
#else
    Vec found;
    CRG_UNROLL for (int i = 0; i < kLanes; ++i) found[i] = values[levels[i] & 15];
    return found;
#endif
  }

  // One run of weights, scaled.
  CRG_INLINE void decode(const char* from, Vec scale, float* to) const {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // A byte goes to a word of its own, and its halves to that word's bytes, such that the unpacking ends in order.
    const __m256i spread = _mm256_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1,  //
                                            2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1);
    const __m256i packed = _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    const __m256i words = _mm256_mullo_epi16(_mm256_shuffle_epi8(packed, spread), _mm256_set1_epi16(0x1001));
    const __m256i levels = _mm256_srli_epi16(words, 4);
    __m256i bytes[4];
    CRG_UNROLL for (int byte = 0; byte < 4; ++byte) bytes[byte] = _mm256_shuffle_epi8(planes[byte], levels);
    const __m256i low[2] = {_mm256_unpacklo_epi8(bytes[0], bytes[1]), _mm256_unpackhi_epi8(bytes[0], bytes[1])};
    const __m256i high[2] = {_mm256_unpacklo_epi8(bytes[2], bytes[3]), _mm256_unpackhi_epi8(bytes[2], bytes[3])};
    CRG_UNROLL for (int half = 0; half < 2; ++half) {
      store_lanes(to + 16 * half, Vec(_mm256_unpacklo_epi16(low[half], high[half])) * scale, kLanes);
      store_lanes(to + 16 * half + 8, Vec(_mm256_unpackhi_epi16(low[half], high[half])) * scale, kLanes);
    }
#else
    CRG_UNROLL for (Index i = 0; i < kRun; i += kLanes) store_lanes(to + i, look_up(levels_at(from + i / 2)) * scale, kLanes);
#endif
  }

  static CRG_INLINE Bits levels_at(const char* from) {
#ifdef __AVX512F__
    const __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
    return Bits(_mm512_srli_epi64(bytes, 4) | _mm512_slli_epi64(bytes, 32));
#else
    Bits levels;
    CRG_UNROLL for (int i = 0; i < kLanes; ++i) levels[i] = std::uint8_t(from[i / 2]) >> (i % 2 ? 0 : 4);
    return levels;
#endif
  }
};

#ifdef __AVX2__
constexpr Index kWholeRun = 64;

// Products of whole numbers, which take a third of the time. The values and each run of activations are
// scaled to 15 bits, so that they are finer than a 16-bit model's own, and eight products fit in 32.
struct WholeCodebook {
  static constexpr float kLargest = 16383;
  __m256i low_bytes, high_bytes;
  float unit = 0;  // What a value of 1 stands for.

  explicit WholeCodebook(const float* code) {
    for (int i = 0; i < 16; ++i) unit = max(unit, __builtin_fabsf(code[i]) / kLargest);
    std::int16_t values[16];
    for (int i = 0; i < 16; ++i) values[i] = std::int16_t(_mm_cvt_ss2si(_mm_set_ss(code[i] / unit)));
    low_bytes = byte_plane(values, 0), high_bytes = byte_plane(values, 1);
  }

  // `to` gets the whole numbers, in the order in which `dot` meets their weights, and then each run's unit.
  void round(const float* x, Index columns, float* to) const {
    for (Index i = 0; i < columns; i += kWholeRun) {
      Vec sizes{}, zeros{};  // The second turns into NaN if any is not finite.
      for (Index j = 0; j < kWholeRun; j += kLanes) {
        const Vec value = load<Dtype::f32>(x + i + j);
        sizes = larger(sizes, larger(value, -value));
        zeros += value * 0.f;
      }
      const float step = max(largest(sizes) / kLargest, __FLT_MIN__);
      to[columns / 2 + i / kWholeRun] = step * unit + sum(zeros);
      const __m256 inverse = _mm256_set1_ps(1 / step);
      __m256i even[4], odd[4];  // Of each 16, in the two halves of a vector.
      for (int part = 0; part < 4; ++part) {
        const float* from = x + i + 16 * (part / 2) + 8 * (part % 2);
        const auto whole = [&](int j) { return _mm256_cvtps_epi32(_mm256_loadu2_m128(from + 32 + j, from + j) * inverse); };
        const __m256 first = __m256(whole(0)), second = __m256(whole(4));
        even[part] = __m256i(_mm256_shuffle_ps(first, second, 0x88));
        odd[part] = __m256i(_mm256_shuffle_ps(first, second, 0xdd));
      }
      __m256i* const run = reinterpret_cast<__m256i*>(to + i / 2);
      for (int half = 0; half < 2; ++half) {
        _mm256_storeu_si256(run + half, _mm256_packs_epi32(even[2 * half], even[2 * half + 1]));
        _mm256_storeu_si256(run + 2 + half, _mm256_packs_epi32(odd[2 * half], odd[2 * half + 1]));
      }
    }
  }

  // out[r][0] = x[r] . one row of weights, for rows of x from `round`.
  template <int kRows>
  CRG_INLINE void dot(Rows x, const char* from, const float* scales, Index columns, Index block_size, Rows out) const {
    const __m256i nibble = _mm256_set1_epi8(15);
    const int shift = __builtin_ctzll(block_size / kWholeRun);
    __m256 sums[kRows] = {};
    for (Index run = 0; run < columns / kWholeRun; ++run) {
      prefetch(from, 32 * run + kPrefetchBytes);
      const __m256i packed = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + run);
      const __m256i levels[2] = {_mm256_srli_epi16(packed, 4) & nibble, packed & nibble};
      __m256i weights[4];
      CRG_UNROLL for (int odd = 0; odd < 2; ++odd) {
        const __m256i low = _mm256_shuffle_epi8(low_bytes, levels[odd]), high = _mm256_shuffle_epi8(high_bytes, levels[odd]);
        weights[2 * odd] = _mm256_unpacklo_epi8(low, high), weights[2 * odd + 1] = _mm256_unpackhi_epi8(low, high);
      }
      const __m256 scale = _mm256_set1_ps(scales[run >> shift]);
      CRG_UNROLL for (int r = 0; r < kRows; ++r) {
        const __m256i* values = reinterpret_cast<const __m256i*>(x[r]) + 4 * run;
        const auto products = [&](int j) { return _mm256_madd_epi16(weights[j], _mm256_loadu_si256(values + j)); };
        const __m256i total = _mm256_add_epi32(_mm256_add_epi32(products(0), products(1)), _mm256_add_epi32(products(2), products(3)));
        sums[r] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(total), scale * _mm256_set1_ps(x[r][columns / 2 + run]), sums[r]);
      }
    }
    CRG_UNROLL for (int r = 0; r < kRows; ++r) {
      const Quad four = _mm256_castps256_ps128(sums[r]) + _mm256_extractf128_ps(sums[r], 1);
      const Quad two = four + _mm_movehl_ps(four, four);
      out[r][0] = two[0] + two[1];
    }
  }
};
#endif

}  // namespace
}  // namespace crg
