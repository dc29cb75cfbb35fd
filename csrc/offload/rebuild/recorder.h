// Turns observed ops into values and recipes.
#pragma once

#include "observer.h"

namespace tse::offload {

struct Recording {
  size_t small_bytes;  // Smaller tensors are copied into recipes, and get none of their own.
  // Whether a matrix product or a convolution gets a recipe. That costs a checksum of its weight.
  bool with_weights;
  double seconds;            // What the op takes.
  NumericSettings settings;  // Those of the block. Under any others, an op gets no recipe.
  c10::Stream stream;
};

// Tracks the call's results, and gives them a recipe if it can be replayed.
void record_op(OpCall& call, const Recording& recording);

// Joins a record to the value that its storage holds, if that is known.
void link_value(Record& record);

}  // namespace tse::offload
