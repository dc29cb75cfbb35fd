// How the engine calls Python, and is called by it.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <functional>

namespace tse::offload {

// An attribute's name. With a new string for each call, Python's cache of lookups would never hit,
// and would fill up with those strings.
inline py::object interned(const char* name) {
  return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
}

// Wraps a C++ function for Python. It is cheaper to call than a py::cpp_function, and unlike one it
// leaves no object behind with the pybind11 of torch 2.11. The arguments are borrowed.
using CallableBody = std::function<py::object(c10::ArrayRef<PyObject*> arguments)>;
py::object make_callable(CallableBody body);

// Issues a RuntimeWarning, which the user's filters may turn into an exception.
void warn(const std::string& message);

}  // namespace tse::offload
