// A mixture of experts. Each expert that any row has chosen is read once, and each thread streams a run of its rows.
#pragma once

#include "products.h"
#include "scalars.h"

namespace crg {
namespace {

// The experts that one row has chosen, and the softmax of their scores.
struct Routing {
  const View &scales, &chosen;
  Row scores;
  Index r;
  double top = -kInfinity, total = 0;

  Routing(const View& all_scores, const View& scales, const View& chosen, Index r)
      : scales(scales), chosen(chosen), scores(row(all_scores, r)), r(r) {
    for (Index k = 0; k < count(); ++k) top = max(top, score(k));
    for (Index k = 0; k < count(); ++k) total += __builtin_exp(score(k) - top);
  }

  Index count() const { return chosen.shape[1]; }
  Index expert(Index k) const { return clamped(integer(chosen, r, k), scores.length); }
  double score(Index k) const { return element(scores, expert(k)); }
  double share(Index k) const { return __builtin_exp(score(k) - top) / total; }
  double weight(Index k) const { return scales.data ? share(k) * element(row(scales), expert(k)) : share(k); }
};

Index choose_experts_scratch(const Arguments& a, Index threads) { return threads * whole_lines(a.tensors[0].shape[1]); }

void choose_experts(const Arguments& a, const Team& team) {
  const View &scores = a.tensors[0], &scales = a.tensors[1], &chosen = a.tensors[2], &weights = a.tensors[3];
  const Index experts = scores.shape[1], count = chosen.shape[1];
  float* const ranked = team.scratch + team.rank * whole_lines(experts);
  const auto [begin, end] = share(team, scores.shape[0]);
  for (Index r = begin; r < end; ++r) {
    copy(row(scores, r), floats(ranked, experts));
    for (Index e = 0; e < experts; ++e) {
      if (ranked[e] != ranked[e]) ranked[e] = kInfinity;  // A NaN is chosen, and so reaches the result.
    }
    auto* const best = reinterpret_cast<std::int32_t*>(address(chosen, r));
    for (Index e = 0; e < experts; ++e) {
      Index place = min(e, count);
      for (; place > 0 && ranked[best[place - 1]] < ranked[e]; --place) {
        if (place < count) best[place] = best[place - 1];
      }
      if (place < count) best[place] = std::int32_t(e);
    }
    const Routing routing(scores, scales, chosen, r);
    for (Index k = 0; k < count; ++k) set_element(row(weights, r), k, routing.weight(k));
  }
}

void choose_experts_backward(const Arguments& a, const Team& team) {
  const auto [begin, end] = share(team, a.tensors[0].shape[0]);
  for (Index r = begin; r < end; ++r) {
    const Routing routing(a.tensors[1], a.tensors[2], a.tensors[3], r);
    const Row grad = row(a.tensors[0], r), out = row(a.tensors[4], r);
    const auto weighted = [&](Index k) { return routing.weight(k) * element(grad, k); };
    double total = 0;
    for (Index k = 0; k < routing.count(); ++k) total += weighted(k);
    for (Index i = 0; i < out.length; i += kLanes) out.set(i, Vec{});
    for (Index k = 0; k < routing.count(); ++k) set_element(out, routing.expert(k), weighted(k) - routing.share(k) * total);
  }
}

// A *pair* is one choice of one row. For every pair a thread has a wide buffer, over all of the weight's columns,
// and a narrow one, over its own weight rows.
struct ExpertScratch {
  Index pairs, wide, narrow;

  ExpertScratch(const Arguments& a, Index threads)
      : pairs(a.tensors[2].shape[0] * a.tensors[2].shape[1]),
        wide(whole_lines(a.tensors[1].shape[2]) + 16),  // The extra line keeps rows out of one cache set.
        narrow(whole_lines(ceil_div(a.tensors[1].shape[1], threads)) + 16) {}

  Index per_thread() const { return pairs * (wide + narrow) + 2 * whole_lines(pairs); }
  Rows by_column(const Team& team, Index rank) const { return {team.scratch + rank * per_thread(), wide}; }
  Rows by_row(const Team& team) const { return {by_column(team, team.rank)[pairs], narrow}; }
  float* indices(const Team& team, Index which) const { return by_row(team)[pairs] + which * whole_lines(pairs); }
};

Index expert_scratch(const Arguments& a, Index threads) { return threads * ExpertScratch(a, threads).per_thread(); }

// One thread's part of `expert_linear` or of its backward. The pairs lie in its buffers in the order of their experts.
class ExpertProduct {
 public:
  const ExpertScratch scratch;
  const Range own_rows;  // Of each expert's weight.

