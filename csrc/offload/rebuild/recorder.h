// Turns observed ops into values and recipes.
#pragma once

#include "offload/observe/observer.h"

namespace tse::offload {

struct Recording {
  size_t small_bytes;    // Smaller tensors are copied into recipes, and get none of their own.
  bool reads_weights;    // Whether large tensors from outside the pass may be inputs of recipes.
  bool holds_stand_ins;  // See `Lineage::link`.
  double seconds;        // What the op takes.
  DrawCounts& draw_counts;
};

// Tracks the call's results, and gives them a recipe if it can be replayed.
void record_op(OpCall& call, const Recording& recording);

}  // namespace tse::offload
