// The gated delta rule of a DeltaNet.
//
// A state goes through a position by the same operations whether a row takes it there or `delta_rule_advance`
// does. So no result depends on how far the stored state has been advanced.
#pragma once

#include "products.h"
#include "scalars.h"

namespace crg {
namespace {

constexpr double kL2NormEps = 1e-6;

// out = x_factor * x + y_factor * y
inline void combine(float x_factor, Row x, float y_factor, Row y, Row out) {
  for (Index i = 0; i < out.length; i += kLanes) out.set(i, fma(x.get(i), splat(x_factor), y.get(i) * y_factor));
}

inline double logistic(double x) { return 1 / (1 + __builtin_exp(-x)); }
inline double softplus(double x) { return max(x, 0.) + __builtin_log1p(__builtin_exp(-__builtin_fabs(x))); }

// A head's state [Dk, Dv] in fp32.
struct State {
  Rows rows;
  Index key_size, value_size;

  Matrix matrix() const {
    return {reinterpret_cast<const char*>(rows.data), Dtype::f32, key_size, value_size, Index(rows.stride * sizeof(float))};
  }

  // out = x @ this
  void read(float* x, float* out) const {
    std::memset(out, 0, value_size * sizeof(float));
    mix({x, 0}, 1, matrix(), {out, 0});
  }
};

struct DeltaNet {
  const View &state, &starts, &past_qkv, &past_a, &past_b, &a_log, &dt_bias;
  const Index heads, key_size, value_size, key_heads, group;

  explicit DeltaNet(const Arguments& a)
      : state(a.tensors[0]), starts(a.tensors[1]), past_qkv(a.tensors[2]), past_a(a.tensors[3]), past_b(a.tensors[4]),
        a_log(a.tensors[5]), dt_bias(a.tensors[6]),
        heads(state.shape[1]), key_size(state.shape[2]), value_size(state.shape[3]),
        key_heads((past_qkv.shape[2] - heads * value_size) / (2 * key_size)), group(heads / key_heads) {}

  Row query(Row qkv, Index head) const { return qkv.part(head / group * key_size, key_size); }
  Row key(Row qkv, Index head) const { return qkv.part((key_heads + head / group) * key_size, key_size); }
  Row value(Row qkv, Index head) const { return qkv.part(2 * key_heads * key_size + head * value_size, value_size); }
  double scale() const { return 1 / __builtin_sqrt(double(key_size)); }

  State stored(Index sequence, Index head) const {
    return {{reinterpret_cast<float*>(address(state, sequence, head)), state.stride[2] / 4}, key_size, value_size};
  }

  // Those from the stored state up to `end`, which the ring must hold.
  Range positions(Index sequence, Index end) const {
    const Index start = integer(starts, sequence);
    return {start, min(max(end, start), start + past_qkv.shape[1])};
  }
};

// What one head makes of one position's inputs.
struct Step {
  Row q, k, v;
  double inverse_k, rate, time, decay, beta;

  Step(const DeltaNet& net, Index head, Row qkv, Row a, Row b)
      : q(net.query(qkv, head)), k(net.key(qkv, head)), v(net.value(qkv, head)),
        inverse_k(inverse_norm(k)),
        rate(__builtin_exp(element(row(net.a_log), head))),
        time(double(element(a, head)) + element(row(net.dt_bias), head)),
        decay(__builtin_exp(-rate * softplus(time))),
        beta(logistic(element(b, head))) {}

  static double inverse_norm(Row x) { return 1 / __builtin_sqrt(dot(x, x) + kL2NormEps); }
  double overlap() const { return dot(q, k) * inverse_norm(q) * inverse_k; }
};

// The team's scratch: each thread's buffers, and then a vector of Dk for each head of each row.
struct DeltaScratch {
  static constexpr Index kVectors = 4;
  Index vector, state, per_thread, rows;

  DeltaScratch(const DeltaNet& net, Index rows)
      : vector(whole_lines(max(net.key_size, net.value_size))),
        state(net.key_size * whole_lines(net.value_size)),
        per_thread(kVectors * vector + state + whole_lines(rows)),
        rows(rows) {}

