// Forecasts the sizes of the next tensors, which need holes on a card that fragments.
//
// Note [Trial allocations]
// ~~~~~~~~~~~~~~~~~~~~~~~~
// Near the end of a card, a tensor fits only if one of the allocator's holes suits it, and the
// statistics do not say how large those are. An op that runs out of memory cannot be run again. So
// the tensors that it is about to make are allocated first, and freed at once. If that fails, there
// is still time to make room. If it succeeds, the op finds the same blocks in the cache.
//
// A trial of the wrong size does harm, as it may leave a segment of that size behind. So sizes come
// from the graph, and from what the same op has just made, and never from a cautious forecast.
#pragma once

#include "constants.h"
#include "jumps.h"
#include "recent.h"

namespace tse::plan {

class Holes {
 public:
  // The next decision point is a read by a node that makes gradients of these sizes.
  void expect_gradients(Sizes gradients) {
    next_gradients_ = std::move(gradients);
  }
  void arrive(const Site& site, const Jumps::Forecast& jump);

  size_t gradient_bytes() const {
    return total_of(gradients_);
  }
  // At a site that has never been seen, a few nodes like this one may run before the next read.
  size_t likely_bytes() const {
    return jump_.is_known ? jump_.likely_bytes : kAllocationsOfANode * largest_of(gradients_);
  }
  // `wanted`, and what is sure to be allocated after them before the next decision point.
  Sizes certain_sizes(Sizes wanted) const;
  // The same, and as many more as the jump may hold: like them, or like the widest gradient nearby.
  Sizes likely_sizes(Sizes wanted, Device& device) const;

 private:
  Sizes gradients_, next_gradients_;
  Jumps::Forecast jump_;
  RecentMax<size_t, kRecentPoints> site_bytes_;
};

}  // namespace tse::plan
