// RMS norm, RoPE and the elementwise kernels, forward and backward.
#pragma once

#include "scalars.h"

namespace crg {
namespace {

// Calls body(r, start, count) for this thread's share of the groups of `width` columns of x.
template <class F> CRG_INLINE void for_groups(const View& x, Index width, const Team& team, F&& body) {
  const Index groups = ceil_div(x.shape[1], width);
  const auto [begin, end] = share(team, x.shape[0] * groups);
  for (Index task = begin; task < end; ++task) {
    const Index start = task % groups * width;
    body(task / groups, start, min(width, x.shape[1] - start));
  }
}

inline float inverse_rms(Row x, double eps) {
  Vec squares{};
  for (Index i = 0; i < x.length; i += kLanes) squares = fma(x.get(i), x.get(i), squares);
  return float(1 / __builtin_sqrt(double(sum(squares)) / x.length + eps));
}

void rms_norm(const Arguments& a, const Team& team) {
  const Row weight = row(a.tensors[1]);
  const float offset = a.scalars[1];
  for_groups(a.tensors[0], weight.length, team, [&](Index r, Index start, Index width) {
    const Row x = row(a.tensors[0], r).part(start, width), out = row(a.tensors[2], r).part(start, width);
    const float inverse = inverse_rms(x, a.scalars[0]);
    for (Index i = 0; i < width; i += kLanes) out.set(i, x.get(i) * inverse * (weight.get(i) + offset));
  });
}

void rms_norm_backward(const Arguments& a, const Team& team) {
  const Row weight = row(a.tensors[1]);
  const bool accumulate = a.scalars[1] != 0;
  const float offset = a.scalars[2];
  for_groups(a.tensors[0], weight.length, team, [&](Index r, Index start, Index width) {
    const Row x = row(a.tensors[0], r).part(start, width), out = row(a.tensors[2], r).part(start, width);
    const Row grad = row(a.tensors[3], r).part(start, width);
    const float inverse = inverse_rms(x, a.scalars[0]);
    const auto weighted = [&](Index i) { return grad.get(i) * (weight.get(i) + offset); };
    Vec along{};
    for (Index i = 0; i < width; i += kLanes) along = fma(weighted(i), x.get(i) * inverse, along);
    const Vec minus_mean = splat(-sum(along) / width);
    for (Index i = 0; i < width; i += kLanes) {
      const Vec dx = fma(x.get(i) * inverse, minus_mean, weighted(i)) * inverse;
      out.set(i, accumulate ? dx + out.get(i) : dx);
    }
  });
}

// x [N, G, C] is runs of whole heads, with anything that is not rotated between them.
void rope(const Arguments& a, const Team& team) {
  const Index half = a.tensors[1].shape[1];
  const float direction = a.scalars[0] != 0 ? -1.f : 1.f;
  const View& runs = a.tensors[0];
  const Index run_heads = runs.shape[2] / (2 * half), heads = runs.shape[1] * run_heads;
  const auto [begin, end] = share(team, runs.shape[0] * heads);
  for (Index task = begin; task < end; ++task) {
    const Index r = task / heads, start = task % run_heads * 2 * half;
    const Row x = row(runs, r, task % heads / run_heads), low = x.part(start, half), high = x.part(start + half, half);
    for (Index i = 0; i < half; i += kLanes) {
      const Vec cos = row(a.tensors[1], r).get(i), sin = row(a.tensors[2], r).get(i) * direction;
      const Vec l = low.get(i), h = high.get(i);
      low.set(i, fma(l, cos, -h * sin));
      high.set(i, fma(h, cos, l * sin));
    }
  }
}

constexpr Index kElementwiseGroup = 256;

void scale(const Arguments& a, const Team& team) {
  const float factor = a.scalars[0];
  const bool accumulate = a.scalars[1] != 0;
  for_groups(a.tensors[0], kElementwiseGroup, team, [&](Index r, Index start, Index count) {
    const Row x = row(a.tensors[0], r), out = row(a.tensors[1], r);
    for (Index i = start; i < start + count; i += kLanes) {
      out.set(i, accumulate ? fma(x.get(i), splat(factor), out.get(i)) : x.get(i) * factor);
    }
  });
}

void copy_columns(const Arguments& a, const Team& team) {
  const View &x = a.tensors[0], &out = a.tensors[1];
  const Index offset = Index(a.scalars[0]), groups = x.shape[1];
  const bool accumulate = a.scalars[1] != 0;
  const Index first = max(-offset, Index(0)), count = min(out.shape[2], x.shape[2] - offset) - first;
  const auto [begin, end] = share(team, x.shape[0] * groups);
  for (Index task = begin; task < end; ++task) {
    const Row whole = row(out, task / groups, task % groups);
    if (!accumulate) std::memset(whole.data, 0, whole.length * size_of(whole.dtype));
    if (count <= 0) continue;
    const Row from = row(x, task / groups, task % groups).part(first + offset, count), to = whole.part(first, count);
    for (Index i = 0; i < count; i += kLanes) to.set(i, to.get(i) + from.get(i));
  }
}

// The gates of `multiply`. With one for each column a vector has its own, and else it shares that of its group.
struct Multiplier {
  const View& gate;
  Index width;
  bool takes_sigmoid;

