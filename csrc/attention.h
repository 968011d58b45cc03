// Route attention, split over the keys.
//
// A task is one row's query heads of one KV head, against one chunk of keys. It leaves a partial
// state, and a second phase merges each head's states in order. The row's own key is one more
// chunk. Chunks lie at fixed positions, so neither other rows nor the thread count change a result.
#pragma once

#include "products.h"

namespace crg {
namespace {

constexpr Index kChunk = 128;
constexpr int kVisual = 0, kText = 1, kPadding = 2;  // The first two index routes, gates and effects.

inline float* floats_at(const View& view, Index b, Index r, Index h) {
  return reinterpret_cast<float*>(address(view, b, r, h));
}

// The keys of one task.
struct Chunk {
  Matrix keys, values;
  const std::int8_t* kinds;

  int route(Index j) const { return kinds[j] > 0 ? kVisual : kinds[j] == 0 ? kText : kPadding; }

  // Calls body(route, begin, end) for each run of keys of one kind.
  template <class F> CRG_INLINE void for_runs(F&& body) const {
    for (Index begin = 0; begin < keys.rows;) {
      const std::int8_t kind = kinds[begin];
      const std::uint64_t eight = 0x0101010101010101u * std::uint8_t(kind);
      Index end = begin + 1;
      while (end + 8 <= keys.rows && std::memcmp(kinds + end, &eight, 8) == 0) end += 8;
      while (end < keys.rows && kinds[end] == kind) ++end;
      body(route(begin), begin, end);
      begin = end;
    }
  }
};

struct Task { Index b, r, kv, chunk; };

// One call's shapes, and the layout of its scratch.
struct Problem {
  const View &q, &k, &v, &keys, &values, &kinds, &span, &gates, &sequences;
  const float scale, softcap;
  const Index window, batch, rows, heads, size, kv_heads, group, length;
  const Index padded = whole_lines(size);
  const Index state = 2 * padded + 16;  // One head's partial: O_vis, O_txt, then its top score and total.
  Index first = 0, chunks = ceil_div(length, kChunk) + 1;  // The last chunk is the own key.

  explicit Problem(const Arguments& a)
      : q(a.tensors[0]), k(a.tensors[1]), v(a.tensors[2]), keys(a.tensors[3]), values(a.tensors[4]),
        kinds(a.tensors[5]), span(a.tensors[6]), gates(a.tensors[7]), sequences(a.tensors[8]),
        scale(float(a.scalars[0])), softcap(float(a.scalars[2])), window(Index(a.scalars[1])),
        batch(q.shape[0]), rows(q.shape[1]), heads(q.shape[2]), size(q.shape[3]),
        kv_heads(keys.shape[1]), group(heads / kv_heads), length(keys.shape[2]) {}

  Range seen(Index b, Index r) const {
    const auto* bounds = reinterpret_cast<const std::int32_t*>(address(span, b, r));
    const Index end = min<Index>(bounds[1], length), start = max<Index>(bounds[0], 0);
    return {window ? max(start, end - (window - 1)) : start, end};
  }

  // Drops the chunks before and after all that any row sees, so that a roomy cache costs nothing.
  void trim() {
    Index begin = length, end = 0;
    for (Index i = 0; i < batch * rows; ++i) {
      const Range range = seen(i / rows, i % rows);
      if (range.begin < range.end) begin = min(begin, range.begin), end = max(end, range.end);
    }
    first = begin / kChunk;
    chunks = (begin < end ? ceil_div(end, kChunk) - first : 0) + 1;
  }

  // Clipped, like a span, so that no value in a tensor leads out of bounds.
  Index cached_sequence(Index b) const {
    if (!sequences.data) return b;
    const Index named = reinterpret_cast<const std::int32_t*>(sequences.data)[b];
    return max<Index>(min(named, keys.shape[0] - 1), 0);
  }

  bool is_own(const Task& t) const { return t.chunk == chunks - 1; }

