// Vectors of fp32 for the instruction set being compiled, and loads and stores in each dtype.
//
// Everything here and in the kernel headers has internal linkage and uses no standard-library
// template. Otherwise the linker could hand AVX-512 code to the baseline build.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define CRG_INLINE inline __attribute__((always_inline))
#define CRG_UNROLL _Pragma("GCC unroll 16")

namespace crg {
namespace {

#if defined(__AVX512F__)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kRegisters = 32;
#else
constexpr Index kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));

constexpr float kInfinity = __builtin_inff();

template <class T> CRG_INLINE T min(T a, T b) { return b < a ? b : a; }
template <class T> CRG_INLINE T max(T a, T b) { return b > a ? b : a; }
CRG_INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
CRG_INLINE Index whole_lines(Index floats) { return ceil_div(floats, 16) * 16; }
constexpr Index size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : dtype == Dtype::i8 ? 1 : 2; }

CRG_INLINE Vec splat(float x) { return x - Vec{}; }

// a * b + c. The build turns implicit contraction off, so that every tile shape rounds alike.
CRG_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  CRG_UNROLL for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// Keeps the compiler from loading x again for each of its uses.
CRG_INLINE Vec in_register(Vec x) {
#if defined(__SSE2__)
  asm("" : "+v"(x));
#endif
  return x;
}

// The lane sums of four vectors, each added up in the same order.
CRG_INLINE Quad sum4(Vec a, Vec b, Vec c, Vec d) {
#if defined(__AVX512F__)
  const Vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Vec all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif defined(__AVX2__)
  const Vec all = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#else
  return (Quad{a[0], b[0], c[0], d[0]} + Quad{a[2], b[2], c[2], d[2]}) +
         (Quad{a[1], b[1], c[1], d[1]} + Quad{a[3], b[3], c[3], d[3]});
#endif
}

CRG_INLINE float sum(Vec a) { return sum4(a, a, a, a)[0]; }

CRG_INLINE float largest(Vec a) {
  float top = a[0];
  CRG_UNROLL for (int i = 1; i < kLanes; ++i) top = max(top, a[i]);
  return top;
}

CRG_INLINE Vec select(Bits mask, Vec yes, Vec no) { return Vec((mask & Bits(yes)) | (~mask & Bits(no))); }
CRG_INLINE Vec larger(Vec a, Vec b) { return select(Bits(b > a), b, a); }

template <Dtype kType> CRG_INLINE Vec load(const void* from) {
  if constexpr (kType == Dtype::f32) {
    Vec x;
    std::memcpy(&x, from, sizeof x);
    return x;
  } else if constexpr (kType == Dtype::i8) {
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
#else
    Vec x;
    CRG_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = static_cast<const std::int8_t*>(from)[i];
    return x;
#endif
  } else {
    Halves x;
    std::memcpy(&x, from, sizeof x);
#if defined(__AVX512F__)
    if constexpr (kType == Dtype::f16) return _mm512_cvtph_ps(__m256i(x));
    return Vec(Bits(_mm512_cvtepu16_epi32(__m256i(x))) << 16);
#elif defined(__AVX2__)
    if constexpr (kType == Dtype::f16) return _mm256_cvtph_ps(__m128i(x));
    // One shuffle, where widening and shifting would take two turns from the multipliers.
    const __m256i spread = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706,  //
                                             -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
    return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(x)), spread));
#else
    const Bits bits = __builtin_convertvector(x, Bits);
    if constexpr (kType == Dtype::bf16) return Vec(bits << 16);
    const Bits body = (bits & 0x7fff) << 13, exponent = bits & 0x7c00;
    const Vec subnormal = Vec(body + (113u << 23)) - 0x1p-14f;
    Vec magnitude = select(Bits(exponent == 0), subnormal, Vec(body + (112u << 23)));
    magnitude = select(Bits(exponent == 0x7c00), Vec(body | 0x7f800000), magnitude);
    return Vec(Bits(magnitude) | (bits & 0x8000) << 16);
#endif
  }
}

// The first `count` elements, and zeros after them.
template <Dtype kType> CRG_INLINE Vec load(const void* from, Index count) {
  if (count >= kLanes) return load<kType>(from);
  char padded[sizeof(Vec)] = {};
  std::memcpy(padded, from, count * size_of(kType));
  return load<kType>(padded);
}

