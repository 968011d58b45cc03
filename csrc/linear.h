// Linear layers for a few rows. Each thread streams its own run of the weight's rows.
#pragma once

#include "products.h"

namespace crg {
namespace {

inline Matrix matrix(const View& weight) {
  return {weight.data, weight.dtype, weight.shape[0], weight.shape[1], weight.stride[0]};
}

// A thread's two fp32 buffers: one over all of the weight's columns, one over its own weight rows.
struct LinearScratch {
  Index count, wide, narrow;

  LinearScratch(const Arguments& a, Index threads)
      : count(a.tensors[0].shape[0]),
        wide(whole_lines(a.tensors[1].shape[1]) + 16),  // The extra line keeps rows out of one cache set.
        narrow(whole_lines(ceil_div(a.tensors[1].shape[0], threads)) + 16) {}

  Index per_thread() const { return count * (wide + narrow); }
  Rows by_column(const Team& team, Index rank) const { return {team.scratch + rank * per_thread(), wide}; }
  Rows by_row(const Team& team) const { return {by_column(team, team.rank)[count], narrow}; }
};

Index linear_scratch(const Arguments& a, Index threads) { return threads * LinearScratch(a, threads).per_thread(); }

void linear(const Arguments& a, const Team& team) {
  const View &x = a.tensors[0], &out = a.tensors[2], &bias = a.tensors[3], &residual = a.tensors[4];
  const Matrix weight = matrix(a.tensors[1]);
  const LinearScratch scratch(a, team.size);
  const Rows input = scratch.by_column(team, team.rank), product = scratch.by_row(team);
  const auto [begin, end] = share(team, weight.rows);
  for (Index r = 0; r < scratch.count; ++r) copy(row(x, r), floats(input[r], weight.columns));
  dots(input, scratch.count, weight.slice(begin, end), product);
  const Index width = end - begin;
  for (Index r = 0; r < scratch.count; ++r) {
    const Row from = floats(product[r], width), to = row(out, r).part(begin, width);
    for (Index i = 0; i < width; i += kLanes) {
      Vec y = from.get(i);
      if (bias.data) y += row(bias).part(begin, width).get(i);
      if (residual.data) y += row(residual, r).part(begin, width).get(i);
      to.set(i, y);
    }
  }
}

void linear_backward(const Arguments& a, const Team& team) {
  const View &grad = a.tensors[0], &out = a.tensors[2];
  const bool accumulate = a.scalars[0] != 0;
  const Matrix weight = matrix(a.tensors[1]);
  const LinearScratch scratch(a, team.size);
  const Rows input = scratch.by_row(team), partial = scratch.by_column(team, team.rank);
  const auto [begin, end] = share(team, weight.rows);
  for (Index r = 0; r < scratch.count; ++r) {
    copy(row(grad, r).part(begin, end - begin), floats(input[r], end - begin));
    std::memset(partial[r], 0, weight.columns * sizeof(float));
  }
  mix(input, scratch.count, weight.slice(begin, end), partial);
  barrier();
  const Range vectors = share(team, ceil_div(weight.columns, kLanes));
  for (Index r = 0; r < scratch.count; ++r) {
    const Row to = row(out, r);
    for (Index i = vectors.begin * kLanes; i < vectors.end * kLanes; i += kLanes) {
      Vec y{};
      for (Index t = 0; t < team.size; ++t) y += floats(scratch.by_column(team, t)[r], weight.columns).get(i);
      to.set(i, accumulate ? y + to.get(i) : y);
    }
  }
}

}  // namespace
}  // namespace crg
