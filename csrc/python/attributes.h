// Finds the tensors inside a wrapper that does not say where they are.
#pragma once

#include <c10/util/SmallVector.h>
#include <torch/csrc/python_headers.h>

namespace tse::python {

// Bounds a walk through wrappers of wrappers, whose attributes may form a cycle.
constexpr int kMaxNesting = 16;

// The tensors among the wrapper's attributes and slots, borrowed. If there are none, those in the
// lists, dicts and plain objects that it holds.
c10::SmallVector<PyObject*, 4> held_tensors(PyObject* wrapper);

// The held tensor with the most elements: the data, rather than its scales or offsets. Null for a
// tensor that is not a wrapper, or holds none.
PyObject* payload_of(PyObject* wrapper);

// Whether each attribute of `copy` is the very object that `original` has under that name.
bool has_attributes_of(PyObject* copy, PyObject* original);

}  // namespace tse::python
