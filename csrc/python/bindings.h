// The module's functions, by subject. torch_storage_ext/_C.pyi has their types.
#pragma once

#include "function.h"

namespace tse::python {

std::vector<FunctionSpec> storage_functions();
std::vector<FunctionSpec> aliasing_functions();
std::vector<FunctionSpec> wrapper_functions();
std::vector<FunctionSpec> view_functions();
std::vector<FunctionSpec> arena_functions();
std::vector<FunctionSpec> offload_functions();

// Adds the offloading engine and its hooks, its `with` blocks, regions and weights. All throw.
void add_engine(PyObject* module);
void add_blocks(PyObject* module);
void add_regions(PyObject* module);
void add_weights(PyObject* module);

}  // namespace tse::python
