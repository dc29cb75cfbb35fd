// Gives readers the tensors that plain autograd would give them.
//
// Note [Original tensors]
// ~~~~~~~~~~~~~~~~~~~~~~~
// With no hooks, autograd hands back the very tensor that was saved. With hooks, it hands back a
// new one over what the unpack hook returned, and so loses its identity, class, attributes and
// `.grad`. No hook can prevent that. But Python has only three ways to read a saved tensor:
// `ctx.saved_tensors`, a node's `_saved_*` attributes, and `SavedTensor.unpack`, which
// checkpointing uses. We wrap all three, and put the originals in the place of the new tensors.
// For a tensor that our hooks did not save, the wrappers change nothing.
#pragma once

#include <ATen/core/Tensor.h>

namespace tse::offload {

// Wraps the three readers, once for the process.
void wrap_readers_of_saved_tensors();

// What our unpack hook is to return for `tensor`. `is_original` says whether plain autograd would
// have handed back that very object.
at::Tensor hand_back(at::Tensor tensor, bool is_original);

}  // namespace tse::offload
