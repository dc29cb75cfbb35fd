// Turns observed ops into values and recipes.
#pragma once

#include "offload/observe/observer.h"

namespace tse::offload {

// Bounds the ops of one replay, and the recursion when a chain of recipes is destroyed.
constexpr size_t kMaxReplayedOps = 24;
// A constant of up to this size is copied into a recipe, whatever `min_bytes` is. A tensor of the
// second size never is.
constexpr size_t kAlwaysCopiedBytes = 4096;
constexpr size_t kNeverCopiedBytes = 64 << 10;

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
