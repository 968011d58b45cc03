// The quantised kinds of weight for linear.h. crg_kernels/ops/weights.py describes their layouts.
#pragma once

#include "linear.h"
#include "whole_numbers.h"

namespace crg {
namespace {

struct Int8Weight {
  static constexpr Index kGrain = 1;
  const Matrix levels;
  const Row absmax;
  const Index rows = levels.rows, columns = levels.columns;
  const bool may_round;  // Only the forward asks.

  Int8Weight(const View* tensors, const double* scalars)
      : levels(matrix(tensors[0])), absmax(row(tensors[1])), may_round(scalars[0] != 0) {}

  Index own_floats(Index count) const { return count * columns; }

  void multiply(Rows x, Index count, Range part, Rows out, float* own) const {
    multiply_levels(x, count, levels.slice(part.begin, part.end), out, own);
    rescale(out, count, part);
  }

  void transposed(Rows x, Index count, Range part, Rows out, float*) const {
    rescale(x, count, part);
    mix_of<Dtype::i8>(x, count, levels.slice(part.begin, part.end), out);
  }

  void multiply_levels(Rows x, Index count, const Matrix& part, Rows out, [[maybe_unused]] float* own) const {
#if defined(__AVX2__) && !defined(__AVX512F__)  // With vectors twice as wide, fp32 takes no more instructions.
    if (may_round && columns % kWholeRun == 0) {
      return whole_dots(WholeBytes{}, x, count, part, [](Index) { return NoScale{}; }, out, own);
    }
#endif
    dots_of<Dtype::i8>(x, count, part, out);
  }

  void rescale(Rows x, Index count, Range part) const {
    const Row factors = absmax.part(part.begin, part.end - part.begin);
    for (Index r = 0; r < count; ++r) {
      const Row values = floats(x[r], factors.length);
      for (Index i = 0; i < factors.length; i += kLanes) values.set(i, values.get(i) * factors.get(i) * (1.f / 127));
    }
  }
};

inline Matrix staged(Rows stage, Index rows, Index columns) {
  return {reinterpret_cast<const char*>(stage.data), Dtype::f32, rows, columns, stage.stride * Index(sizeof(float))};
}

// As `mix`, without its care for memory, for a stage of whole runs.
inline void mix_staged(Rows x, Index count, Rows stage, Index height, Index columns, Rows out) {
  Tiling{count}.for_tiles([&](Index first, auto tile) {
    constexpr int kRows = decltype(tile)::value, kWidth = tile_width(kRows) * kLanes > kRun ? 2 : tile_width(kRows);
    for (Index column = 0; column < columns; column += kWidth * kLanes) {
      Vec sums[kRows][kWidth] = {};
      _Pragma("GCC unroll 4") for (Index n = 0; n < height; ++n) {
        Vec weights[kWidth];
        CRG_UNROLL for (int c = 0; c < kWidth; ++c) weights[c] = in_register(load<Dtype::f32>(stage[n] + column + c * kLanes));
        CRG_UNROLL for (int r = 0; r < kRows; ++r) {
          CRG_UNROLL for (int c = 0; c < kWidth; ++c) sums[r][c] = fma(splat(x[first + r][n]), weights[c], sums[r][c]);
        }
      }
      CRG_UNROLL for (int r = 0; r < kRows; ++r) {
        CRG_UNROLL for (int c = 0; c < kWidth; ++c) {
          float* const to = out[first + r] + column + c * kLanes;
          store_lanes(to, load<Dtype::f32>(to) + sums[r][c], kLanes);
        }
      }
    }
  });
}

// Its exact products decode a few rows at a time into a stage that stays in the core's cache.
struct FourBitWeight {
  static constexpr Index kGrain = 1, kStageRows = 16, kStageColumns = 128, kNestedBlock = 256;
  const View &levels, &code, &absmax, &nested_levels, &nested_code, &nested_absmax, &offset;
  const Index rows = levels.shape[0], blocks = levels.shape[1], block_size = 2 * levels.shape[2];
  const Index columns = blocks * block_size;
  const bool may_round;  // Only the forward asks.

  FourBitWeight(const View* t, const double* scalars)
      : levels(t[0]), code(t[1]), absmax(t[2]), nested_levels(t[3]), nested_code(t[4]), nested_absmax(t[5]),
        offset(t[6]), may_round(scalars[0] != 0) {}

  Index own_floats(Index count) const {
    return kStageRows * whole_lines(blocks) + max(kStreams * (columns + 16), kStageRows * kStageColumns) + count * columns;
  }

  static const float* floats_of(const View& view) { return reinterpret_cast<const float*>(view.data); }

  // The absmax of each block of row n, decoded into `buffer` if it is nested.
  CRG_INLINE const float* scales(Index n, float* buffer) const {
    if (absmax.data) return reinterpret_cast<const float*>(address(absmax, n));
    const auto* level = reinterpret_cast<const std::uint8_t*>(address(nested_levels, n));
    const float *values = floats_of(nested_code), *factors = floats_of(nested_absmax), shift = row(offset).get(0)[0];
    for (Index g = 0; g < blocks; ++g) buffer[g] = values[level[g]] * factors[std::size_t(n * blocks + g) / kNestedBlock] + shift;
    return buffer;
  }