  Chunk chunk(const Task& t) const {
    static const std::int8_t text = 0;
    if (is_own(t)) {
      const auto own = [&](const View& x) { return Matrix{address(x, t.b, t.r, t.kv), x.dtype, 1, size, 0}; };
      return {own(k), own(v), &text};
    }
    const Range range = seen(t.b, t.r);
    const Index begin = max(range.begin, (first + t.chunk) * kChunk);
    const Index count = min(range.end, (first + t.chunk + 1) * kChunk) - begin;
    if (count <= 0) return {};
    const Index sequence = cached_sequence(t.b);
    const auto cached = [&](const View& x) {
      return Matrix{address(x, sequence, t.kv, begin), x.dtype, count, size, x.stride[2]};
    };
    return {cached(keys), cached(values), reinterpret_cast<const std::int8_t*>(address(kinds, sequence, begin))};
  }

  Index tasks() const { return batch * kv_heads * chunks * rows; }
  Index local_floats() const { return 2 * group * (padded + kChunk); }
  float* local(const Team& team) const { return team.scratch + team.rank * local_floats(); }

  Rows states(const Team& team, const Task& t) const {
    const Index index = ((t.b * kv_heads + t.kv) * chunks + t.chunk) * rows + t.r;
    return {team.scratch + team.size * local_floats() + index * group * state, state};
  }

  // Rows vary fastest, so that they find their chunk in the core's cache.
  template <class F> CRG_INLINE void for_tasks(const Team& team, F&& body) const {
    const auto [begin, end] = share(team, tasks());
    for (Index i = begin; i < end; ++i) {
      const Index head = i / rows / chunks;
      body(Task{head / kv_heads, i % rows, head % kv_heads, i / rows % chunks});
    }
  }

  // Calls body(b, r, h, partial), where partial(c) is the head's state from chunk c.
  template <class F> CRG_INLINE void for_heads(const Team& team, F&& body) const {
    const auto [begin, end] = share(team, batch * rows * heads);
    for (Index i = begin; i < end; ++i) {
      const Index b = i / heads / rows, r = i / heads % rows, h = i % heads;
      float* const start = states(team, {b, r, h / group, 0})[h % group];
      body(b, r, h, [&](Index c) { return start + c * rows * group * state; });
    }
  }

  // The task's heads of a [B, R, H, D] tensor, in fp32.
  Rows gather(const View& x, const Task& t, float* to) const {
    for (Index g = 0; g < group; ++g) copy(row(x, t.b, t.r, t.kv * group + g), floats(to + g * padded, size));
    return {to, padded};
  }

