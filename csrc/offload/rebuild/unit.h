// What can be dropped from memory, to be computed again.
#pragma once

#include "offload/plan/facts.h"

namespace tse::offload {

// One or more records with one price. `Replay` is a single record that ops rebuild, and `Region` is
// all that a checkpointed function has saved.
class Unit {
 public:
  virtual ~Unit() = default;
  // Nothing if dropping it would free nothing. Asking changes nothing.
  virtual std::optional<plan::EvictionCost> eviction_cost() = 0;
  // It follows a cost that has a price and need not wait.
  virtual void drop() = 0;
};

}  // namespace tse::offload
