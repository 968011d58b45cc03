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

}  // namespace
}  // namespace crg
