// What the engine knows of the backward pass that is running on this thread.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <functional>

#include "offload/torch/nodes.h"

namespace tse::offload {

// The nodes that the pass will run, each with its place in the order that autograd runs them in.
// Dead branches and other live graphs are not among them.
using BackwardOrder = ska::flat_hash_map<compat::NodeKey, size_t, c10::hash<compat::NodeKey>>;
BackwardOrder backward_order();

// A node's share of the gradient of a dense parameter.
struct GradientShare {
  uint64_t node_number;
  size_t nbytes;
  bool is_first;  // Of that parameter in this pass.
  bool is_added;  // To a gradient from before the pass.
};
// Those on a device that the running pass will make, from the last to the first.
std::vector<GradientShare> gradient_shares(c10::Device device);

// Calls `callback(true)` when the pass has run its last node. An exception from it comes out of
// `backward()`. If the pass fails, a later `close_failed_passes` calls `callback(false)`.
void at_end_of_pass(std::function<void(bool)> callback);

void close_failed_passes();

}  // namespace tse::offload
