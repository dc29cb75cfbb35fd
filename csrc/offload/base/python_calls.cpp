#include "python_calls.h"

#include <torch/csrc/Exceptions.h>

namespace tse::offload {

py::object make_callable(CallableBody body) {
  const auto call = [](PyObject* self, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      const auto& held = *static_cast<CallableBody*>(PyCapsule_GetPointer(self, nullptr));
      return held({arguments, size_t(count)}).release().ptr();
    } catch (...) {
      torch::translate_exception_to_python(std::current_exception());
      return nullptr;
    }
  };
  static PyMethodDef definition = {
      "callable",
      reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(+call)),
      METH_FASTCALL,
      nullptr};
  const py::capsule self(new CallableBody(std::move(body)), [](void* held) {
    delete static_cast<CallableBody*>(held);
  });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, self.ptr()));
}

void warn(const std::string& message) {
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) < 0) {
    throw py::error_already_set();
  }
}

}  // namespace tse::offload
