// The short causal convolution, forward and backward.
#pragma once

#include "scalars.h"

namespace crg {
namespace {

constexpr Index kChannelBlock = 128;

// A thread's block of the weight as it lies, and with each tap's channels side by side.
Index convolve_scratch(const Arguments& a, Index threads) { return threads * 2 * kChannelBlock * a.tensors[1].shape[1]; }

// taps [K, kChannelBlock] = weight [start : start + count].T
inline void gather_taps(const View& weight, Index start, Index count, float* spare, float* taps) {
  const Index width = weight.shape[1];
  if (weight.stride[0] == width * size_of(weight.dtype)) {
    copy({address(weight, start), weight.dtype, count * width}, floats(spare, count * width));
  } else {
    for (Index c = 0; c < count; ++c) copy(row(weight, start + c), floats(spare + c * width, width));
  }
  for (Index tap = 0; tap < width; ++tap) {
    for (Index c = 0; c < count; ++c) taps[tap * kChannelBlock + c] = spare[c * width + tap];
  }
}

template <bool kBackward> void convolve(const Arguments& a, const Team& team) {
  const View &past = a.tensors[0], &weight = a.tensors[1], &bias = a.tensors[2], &places = a.tensors[3];
  const View &x = a.tensors[4], &out = a.tensors[5], &grad = a.tensors[6];
  const bool silu = a.scalars[0] != 0;
  const Index channels = weight.shape[0], width = weight.shape[1];
  float* const spare = team.scratch + team.rank * 2 * kChannelBlock * width;
  float* const taps = spare + kChannelBlock * width;
  const auto [begin, end] = share(team, ceil_div(channels, kChannelBlock));
  for (Index start = begin * kChannelBlock; start < end * kChannelBlock; start += kChannelBlock) {
    const Index count = min(kChannelBlock, channels - start);
    gather_taps(weight, start, count, spare, taps);
    const Row sums = floats(spare, count);
    const auto tap_at = [&](Index distance) { return floats(taps + (width - 1 - distance) * kChannelBlock, count); };
    for (Index r = 0; r < x.shape[0]; ++r) {
      const Index sequence = clamped(integer(places, r, 0), past.shape[0]), position = integer(places, r, 1);
      for (Index i = 0; i < count; i += kLanes) sums.set(i, bias.data ? row(bias).part(start, count).get(i) : Vec{});
      for (Index distance = 0; distance < width; ++distance) {
        const Row input = (distance ? ring_row(past, sequence, position - distance) : row(x, r)).part(start, count);
        for (Index i = 0; i < count; i += kLanes) sums.set(i, fma(input.get(i), tap_at(distance).get(i), sums.get(i)));
      }
      const Row to = row(out, r).part(start, count);
      for (Index i = 0; i < count; i += kLanes) {
        const Vec y = sums.get(i), s = sigmoid(y);
        if constexpr (kBackward) {
          const Vec linear = row(grad, r).part(start, count).get(i) * tap_at(0).get(i);
          to.set(i, silu ? linear * s * fma(y, 1.f - s, splat(1.f)) : linear);
        } else {
          to.set(i, silu ? y * s : y);
        }
      }
    }
  }
}

}  // namespace
}  // namespace crg
