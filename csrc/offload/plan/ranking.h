// Keeps units in the order in which they are best dropped, and in which they are best copied.
#pragma once

#include <functional>
#include <set>

#include "facts.h"

namespace tse::plan {

struct Candidate {
  UnitId unit = 0;
  EvictionCost cost{};
  std::optional<double> price{};  // Seconds lost for each byte dropped. Nothing if it may not be.
};

// The cheapest to rebuild is dropped first, and the dearest is copied first. Among equals the
// oldest goes first, because backward needs it last.
class Ranking {
 public:
  enum Order { kToDrop, kToCopy };
  using Appraise = std::function<std::optional<Candidate>(UnitId)>;
  using Filter = std::function<bool(const Candidate&)>;

  // A unit may be added again, and must be if its price has fallen.
  void add(UnitId unit) {
    unpriced_.insert(unpriced_.end(), unit);
  }
  // It counts the units that are gone but have not been reached since.
  size_t size() const {
    return unpriced_.size() + orders_[kToDrop].size() + orders_[kToCopy].size();
  }
  std::optional<Candidate> first(
      Order order, const Appraise& appraise, const Filter& accepts) const;

 private:
  void place(const Candidate& candidate) const;

  // These only cache prices, which change as other units leave. Nothing is priced before it
  // matters, and each rank is checked when it is reached. So asking twice gives the same answer.
  mutable std::set<UnitId> unpriced_;
  mutable std::set<std::pair<int, UnitId>> orders_[2];
};

}  // namespace tse::plan