  Multiplier(const View& gate, const View& x, double flag) : gate(gate), width(x.shape[1] / gate.shape[1]), takes_sigmoid(flag) {}

  Index group() const { return width == 1 ? kElementwiseGroup : width; }
  Vec at(Index r, Index column) const { return width == 1 ? row(gate, r).get(column) : splat(element(row(gate, r), column / width)); }
  Vec factor(Vec g) const { return takes_sigmoid ? sigmoid(g) : g; }
  Vec slope(Vec g) const { return takes_sigmoid ? sigmoid(g) * sigmoid(-g) : splat(1.f); }

  void apply(Index r, Index start, Row x, Row out) const {
    const Vec shared = factor(at(r, start));
    for (Index i = 0; i < x.length; i += kLanes) out.set(i, x.get(i) * (width == 1 ? factor(at(r, start + i)) : shared));
  }
};

void multiply(const Arguments& a, const Team& team) {
  const View &x = a.tensors[1], &out = a.tensors[2];
  const Multiplier gates(a.tensors[0], x, a.scalars[0]);
  for_groups(x, gates.group(), team, [&](Index r, Index start, Index count) {
    gates.apply(r, start, row(x, r).part(start, count), row(out, r).part(start, count));
  });
}

void multiply_backward(const Arguments& a, const Team& team) {
  const Multiplier gates(a.tensors[1], a.tensors[2], a.scalars[0]);
  for_groups(a.tensors[2], gates.group(), team, [&](Index r, Index start, Index count) {
    const Row grad = row(a.tensors[0], r).part(start, count), x = row(a.tensors[2], r).part(start, count);
    const Row d_gate = row(a.tensors[3], r);
    if (gates.width == 1) {
      for (Index i = 0; i < count; i += kLanes) d_gate.set(start + i, grad.get(i) * x.get(i) * gates.slope(gates.at(r, start + i)));
    } else {
      set_element(d_gate, start / gates.width, dot(grad, x) * gates.slope(gates.at(r, start))[0]);
    }
    gates.apply(r, start, grad, row(a.tensors[4], r).part(start, count));
  });
}

// SiLU and GELU's tanh approximation are both x * sigmoid(argument(x)).
struct Silu {
  static Vec argument(Vec x) { return x; }
  static Vec slope(Vec) { return splat(1.f); }
};

struct Gelu {
  static constexpr float kLinear = 1.5957691216057308, kCubic = 0.044715 * 1.5957691216057308;  // 2 sqrt(2 / pi)
  static Vec argument(Vec x) { return x * fma(x * x, splat(kCubic), splat(kLinear)); }
  static Vec slope(Vec x) { return fma(x * x, splat(3 * kCubic), splat(kLinear)); }
};

template <class Activation> void glu(const Arguments& a, const Team& team) {
  for_groups(a.tensors[0], kElementwiseGroup, team, [&](Index r, Index start, Index count) {
    const Row gate = row(a.tensors[0], r), up = row(a.tensors[1], r), out = row(a.tensors[2], r);
    for (Index i = start; i < start + count; i += kLanes) {
      const Vec g = gate.get(i);
      out.set(i, g / (1.f + exp(-Activation::argument(g))) * up.get(i));
    }
  });
}

template <class Activation> void glu_backward(const Arguments& a, const Team& team) {
  for_groups(a.tensors[0], kElementwiseGroup, team, [&](Index r, Index start, Index count) {
    const Row grad = row(a.tensors[0], r), gate = row(a.tensors[1], r), up = row(a.tensors[2], r);
    const Row d_gate = row(a.tensors[3], r), d_up = row(a.tensors[4], r);
    for (Index i = start; i < start + count; i += kLanes) {
      const Vec g = gate.get(i), s = sigmoid(Activation::argument(g)), scaled = grad.get(i) * s;
      d_gate.set(i, scaled * up.get(i) * fma(g * Activation::slope(g), 1.f - s, splat(1.f)));
      d_up.set(i, scaled * g);
    }
  });
}

}  // namespace
}  // namespace crg
