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

// Takes the new reference that a function of Python's C API returned, or throws its error.
inline py::object call_checked(PyObject* result) {
  if (result == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

// Wraps a C++ function for Python. It is cheaper to call than a py::cpp_function, and unlike one it
// leaves no object behind with the pybind11 of torch 2.11. The arguments are borrowed.
using CallableBody = std::function<py::object(c10::ArrayRef<PyObject*> arguments)>;
py::object make_callable(CallableBody body);

// The same for a class. Its first argument is the object.
inline py::object make_method(CallableBody body) {
  return call_checked(PyInstanceMethod_New(make_callable(std::move(body)).ptr()));
}

// Issues a RuntimeWarning, which the user's filters may turn into an exception.
void warn(const std::string& message);

}  // namespace tse::offload
