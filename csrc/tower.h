// Attention in which every query sees every key, as in a vision tower.
//
// Queries lie along the vectors' lanes, so that the softmax needs no sum across lanes, and both products
// are one loop: numbers from the keys or the values, each times a few vectors.
#pragma once

#include "products.h"

namespace crg {
namespace {

constexpr int kQueryVectors = tile_width(kTileRows);
constexpr Index kQueries = kQueryVectors * kLanes;
constexpr Index kTowerKeys = 16 * kTileRows;  // Their scores stay in the nearest cache.

// How operands fill a lane's 32 bits.
struct Singles {
  static constexpr Index kInLane = 1;
  static CRG_INLINE Vec pack(Vec first, Vec) { return first; }
  static CRG_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return fma(a, b, c); }
};

#ifdef __AVX512F__
struct Bf16Pairs {
  static constexpr Index kInLane = 2;
  static CRG_INLINE Vec pack(Vec first, Vec second) {
    return Vec((Bits(first) + 0x8000) >> 16 | ((Bits(second) + 0x8000) & 0xffff0000));
  }
  // In assembly, since the rest of this build must run on processors that lack it.
  static CRG_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
};
#endif

// One number for each of a block of queries.
struct Lanes { Vec of[kQueryVectors]; };

// out[m] = the sum over n of numbers[m * m_stride + n * n_stride] * lanes[n], plus out[m] * `kept` if given.
template <class Operands>
inline void lane_products(const float* numbers, Index rows, Index m_stride, Index depth, Index n_stride,
                          const Lanes* lanes, const Lanes* kept, Lanes* out) {
  for (Index m = 0; m < rows; m += kTileRows) {
    with_count(min<Index>(kTileRows, rows - m), [&](auto tile) {
      constexpr int kRows = decltype(tile)::value;
      Vec sums[kRows][kQueryVectors] = {};
      const float* column = numbers + m * m_stride;
      _Pragma("GCC unroll 4") for (Index n = 0; n < depth; ++n, column += n_stride) {
        Vec vectors[kQueryVectors];
        CRG_UNROLL for (int c = 0; c < kQueryVectors; ++c) vectors[c] = in_register(lanes[n].of[c]);
        CRG_UNROLL for (int r = 0; r < kRows; ++r) {
          std::uint32_t bits;
          std::memcpy(&bits, column + r * m_stride, sizeof bits);
          const Vec number = Vec(bits + Bits{});
          CRG_UNROLL for (int c = 0; c < kQueryVectors; ++c) sums[r][c] = Operands::multiply_add(number, vectors[c], sums[r][c]);
        }
      }
      CRG_UNROLL for (int r = 0; r < kRows; ++r) {
        CRG_UNROLL for (int c = 0; c < kQueryVectors; ++c) {
          out[m + r].of[c] = kept ? fma(out[m + r].of[c], kept->of[c], sums[r][c]) : sums[r][c];
        }
      }
    });
  }
}

// One call's shapes, and one thread's scratch.
struct Tower {
  const View &q, &k, &v, &out;
  const float scale;
  const Index heads = q.shape[1], queries = q.shape[2], keys = k.shape[2], size = q.shape[3];
  const Index padded = whole_lines(size), blocks = ceil_div(queries, kQueries);

  explicit Tower(const Arguments& a)
      : q(a.tensors[0]), k(a.tensors[1]), v(a.tensors[2]), out(a.tensors[3]), scale(float(a.scalars[0])) {}

  Index per_thread() const { return whole_lines((2 * keys + 1) * padded + (2 * size + kTowerKeys + 1) * kQueries); }

  // A query or a key as lanes hold it. bf16 neighbours already are pairs.
  template <class Operands> void pack_vector(Row from, float* to) const {
    if (Operands::kInLane == 1) copy(from, floats(to, size));
    else std::memcpy(to, from.data, size * size_of(from.dtype));
  }

  template <class Operands> void pack_head(Index b, Index h, Rows packed_keys, Rows packed_values) const {
    for (Index j = 0; j < keys; ++j) pack_vector<Operands>(row(k, b, h, j), packed_keys[j]);
    for (Index j = 0; j < keys; j += Operands::kInLane) {
      const Row to = floats(packed_values[j / Operands::kInLane], size);
      for (Index i = 0; i < size; i += kLanes) {
        to.set(i, Operands::pack(row(v, b, h, j).get(i), j + 1 < keys ? row(v, b, h, j + 1).get(i) : Vec{}));
      }
    }
  }