  // Scaled and capped scores, which are -inf for padding and up to the next whole vector.
  void score(Rows queries, const Chunk& chunk, Rows scores) const {
    const Index count = chunk.keys.rows;
    for (Index g = 0; g < group; ++g) floats(scores[g], kChunk).set((count - 1) / kLanes * kLanes, Vec{});
    dots(queries, group, chunk.keys, scores);
    for (Index g = 0; g < group; ++g) {
      const Row s = floats(scores[g], kChunk);
      for (Index j = 0; j < count; j += kLanes) {
        s.set(j, softcap ? tanh(s.get(j) * scale / softcap) * softcap : s.get(j) * scale);
      }
      for (Index j = count; j % kLanes; ++j) scores[g][j] = -kInfinity;
    }
    chunk.for_runs([&](int route, Index begin, Index end) {
      if (route != kPadding) return;
      for (Index g = 0; g < group; ++g) {
        for (Index j = begin; j < end; ++j) scores[g][j] = -kInfinity;
      }
    });
  }
};

Index attention_scratch(const Arguments& a, Index threads) {
  const Problem p(a);
  return threads * p.local_floats() + p.tasks() * p.group * p.state;
}

inline void attend_chunk(const Problem& p, const Task& task, const Team& team) {
  const Chunk chunk = p.chunk(task);
  const Rows states = p.states(team, task);
  const Index count = chunk.keys.rows;
  std::memset(states.data, 0, p.group * p.state * sizeof(float));
  const Rows scores{p.local(team), kChunk};
  if (count) p.score(p.gather(p.q, task, scores[p.group]), chunk, scores);
  for (Index g = 0; g < p.group; ++g) {
    const Row s = floats(scores[g], kChunk);
    Vec tops = splat(-__FLT_MAX__), total{};  // A finite floor: with no key, -inf - -inf would be NaN.
    for (Index j = 0; j < count; j += kLanes) tops = larger(tops, s.get(j));
    const float top = largest(tops);
    for (Index j = 0; j < count; j += kLanes) {
      const Vec weight = exp(s.get(j) - top);
      s.set(j, weight);
      total += weight;
    }
    states[g][2 * p.padded] = top;
    states[g][2 * p.padded + 1] = sum(total);
  }
  chunk.for_runs([&](int route, Index begin, Index end) {
    if (route == kPadding) return;
    mix(scores.from(0, begin), p.group, chunk.values.slice(begin, end), states.from(0, route * p.padded));
  });
}

void attention(const Arguments& a, const Team& team) {
  const View &out = a.tensors[9], &routes = a.tensors[10], &stats = a.tensors[11];
  Problem p(a);
  p.trim();
  p.for_tasks(team, [&](const Task& task) { attend_chunk(p, task, team); });
  team.wait();
  p.for_heads(team, [&](Index b, Index r, Index h, auto partial) {
    const Index width = 2 * p.padded;
    float top = -kInfinity;
    for (Index c = 0; c < p.chunks; ++c) top = max(top, partial(c)[width]);
    const Row merged = floats(p.local(team), width);
    std::memset(merged.data, 0, width * sizeof(float));
    double wide_total = 0;
    for (Index c = 0; c < p.chunks; ++c) {
      const Vec weight = exp(splat(partial(c)[width] - top));
      wide_total += double(weight[0]) * partial(c)[width + 1];
      const Row state = floats(partial(c), width);
      for (Index i = 0; i < width; i += kLanes) merged.set(i, fma(weight, state.get(i), merged.get(i)));
    }
    const float total = float(wide_total), *gates = floats_at(p.gates, b, r, h);
    for (Index i = 0; i < p.size; i += kLanes) {
      const Vec visual = merged.get(i) / total, text = merged.get(p.padded + i) / total;
      if (out.data) row(out, b, r, h).set(i, fma(splat(gates[kVisual]), visual, gates[kText] * text));
      if (routes.data) row(routes, b, r, h, kVisual).set(i, visual), row(routes, b, r, h, kText).set(i, text);
    }
    if (stats.data) floats_at(stats, b, r, h)[0] = top, floats_at(stats, b, r, h)[1] = total;
  });
}

// <G, O_vis> and <G, O_txt> of one head.
struct Effects { float of[2]; };

inline Effects route_effects(Row grad, const View& routes, Index b, Index r, Index h) {
  Vec sums[2] = {};
  for (Index i = 0; i < grad.length; i += kLanes) {
    for (int route = 0; route < 2; ++route) sums[route] = fma(grad.get(i), row(routes, b, r, h, route).get(i), sums[route]);
  }
  return {{sum(sums[kVisual]), sum(sums[kText])}};
}

// Leaves the chunk's part of dq in its states. The own key's chunk also writes dk and dv.
inline void differentiate_chunk(const Problem& p, const Arguments& a, const Task& task, const Team& team) {
  const View &grad = a.tensors[9], &routes = a.tensors[10], &stats = a.tensors[11];
  const View &dk = a.tensors[14], &dv = a.tensors[15];
  const Chunk chunk = p.chunk(task);
  const Rows states = p.states(team, task);
  const Index count = chunk.keys.rows;
  for (Index g = 0; g < p.group; ++g) std::memset(states[g], 0, p.padded * sizeof(float));
  if (!count) return;

  // `weights` starts as the scores and ends as alpha; `slopes` goes from <G, v_j> to the scores' gradient.
  const Rows weights{p.local(team), kChunk}, slopes = weights.from(p.group);
  const Rows queries = p.gather(p.q, task, slopes[p.group]), grads = p.gather(grad, task, queries[p.group]);
  p.score(queries, chunk, weights);
  dots(grads, p.group, chunk.values, slopes);
  float visual[kChunk] = {};
  for (Index j = 0; j < count; ++j) visual[j] = chunk.kinds[j] > 0;
  for (Index g = 0; g < p.group; ++g) {
    const Index h = task.kv * p.group + g;
    const float *gates = floats_at(p.gates, task.b, task.r, h), *softmax = floats_at(stats, task.b, task.r, h);
    const Effects effects = route_effects(floats(grads[g], p.size), routes, task.b, task.r, h);
    const float mean = gates[kVisual] * effects.of[kVisual] + gates[kText] * effects.of[kText];
    const Row weight = floats(weights[g], kChunk), slope = floats(slopes[g], kChunk);
    for (Index j = 0; j < count; j += kLanes) {
      const Vec score = weight.get(j), alpha = exp(score - softmax[0]) / softmax[1];
      const Vec gate = select(Bits(load<Dtype::f32>(visual + j) > 0.f), splat(gates[kVisual]), splat(gates[kText]));
      Vec ds = alpha * (gate * slope.get(j) - mean) * p.scale;
      if (p.softcap) ds *= 1.f - (score / p.softcap) * (score / p.softcap);
      weight.set(j, alpha * gate);
      slope.set(j, ds);
    }
  }
  chunk.for_runs([&](int route, Index begin, Index end) {
    if (route != kPadding) mix(slopes.from(0, begin), p.group, chunk.keys.slice(begin, end), states);
  });
  if (!p.is_own(task)) return;
  for (Index i = 0; i < p.size; i += kLanes) {
    Vec key{}, value{};
    for (Index g = 0; g < p.group; ++g) {
      key = fma(splat(slopes[g][0]), floats(queries[g], p.size).get(i), key);
      value = fma(splat(weights[g][0]), floats(grads[g], p.size).get(i), value);
    }
    row(dk, task.b, task.r, task.kv).set(i, key);
    row(dv, task.b, task.r, task.kv).set(i, value);
  }
}

void attention_backward(const Arguments& a, const Team& team) {
  const View &grad = a.tensors[9], &routes = a.tensors[10], &effects = a.tensors[12], &dq = a.tensors[13];
  Problem p(a);
  p.trim();
  p.for_tasks(team, [&](const Task& task) { differentiate_chunk(p, a, task, team); });
  team.wait();
  p.for_heads(team, [&](Index b, Index r, Index h, auto partial) {
    const Effects found = route_effects(row(grad, b, r, h), routes, b, r, h);
    std::memcpy(floats_at(effects, b, r, h), found.of, sizeof found.of);
    for (Index i = 0; i < p.size; i += kLanes) {
      Vec total{};
      for (Index c = 0; c < p.chunks; ++c) total += load<Dtype::f32>(partial(c) + i);
      row(dq, b, r, h).set(i, total);
    }
  });
}

void store_entries(const Arguments& a, const Team& team) {
  const View &k = a.tensors[0], &v = a.tensors[1], &keys = a.tensors[2], &values = a.tensors[3];
  const auto* seats = reinterpret_cast<const std::int32_t*>(a.tensors[4].data);
  const auto* positions = reinterpret_cast<const std::int32_t*>(a.tensors[5].data);
  const auto [begin, end] = share(team, k.shape[1]);
  for (Index r = 0; r < k.shape[0]; ++r) {
    const Index seat = seats[r], position = positions[r];
    if (seat < 0 || seat >= keys.shape[0] || position < 0 || position >= keys.shape[2]) continue;
    for (Index h = begin; h < end; ++h) {
      copy(row(k, r, h), row(keys, seat, h, position));
      copy(row(v, r, h), row(values, seat, h, position));
    }
  }
}

}  // namespace
}  // namespace crg