  Rows vectors(const Team& team) const { return {team.scratch + team.rank * per_thread, vector}; }
  float* own_state(const Team& team) const { return vectors(team)[kVectors]; }
  float* order(const Team& team) const { return own_state(team) + state; }
  Rows by_head(const Team& team) const { return {team.scratch + team.size * per_thread, vector}; }
};

Index delta_rule_scratch(const Arguments& a, Index threads) {
  const DeltaNet net(a);
  const DeltaScratch scratch(net, a.tensors[7].shape[0]);
  return threads * scratch.per_thread + scratch.rows * net.heads * scratch.vector;
}

// Takes a state through a position of the ring. `to` may be `from`.
inline void advance(const DeltaNet& net, Index sequence, Index head, Index position, State from, State to, Rows vectors) {
  const Step step(net, head, ring_row(net.past_qkv, sequence, position), ring_row(net.past_a, sequence, position),
                  ring_row(net.past_b, sequence, position));
  float *const key = vectors[0], *const change = vectors[1];
  const Row delta = floats(change, net.value_size);
  copy(step.k, floats(key, net.key_size));
  from.read(key, change);
  const double strength = step.beta * step.inverse_k;
  combine(strength, step.v, -strength * step.decay * step.inverse_k, delta, delta);
  const Vec decay = splat(step.decay);
  const Index width = net.value_size;
  for (Index i = 0; i < net.key_size; ++i) {
    const Vec factor = splat(key[i]);
    const float* const source = from.rows[i];
    float* const target = to.rows[i];
    const auto update = [&](Index j, Index count) __attribute__((always_inline)) {
      const Vec kept = load<Dtype::f32>(source + j, count) * decay;
      store_lanes(target + j, fma(factor, load<Dtype::f32>(change + j, count), kept), count);
    };
    Index j = 0;
    for (; j + kLanes <= width; j += kLanes) update(j, kLanes);
    if (j < width) update(j, width - j);
  }
}

// Calls body(r, head, the state before row r) for this thread's share of the rows' heads.
// The rows of a sequence come in the order of their positions, so that one walk through the ring serves them all.
template <class F> void for_states(const DeltaNet& net, const View& places, const Team& team, F&& body) {
  const DeltaScratch scratch(net, places.shape[0]);
  const auto sequence_of = [&](Index r) { return clamped(integer(places, r, 0), net.state.shape[0]); };
  const Order order(scratch.order(team), scratch.rows,
                    [&](Index r) { return sequence_of(r) * (Index(1) << 32) + integer(places, r, 1); });
  const State own{{scratch.own_state(team), whole_lines(net.value_size)}, net.key_size, net.value_size};
  State state = own;
  Index walked = -1, position = 0;  // Whose state that is, and what it has reached.
  const auto [begin, end] = share(team, net.heads * scratch.rows);
  for (Index task = begin; task < end; ++task) {
    const Index head = task / scratch.rows, r = order[task % scratch.rows], sequence = sequence_of(r);
    const Range positions = net.positions(sequence, integer(places, r, 1));
    if (walked != sequence * net.heads + head) {
      walked = sequence * net.heads + head;
      state = net.stored(sequence, head);
      position = positions.begin;
    }
    for (; position < positions.end; ++position) {
      advance(net, sequence, head, position, state, own, scratch.vectors(team));
      state = own;
    }
    body(r, head, state);
  }
}

// With w = beta * <q, k>, a row's output is decay * (q - w * k) @ state + w * v, which reads the state once.
void delta_rule(const Arguments& a, const Team& team) {
  const DeltaNet net(a);
  const View &places = a.tensors[7], &out = a.tensors[11];
  const Rows vectors = DeltaScratch(net, places.shape[0]).vectors(team);
  for_states(net, places, team, [&](Index r, Index head, State state) {
    const Step step(net, head, row(a.tensors[8], r), row(a.tensors[9], r), row(a.tensors[10], r));
    const double written = step.beta * step.overlap();
    combine(Step::inverse_norm(step.q), step.q, -written * step.inverse_k, step.k, floats(vectors[0], net.key_size));
    state.read(vectors[0], vectors[1]);
    combine(step.decay * net.scale(), floats(vectors[1], net.value_size), written * net.scale(), step.v,
            row(out, r).part(head * net.value_size, net.value_size));
  });
}

// out = the gradient of x, from that of x / |x|.
inline void through_norm(Row grad, Row x, Row out) {
  const double inverse = Step::inverse_norm(x);
  combine(inverse, grad, -dot(grad, x) * inverse * inverse * inverse, x, out);
}

// All that the gradients need of the state is its product with the output's gradient.
void delta_rule_backward(const Arguments& a, const Team& team) {
  const DeltaNet net(a);
  const View &places = a.tensors[7], &qkv = a.tensors[8], &grad = a.tensors[11];
  const View &d_qkv = a.tensors[12], &d_a = a.tensors[13], &d_b = a.tensors[14];
  const DeltaScratch scratch(net, places.shape[0]);
  const Rows vectors = scratch.vectors(team), products = scratch.by_head(team);
  const auto grad_of = [&](Index r, Index head) { return row(grad, r).part(head * net.value_size, net.value_size); };
  for_states(net, places, team, [&](Index r, Index head, State state) {
    copy(grad_of(r, head), floats(vectors[0], net.value_size));
    dots(vectors, 1, state.matrix(), products.from(r * net.heads + head));
  });
  team.wait();
  const Row dq = floats(vectors[0], net.key_size), dk = floats(vectors[1], net.key_size);
  const Row term = floats(vectors[2], net.key_size);
  const auto [begin, end] = share(team, scratch.rows * net.key_heads);
  for (Index task = begin; task < end; ++task) {
    const Index r = task / net.key_heads, first = task % net.key_heads * net.group;
    std::memset(vectors[0], 0, 2 * scratch.vector * sizeof(float));
    for (Index head = first; head < first + net.group; ++head) {
      const Step step(net, head, row(qkv, r), row(a.tensors[9], r), row(a.tensors[10], r));
      const Row g = grad_of(r, head), product = floats(products[r * net.heads + head], net.key_size);
      const double inverse_q = Step::inverse_norm(step.q), written = step.beta * step.overlap();
      const double recall = step.decay * net.scale();
      const double by_query = recall * inverse_q * dot(step.q, product), by_key = recall * step.inverse_k * dot(step.k, product);
      const double error = net.scale() * dot(g, step.v) - by_key;
      combine(recall, product, step.beta * error * step.inverse_k, step.k, term);
      combine(1, term, 1, dq, dq);
      combine(-written * recall, product, step.beta * error * inverse_q, step.q, term);
      combine(1, term, 1, dk, dk);
      const Row dv = net.value(row(d_qkv, r), head);
      for (Index i = 0; i < dv.length; i += kLanes) dv.set(i, g.get(i) * float(written * net.scale()));
      set_element(row(d_a, r), head, (written * by_key - by_query) * step.rate * logistic(step.time));
      set_element(row(d_b, r), head, error * written * (1 - step.beta));
    }
    through_norm(dq, net.query(row(qkv, r), first), net.query(row(d_qkv, r), first));
    through_norm(dk, net.key(row(qkv, r), first), net.key(row(d_qkv, r), first));
  }
}

void delta_rule_advance(const Arguments& a, const Team& team) {
  const DeltaNet net(a);
  const View& ends = a.tensors[7];
  const Rows vectors = DeltaScratch(net, ends.shape[0]).vectors(team);
  const auto [begin, end] = share(team, net.heads * ends.shape[0]);
  for (Index task = begin; task < end; ++task) {  // By head first, as only some of the sequences may move.
    const Index head = task / ends.shape[0], sequence = task % ends.shape[0];
    const Range positions = net.positions(sequence, integer(ends, sequence));
    const State state = net.stored(sequence, head);
    for (Index position = positions.begin; position < positions.end; ++position) {
      advance(net, sequence, head, position, state, state, vectors);
    }
  }
}

void copy_positions(const Arguments& a, const Team& team) {
  const Index bytes = a.tensors[0].shape[0] * sizeof(std::int32_t);
  if (team.rank == 0 && bytes) std::memmove(a.tensors[1].data, a.tensors[0].data, bytes);
}

}  // namespace
}  // namespace crg