  // Turns scores into packed weights in place, and says by how much all earlier weights shrink.
  template <class Operands> Lanes weigh(Lanes* scores, Index count, Lanes& top, Lanes& total) const {
    Lanes shrink;
    const Lanes old_top = top;
    for (Index j = 0; j < count; ++j) {
      CRG_UNROLL for (int c = 0; c < kQueryVectors; ++c) top.of[c] = larger(top.of[c], scores[j].of[c] * scale);
    }
    Lanes added{};
    for (Index j = 0; j < count; j += Operands::kInLane) {
      CRG_UNROLL for (int c = 0; c < kQueryVectors; ++c) {
        const auto weight = [&](Index key) { return exp(scores[key].of[c] * scale - top.of[c]); };
        const Vec first = weight(j), second = Operands::kInLane == 2 && j + 1 < count ? weight(j + 1) : Vec{};
        added.of[c] += Operands::kInLane == 2 ? first + second : first;
        scores[j / Operands::kInLane].of[c] = Operands::pack(first, second);
      }
    }
    for (int c = 0; c < kQueryVectors; ++c) {
      shrink.of[c] = exp(old_top.of[c] - top.of[c]);
      total.of[c] = fma(total.of[c], shrink.of[c], added.of[c]);
    }
    return shrink;
  }

  template <class Operands> void run(const Team& team) const {
    constexpr Index kInLane = Operands::kInLane;
    Lanes* const packed_queries = reinterpret_cast<Lanes*>(team.scratch + team.rank * per_thread());
    Lanes *const mixed = packed_queries + size, *const scores = mixed + size;
    const Rows packed_keys{reinterpret_cast<float*>(scores + kTowerKeys), padded}, packed_values = packed_keys.from(keys);
    float* const vector = packed_values[keys];
    const auto lane = [](Lanes& lanes, Index query) { return reinterpret_cast<float*>(&lanes) + query; };
    const auto [begin, end] = share(team, q.shape[0] * heads * blocks);
    for (Index task = begin; task < end; ++task) {
      const Index b = task / blocks / heads, h = task / blocks % heads, first = task % blocks * kQueries;
      const Index count = min(kQueries, queries - first);
      if (task == begin || first == 0) pack_head<Operands>(b, h, packed_keys, packed_values);
      std::memset(packed_queries, 0, 2 * size * sizeof(Lanes));
      for (Index t = 0; t < count; ++t) {
        pack_vector<Operands>(row(q, b, h, first + t), vector);
        for (Index i = 0; i < size / kInLane; ++i) std::memcpy(lane(packed_queries[i], t), vector + i, sizeof(float));
      }
      Lanes top, total{};
      for (Vec& lanes : top.of) lanes = splat(-__FLT_MAX__);
      for (Index j = 0; j < keys; j += kTowerKeys) {
        const Index chunk = min(kTowerKeys, keys - j);
        lane_products<Operands>(packed_keys[j], chunk, padded, size / kInLane, 1, packed_queries, nullptr, scores);
        const Lanes shrink = weigh<Operands>(scores, chunk, top, total);
        lane_products<Operands>(packed_values[j / kInLane], size, 1, ceil_div(chunk, kInLane), padded, scores, &shrink, mixed);
      }
      for (Index t = 0; t < count; ++t) {
        for (Index i = 0; i < size; ++i) vector[i] = *lane(mixed[i], t);
        const Row to = row(out, b, h, first + t);
        for (Index i = 0; i < size; i += kLanes) to.set(i, floats(vector, size).get(i) / *lane(total, t));
      }
    }
  }
};

Index full_attention_scratch(const Arguments& a, Index threads) { return threads * Tower(a).per_thread(); }

void full_attention(const Arguments& a, const Team& team) {
  const Tower tower(a);
#ifdef __AVX512F__
  const bool is_bf16 = tower.q.dtype == Dtype::bf16 && tower.k.dtype == Dtype::bf16 && tower.v.dtype == Dtype::bf16;
  if (is_bf16 && tower.size % 2 == 0 && __builtin_cpu_supports("avx512bf16")) return tower.run<Bf16Pairs>(team);
#endif
  tower.run<Singles>(team);
}

}  // namespace
}  // namespace crg
