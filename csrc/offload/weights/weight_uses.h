// Finds the calls that use managed weights, on every thread, and says so just before they run.
//
// Note [When a weight is in use]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A weight must not move between the time that somebody takes its address and the launch of their
// kernel. So it is in use until the end of the call that has it as an argument, or inside which its
// address is taken: an op, a custom Function, a compiled graph or a node of backward. Views do not
// count, and nor do lookups, which read a few rows where the table lies. If an address is taken
// outside any call, nothing says when that use ends, and the listener is told so.
#pragma once

#include "weight.h"

namespace tse::offload {

struct WeightUse {
  c10::SmallVector<std::shared_ptr<Weight>, 2> weights;  // Those that were not in use already.
  size_t input_bytes = 0;                                // Of the call's largest other argument.
  size_t result_bytes = 0;                               // Of a matrix product.
  bool has_an_end = true;
};

class WeightListener {
 public:
  virtual ~WeightListener() = default;
  // Called with the GIL, on the thread and the stream of the use. An error waits for
  // `rethrow_observer_error`.
  virtual void on_use(const WeightUse& use) = 0;
};

// Uses are reported to each weight's `listener` for as long as anybody holds the result.
std::shared_ptr<void> watch_weight_uses();
// Has the kernels that go round torch reported too, when they next take this weight's address.
void watch_address_of(Weight& weight);

}  // namespace tse::offload
