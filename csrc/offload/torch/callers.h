// Tells who is calling, by torch's private names.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "offload/base/python_side.h"

namespace tse::compat {

// Whether the innermost Python function of this thread has that name.
inline bool caller_is_named(const char* name) {
  PyFrameObject* frame = PyEval_GetFrame();
  if (frame == nullptr) {
    return false;
  }
  PyCodeObject* code = PyFrame_GetCode(frame);
  const bool matches = PyUnicode_CompareWithASCIIString(code->co_name, name) == 0;
  Py_DECREF(code);
  return matches;
}

inline bool caller_is_in_module(const char* name) {
  static PyObject* key = PyUnicode_InternFromString("__name__");
  PyObject* globals = PyEval_GetGlobals();
  PyObject* module = globals == nullptr ? nullptr : PyDict_GetItem(globals, key);
  return module != nullptr && PyUnicode_Check(module) &&
         PyUnicode_CompareWithASCIIString(module, name) == 0;
}

// Whether autograd itself is the caller, with no hook or custom backward of the user's between. Its
// device threads have no Python frame, and the thread that called backward has only that call's.
inline bool autograd_is_the_caller() {
  return PyEval_GetFrame() == nullptr || caller_is_named("_engine_run_backward");
}

// Whether the caller is `torch.utils.checkpoint`, saving or fetching the inputs of a region.
inline bool checkpoint_is_the_caller() {
  return caller_is_in_module("torch.utils.checkpoint");
}

// As a region's hooks are taken down: what its function has returned, or None, and how many
// references to that are the caller's and this pair's.
inline std::pair<py::object, size_t> result_of_checkpoint() {
  const py::handle generator(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  const py::object caller = generator ? generator.attr("f_back") : py::object(py::none());
  const py::object locals = py::getattr(caller, "f_locals", py::dict());
  // The second is the name in torch.distributed's composable `checkpoint`.
  const char* name = locals.contains("ret") ? "ret" : "output";
  // Before Python 3.13, a frame's locals are a copy.
  return {locals.attr("get")(name), 2 + PyDict_CheckExact(locals.ptr())};
}

// Whether this thread is in the kernel of an ATen op.
inline bool is_inside_a_kernel() {
  return c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
}

}  // namespace tse::compat
