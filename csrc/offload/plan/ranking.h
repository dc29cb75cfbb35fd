// Keeps units in the order in which they are best dropped, and in which they are best copied.
#pragma once

#include <functional>
#include <set>

#include "facts.h"

namespace tse::plan {

// A quote, and what the planner makes of it.
struct Offer {
  UnitId unit;
  Quote quote;
  std::optional<double> seconds_per_byte;  // The price of dropping it. Nothing if it may not be.
};

// The cheapest to rebuild is dropped first, and the dearest is copied first. Prices change as other
// units leave, so each rank is checked when it is reached, and nothing is priced before it matters.
class Ranking {
 public:
  // `is_new` is true the first time that a unit is priced after it was added.
  using Appraise = std::function<std::optional<Offer>(UnitId, bool is_new)>;
  using Filter = std::function<bool(const Offer&)>;

  // A unit may be added again, and must be if its price has fallen.
  void add(UnitId unit) {
    unpriced_.insert(unpriced_.end(), unit);
  }
  void clear();
  // It counts the units that are gone but have not been reached since.
  size_t size() const {
    return unpriced_.size() + drop_order_.size() + copy_order_.size();
  }

  std::optional<Offer> first_to_drop(const Appraise& appraise, const Filter& accepts);
  std::optional<Offer> first_to_copy(const Appraise& appraise, const Filter& accepts);

 private:
  using Order = std::set<std::pair<int, UnitId>>;

  void place(const Offer& offer);
  std::optional<Offer> first_in(Order& order, const Appraise& appraise, const Filter& accepts);

  std::set<UnitId> unpriced_;
  Order drop_order_, copy_order_;
};

}  // namespace tse::plan