  ExpertProduct(const Arguments& a, const Team& team)
      : scratch(a, team.size),
        own_rows(share(team, a.tensors[1].shape[1])),
        x_(a.tensors[0]), weight_(a.tensors[1]), chosen_(a.tensors[2]), out_(a.tensors[3]),
        choices_(chosen_.shape[1]),
        pair_at_(scratch.indices(team, 0), scratch.pairs, [&](Index pair) { return expert(pair); }),
        places_(reinterpret_cast<Place*>(scratch.indices(team, 1))) {
    for (Index place = 0; place < scratch.pairs; ++place) places_[pair_at_[place]] = Place(place);
  }

  // Gathers these columns of an expert's inputs, and calls body(their first place, their count, its weight's own rows).
  template <class F> void for_experts(Range columns, Rows inputs, F&& body) const {
    const Index width = columns.end - columns.begin;
    for (Index first = 0, count = 0; first < scratch.pairs; first += count) {
      const Index current = expert(pair_at_[first]);
      for (count = 0; first + count < scratch.pairs && expert(pair_at_[first + count]) == current; ++count) {
        const Index pair = pair_at_[first + count];
        const Row input = row(x_, pair / choices_, pair % choices_ % x_.shape[1]);
        copy(input.part(columns.begin, width), floats(inputs[count], width));
      }
      const Matrix whole{address(weight_, current), weight_.dtype, weight_.shape[1], weight_.shape[2], weight_.stride[1]};
      body(first, count, whole.slice(own_rows.begin, own_rows.end));
    }
  }

  // Writes these columns of the output. result(place, i) is a pair's vector that starts i columns into them.
  template <class F> void write(Range columns, bool accumulate, F&& result) const {
    const Index outputs = out_.shape[1], summed = choices_ / outputs;
    for (Index output = 0; output < out_.shape[0] * outputs; ++output) {
      const Row to = row(out_, output / outputs, output % outputs).part(columns.begin, columns.end - columns.begin);
      for (Index i = 0; i < to.length; i += kLanes) {
        Vec y{};
        for (Index k = 0; k < summed; ++k) y += result(places_[output * summed + k], i);
        to.set(i, accumulate ? y + to.get(i) : y);
      }
    }
  }

 private:
  typedef std::int32_t Place __attribute__((may_alias));

  Index expert(Index pair) const { return clamped(integer(chosen_, pair / choices_, pair % choices_), weight_.shape[0]); }

  const View &x_, &weight_, &chosen_, &out_;
  const Index choices_;
  const Order pair_at_;
  Place* const places_;
};

void expert_linear(const Arguments& a, const Team& team) {
  const ExpertProduct product(a, team);
  const Rows inputs = product.scratch.by_column(team, team.rank), results = product.scratch.by_row(team);
  product.for_experts({0, a.tensors[1].shape[2]}, inputs, [&](Index first, Index count, const Matrix& weight) {
    dots(inputs, count, weight, results.from(first));
  });
  const Index width = product.own_rows.end - product.own_rows.begin;
  product.write(product.own_rows, false, [&](Index place, Index i) { return floats(results[place], width).get(i); });
}

void expert_linear_backward(const Arguments& a, const Team& team) {
  const ExpertProduct product(a, team);
  const Rows inputs = product.scratch.by_row(team), partial = product.scratch.by_column(team, team.rank);
  product.for_experts(product.own_rows, inputs, [&](Index first, Index count, const Matrix& weight) {
    std::memset(partial[first], 0, count * partial.stride * sizeof(float));
    mix(inputs, count, weight, partial.from(first));
  });
  team.wait();
  const Range columns = share(team, a.tensors[1].shape[2]);
  product.write(columns, a.scalars[0] != 0, [&](Index place, Index i) {
    Vec y{};
    for (Index t = 0; t < team.size; ++t) {
      y += floats(product.scratch.by_column(team, t)[place] + columns.begin, columns.end - columns.begin).get(i);
    }
    return y;
  });
}

}  // namespace
}  // namespace crg
