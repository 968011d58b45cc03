// Single numbers that a kernel reads from its tensors, and the order in which it visits its rows.
#pragma once

#include "simd.h"

namespace crg {
namespace {

template <class... I> CRG_INLINE Index integer(const View& view, I... index) {
  return *reinterpret_cast<const std::int32_t*>(address(view, index...));
}

// No signature can vouch for an index that lies in a tensor.
CRG_INLINE Index clamped(Index index, Index size) { return min(max(index, Index(0)), size - 1); }

// Where a position lies in a ring [S, R, width].
CRG_INLINE Row ring_row(const View& ring, Index sequence, Index position) {
  const Index size = ring.shape[1];
  return row(ring, sequence, (position % size + size) % size);
}

CRG_INLINE float element(Row x, Index i) { return x.part(i, 1).get(0)[0]; }
CRG_INLINE void set_element(Row x, Index i, float value) { x.part(i, 1).set(0, splat(value)); }

inline double dot(Row x, Row y) {
  Vec products{};
  for (Index i = 0; i < x.length; i += kLanes) products = fma(x.get(i), y.get(i), products);
  return sum(products);
}

// The numbers from 0 to count - 1, sorted stably by a key. They lie in `count` floats of scratch.
class Order {
 public:
  template <class Key> Order(float* scratch, Index count, Key&& key) : items_(reinterpret_cast<Item*>(scratch)) {
    for (Index item = 0; item < count; ++item) {
      const Index own = key(item);
      Index place = item;
      for (; place > 0 && key(items_[place - 1]) > own; --place) items_[place] = items_[place - 1];
      items_[place] = Item(item);
    }
  }

  Index operator[](Index place) const { return items_[place]; }

 private:
  typedef std::int32_t Item __attribute__((may_alias));
  Item* items_;
};

}  // namespace
}  // namespace crg
