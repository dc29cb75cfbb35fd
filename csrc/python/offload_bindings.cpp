// What the offloader needs and Python cannot do. torch_storage_ext/_C.pyi describes each function.
#include "../file_space.h"
#include "bindings.h"
#include "convert.h"
#include "finalizer.h"

namespace tse::python {
namespace {

PyObject* py_punch_hole(PyObject* const* args) {
  const auto descriptor = py::handle(args[0]).cast<int>();
  const auto position = py::handle(args[1]).cast<int64_t>();
  const auto nbytes = py::handle(args[2]).cast<int64_t>();
  {
    const py::gil_scoped_release no_gil;
    punch_hole(descriptor, position, nbytes);
  }
  Py_RETURN_NONE;
}

PyObject* py_close_file(PyObject* const* args) {
  close_file(py::handle(args[0]).cast<int>());
  Py_RETURN_NONE;
}

PyObject* py_finalizer(PyObject* const* args) {
  return make_finalizer(args[0]);
}

}  // namespace

std::vector<FunctionSpec> offload_functions() {
  return {
      {"punch_hole", {"descriptor", "position", "nbytes"}, 3, py_punch_hole},
      {"close_file", {"descriptor"}, 1, py_close_file},
      {"finalizer", {"callback"}, 1, py_finalizer},
  };
}

}  // namespace tse::python
