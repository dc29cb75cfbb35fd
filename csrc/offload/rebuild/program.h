// Op replay: the recipes that lead from other records to one record.
#pragma once

#include "lineage.h"
#include "unit.h"

namespace tse::offload {

// What dropping a record would involve, as things stand. Making one changes nothing.
struct Draft {
  // Where a value comes from: the result of an earlier step, or a source.
  struct Binding {
    const Value* value;
    bool is_source;
    size_t index;
    size_t output;
  };

  std::vector<std::shared_ptr<const Recipe>> steps;  // The last gives the record.
  Records sources;
  std::vector<Binding> bindings;
  double seconds = 0;      // Sources that are dropped too are rebuilt anyway, and do not count.
  bool must_wait = false;  // Somebody else still holds a source.
  plan::Chain chain;       // The record, and the dropped records that it would need.
};

// One idle or arriving record, as a unit. It has a price if it can be rebuilt safely, or has left
// before. See Note [What makes a replay safe].
class Replay final : public Unit {
 public:
  explicit Replay(std::shared_ptr<Record> of) : record(std::move(of)) {}

  std::optional<plan::EvictionCost> eviction_cost() override;
  void drop() override;

  const std::shared_ptr<Record> record;

 private:
  std::optional<Draft> draft_;
};

}  // namespace tse::offload
