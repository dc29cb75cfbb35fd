// The recipes that lead from other records to one record.
#pragma once

#include "value.h"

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
  std::vector<std::shared_ptr<Record>> sources;
  std::vector<Binding> bindings;
  double seconds = 0;      // Sources that are dropped too are rebuilt anyway, and do not count.
  bool is_heavy = false;   // It has a matrix product, a convolution or attention.
  bool must_wait = false;  // Somebody else still holds a source.
  Chain chain;             // The record, and the dropped records that it would need.
};

// Nothing if the record cannot be rebuilt safely. See Note [What makes a replay safe].
std::optional<Draft> draft_program(const Record& record);

// Gives an idle record its rebuilder, and drops its storage. The draft must not have to wait.
void drop(Record& record, Draft draft);

}  // namespace tse::offload
