// Knows the `ctx` of each custom Function, since what a Function puts there passes no hook.
//
// All of this needs the GIL.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace tse::offload {

// From now on, for the whole process. It keeps no context alive.
void watch_function_contexts();

size_t function_contexts_so_far();
// The live ones among those that were made after the first `count`.
std::vector<py::object> function_contexts_since(size_t count);

// Whether a context that may still run its backward has a number that points into these bytes.
bool a_context_points_into(const void* start, size_t nbytes);

}  // namespace tse::offload
