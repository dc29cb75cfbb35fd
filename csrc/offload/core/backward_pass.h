// What the engine knows of the backward pass that is running on this thread.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <functional>

#include "offload/torch/internals.h"

namespace tse::offload {

// The nodes that the pass will run, each with its place in the order that autograd runs them in.
// Dead branches and other live graphs are not among them.
using BackwardOrder = ska::flat_hash_map<compat::NodeKey, size_t, c10::hash<compat::NodeKey>>;
BackwardOrder backward_order();

// The dense gradients that the running pass adds to on a device: the bytes of those that exist, and
// of those that it will make.
std::pair<size_t, size_t> parameter_gradient_bytes(c10::Device device);

// Calls `callback(true)` when the pass has run its last node. An exception from it comes out of
// `backward()`. If the pass fails, a later `close_failed_passes` calls `callback(false)`.
void at_end_of_pass(std::function<void(bool)> callback);

void close_failed_passes();

}  // namespace tse::offload