// Rounds to nearest, ties to even.
template <Dtype kType> CRG_INLINE Halves narrow(Vec x) {
  const Bits bits = Bits(x), nan = Bits(x != x);
  if constexpr (kType == Dtype::bf16) {
    return __builtin_convertvector(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) | (nan & 0x7fc0), Halves);
  } else {
    const Bits body = bits & 0x7fffffff;
    const Bits normal = (body - (112u << 23) + 0xfff + (body >> 13 & 1)) >> 13;
    const Bits subnormal = Bits(Vec(body) + 0.5f) - Bits(splat(0.5f));  // The addition does the rounding.
    Vec result = select(Bits(body < (113u << 23)), Vec(subnormal), Vec(normal));
    result = select(Bits(body >= (143u << 23)), Vec(0x7c00 | (nan & 0x200)), result);
    return __builtin_convertvector(Bits(result) | (bits >> 16 & 0x8000), Halves);
  }
}

template <class T> CRG_INLINE void store_lanes(void* to, T x, Index count) {
  if (count >= kLanes) std::memcpy(to, &x, sizeof x);
  else std::memcpy(to, &x, count * (sizeof x / kLanes));
}

// A run of `length` floating-point elements of any dtype, read and written as fp32 vectors.
struct Row {
  char* data;
  Dtype dtype;
  Index length;

  CRG_INLINE Vec get(Index i) const {
    if (dtype == Dtype::f32) return load<Dtype::f32>(data + 4 * i, length - i);
    if (dtype == Dtype::bf16) return load<Dtype::bf16>(data + 2 * i, length - i);
    return load<Dtype::f16>(data + 2 * i, length - i);
  }

  CRG_INLINE void set(Index i, Vec x) const {
    if (dtype == Dtype::f32) store_lanes(data + 4 * i, x, length - i);
    else if (dtype == Dtype::bf16) store_lanes(data + 2 * i, narrow<Dtype::bf16>(x), length - i);
    else store_lanes(data + 2 * i, narrow<Dtype::f16>(x), length - i);
  }

  CRG_INLINE Row part(Index start, Index count) const { return {data + start * size_of(dtype), dtype, count}; }
};

CRG_INLINE Row floats(float* data, Index length) { return {reinterpret_cast<char*>(data), Dtype::f32, length}; }

template <class... I> CRG_INLINE char* address(const View& view, I... index) {
  Index offset = 0, dim = 0;
  ((offset += index * view.stride[dim++]), ...);
  return view.data + offset;
}

// The last dimension of `view`, at an index into all the others.
template <class... I> CRG_INLINE Row row(const View& view, I... index) {
  return {address(view, index...), view.dtype, view.shape[sizeof...(I)]};
}

inline void copy(Row from, Row to) {
  for (Index i = 0; i < from.length; i += kLanes) to.set(i, from.get(i));
}

// e^x = power * (1 + fraction), for x in [-87, 88]; beyond it, x is clamped.
struct Exponential { Vec power, fraction; };

CRG_INLINE Exponential split_exp(Vec x) {
  x = larger(x, splat(-87.f));
  x = select(Bits(x > 88.f), splat(88.f), x);
  const Vec shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f));  // Its low bits hold round(x / ln 2).
  const Vec n = shifted - 0x1.8p23f;
  const Vec r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2};
  Vec series = splat(1.f / 5040);
  CRG_UNROLL for (int i = 0; i < 5; ++i) series = fma(series, r, splat(kTaylor[i]));
  return {Vec((Bits(shifted) + 127) << 23), fma(series, r * r, r)};
}

CRG_INLINE Vec exp(Vec x) {
  const auto [power, fraction] = split_exp(x);
  return select(Bits(x < -87.f), Vec{}, fma(power, fraction, power));
}

CRG_INLINE Vec tanh(Vec x) {
  const auto [power, fraction] = split_exp(x + x);
  const Vec minus_one = fma(power, fraction, power - 1.f);  // Keeps its precision near zero.
  return minus_one / (minus_one + 2.f);
}

CRG_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// This thread's share of `count` items.
struct Range { Index begin, end; };

CRG_INLINE Range share(const Team& team, Index count) {
  return {count * team.rank / team.size, count * (team.rank + 1) / team.size};
}

}  // namespace
}  // namespace crg
