// Linear layers for a few rows. Each thread streams its own run of the weight's rows.
//
// The kernels take any kind of weight, which is made from the call's last tensors and has:
//   kGrain                                 the rows that must stay together
//   rows, columns
//   own_floats(count)                      the scratch that a thread needs for it
//   multiply(x, count, part, out, own)     out [count, part] = x [count, columns] @ weight[part].T
//   transposed(x, count, part, out, own)   out [count, columns] += x [count, part] @ weight[part]
// Both products may overwrite x.
#pragma once

#include "products.h"

namespace crg {
namespace {

inline Matrix matrix(const View& weight) {
  return {weight.data, weight.dtype, weight.shape[0], weight.shape[1], weight.stride[0]};
}

struct PlainWeight {
  static constexpr Index kGrain = 1;
  const Matrix whole;
  const Index rows = whole.rows, columns = whole.columns;

  PlainWeight(const View* tensors, const double*) : whole(matrix(tensors[0])) {}

  Index own_floats(Index) const { return 0; }
  void multiply(Rows x, Index count, Range part, Rows out, float*) const {
    dots(x, count, whole.slice(part.begin, part.end), out);
  }
  void transposed(Rows x, Index count, Range part, Rows out, float*) const {
    mix(x, count, whole.slice(part.begin, part.end), out);
  }
};

// One call's weight, and each thread's fp32 buffers: one over all its columns, one over the thread's rows.
template <class Weight, int kFirstWeightTensor> struct LinearCall {
  const Weight weight;
  const Index count, grains, wide, narrow;

  LinearCall(const Arguments& a, Index threads)
      : weight(a.tensors + kFirstWeightTensor, a.scalars),
        count(a.tensors[0].shape[0]),
        grains(weight.rows / Weight::kGrain),
        wide(whole_lines(weight.columns) + 16),  // The extra line keeps rows out of one cache set.
        narrow(whole_lines(ceil_div(grains, threads) * Weight::kGrain) + 16) {}

  static Index scratch_floats(const Arguments& a, Index threads) { return threads * LinearCall(a, threads).per_thread(); }

  Index per_thread() const { return count * (wide + narrow) + whole_lines(weight.own_floats(count)); }
  Rows by_column(const Team& team, Index rank) const { return {team.scratch + rank * per_thread(), wide}; }
  Rows by_row(const Team& team) const { return {by_column(team, team.rank)[count], narrow}; }
  float* own(const Team& team) const { return by_row(team)[count]; }

  Range part(const Team& team) const {
    const auto [begin, end] = share(team, grains);
    return {begin * Weight::kGrain, end * Weight::kGrain};
  }
};

template <class Weight> using ForwardCall = LinearCall<Weight, 4>;
template <class Weight> using BackwardCall = LinearCall<Weight, 2>;

template <class Weight> void linear(const Arguments& a, const Team& team) {
  const View &x = a.tensors[0], &out = a.tensors[1], &bias = a.tensors[2], &residual = a.tensors[3];
  const ForwardCall<Weight> call(a, team.size);
  const Rows input = call.by_column(team, team.rank), product = call.by_row(team);
  const auto [begin, end] = call.part(team);
  for (Index r = 0; r < call.count; ++r) copy(row(x, r), floats(input[r], call.weight.columns));
  call.weight.multiply(input, call.count, {begin, end}, product, call.own(team));
  const Index width = end - begin;
  for (Index r = 0; r < call.count; ++r) {
    const Row from = floats(product[r], width), to = row(out, r).part(begin, width);
    for (Index i = 0; i < width; i += kLanes) {
      Vec y = from.get(i);
      if (bias.data) y += row(bias).part(begin, width).get(i);
      if (residual.data) y += row(residual, r).part(begin, width).get(i);
      to.set(i, y);
    }
  }
}

template <class Weight> void linear_backward(const Arguments& a, const Team& team) {
  const View &grad = a.tensors[0], &out = a.tensors[1];
  const bool accumulate = a.scalars[0] != 0;
  const BackwardCall<Weight> call(a, team.size);
  const Index columns = call.weight.columns;
  const Rows input = call.by_row(team), partial = call.by_column(team, team.rank);
  const auto [begin, end] = call.part(team);
  for (Index r = 0; r < call.count; ++r) {
    copy(row(grad, r).part(begin, end - begin), floats(input[r], end - begin));
    std::memset(partial[r], 0, columns * sizeof(float));
  }
  call.weight.transposed(input, call.count, {begin, end}, partial, call.own(team));
  team.wait();
  const Range vectors = share(team, ceil_div(columns, kLanes));
  for (Index r = 0; r < call.count; ++r) {
    const Row to = row(out, r);
    for (Index i = vectors.begin * kLanes; i < vectors.end * kLanes; i += kLanes) {
      Vec y{};
      for (Index t = 0; t < team.size; ++t) y += floats(call.by_column(team, t)[r], columns).get(i);
      to.set(i, accumulate ? y + to.get(i) : y);
    }
  }
}

}  // namespace
}  // namespace crg