  CRG_INLINE void decode(const Codebook& codebook, Index n, const float* scales, Range span, float* to) const {
    const char* from = address(levels, n);
    const int shift = __builtin_ctzll(block_size);
    for (Index i = span.begin; i < span.end; i += kRun) {
      codebook.decode(from + i / 2, splat(scales[i >> shift]), to + (i - span.begin));
    }
  }

  void multiply(Rows x, Index count, Range part, Rows out, float* own) const {
    float* const rest = own + kStageRows * whole_lines(blocks);
#ifdef __AVX2__
    if (may_round && block_size % kWholeRun == 0) {
      const int shift = __builtin_ctzll(block_size / kWholeRun);
      const auto scale_of = [&](Index n) { return BlockScale{scales(part.begin + n, own), shift}; };
      const Matrix whole{levels.data, levels.dtype, rows, columns, levels.stride[0]};
      return whole_dots(WholeNibbles(floats_of(code)), x, count, whole.slice(part.begin, part.end), scale_of, out, rest);
    }
#endif
    const Codebook codebook(floats_of(code));
    const Rows stage{rest, columns + 16};
    for (Index n = part.begin; n < part.end; n += kStreams) {
      const Index height = min<Index>(kStreams, part.end - n);
      for (Index s = 0; s < height; ++s) decode(codebook, n + s, scales(n + s, own), {0, columns}, stage[s]);
      dots_of<Dtype::f32>(x, count, staged(stage, height, columns), out.from(0, n - part.begin));
    }
  }

  void transposed(Rows x, Index count, Range part, Rows out, float* own) const {
    const Codebook codebook(floats_of(code));
    const Rows buffers{own, whole_lines(blocks)}, stage{buffers[kStageRows], kStageColumns};
    for (Index n = part.begin; n < part.end; n += kStageRows) {
      const Index height = min(kStageRows, part.end - n);
      const float* by_row[kStageRows];
      for (Index s = 0; s < height; ++s) by_row[s] = scales(n + s, buffers[s]);
      for (Index start = 0; start < columns; start += kStageColumns) {
        const Index end = min(start + kStageColumns, columns);
        for (Index s = 0; s < height; ++s) {
          for (Index i = start / 2; i < end / 2; i += 64) prefetch(levels.data, (n + kStageRows + s) * levels.stride[0] + i);
          decode(codebook, n + s, by_row[s], {start, end}, stage[s]);
        }
        mix_staged(x.from(0, n - part.begin), count, stage, height, end - start, out.from(0, start));
      }
    }
  }
};

// A block of a panel decodes most easily into its transpose, so the two products change places.
struct RepackedWeight {
  static constexpr Index kGrain = 32;
  const View &levels, &code, &absmax;
  const Index rows = levels.shape[0] * kGrain, blocks = levels.shape[1], block_size = 2 * levels.shape[2];
  const Index columns = blocks * block_size;

  RepackedWeight(const View* t, const double*) : levels(t[0]), code(t[1]), absmax(t[2]) {}

  Index own_floats(Index count) const { return (kGrain + count) * block_size; }

  // Calls body(first row, first column, the transposed block).
  template <class F> CRG_INLINE void for_blocks(Range part, float* own, F&& body) const {
    const Codebook codebook(reinterpret_cast<const float*>(code.data));
    const Rows stage{own, kGrain};
    for (Index n = part.begin; n < part.end; n += kGrain) {
      for (Index g = 0; g < blocks; ++g) {
        for (Index i = 0; i < kGrain / 2; i += kLanes) {
          const Vec upper = row(absmax, g).get(n + i), lower = row(absmax, g).get(n + kGrain / 2 + i);
          for (Index pair = 0; 2 * pair < block_size; ++pair) {
            Halves packed;
            std::memcpy(&packed, address(levels, n / kGrain, g, pair) + 2 * i, sizeof packed);
            const Bits bits = __builtin_convertvector(packed, Bits);
            CRG_UNROLL for (int column = 0; column < 2; ++column) {
              float* const to = stage[2 * pair + column] + i;
              store_lanes(to, codebook.look_up(bits >> 8 * column) * upper, kLanes);
              store_lanes(to + kGrain / 2, codebook.look_up(bits >> (8 * column + 4)) * lower, kLanes);
            }
          }
        }
        body(n - part.begin, g * block_size, staged(stage, block_size, kGrain));
      }
    }
  }

  void multiply(Rows x, Index count, Range part, Rows out, float* own) const {
    for (Index r = 0; r < count; ++r) std::memset(out[r], 0, (part.end - part.begin) * sizeof(float));
    for_blocks(part, own, [&](Index n, Index column, const Matrix& block) {
      mix_of<Dtype::f32>(x.from(0, column), count, block, out.from(0, n));
    });
  }

  void transposed(Rows x, Index count, Range part, Rows out, float* own) const {
    const Rows product{own + kGrain * block_size, block_size};
    for_blocks(part, own, [&](Index n, Index column, const Matrix& block) {
      dots_of<Dtype::f32>(x.from(0, n), count, block, product);
      for (Index r = 0; r < count; ++r) {
        for (Index i = 0; i < block_size; ++i) out[r][column + i] += product[r][i];
      }
    });
  }
};

}  // namespace
}  // namespace crg
