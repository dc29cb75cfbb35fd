#include "call_watch.h"

#include <torch/csrc/autograd/python_variable.h>

#include "callers.h"
#include "hooks.h"

namespace tse::offload {
namespace {

TensorListener on_function_result = nullptr, on_refused_swap = nullptr;
PyCFunction torch_apply = nullptr, torch_use_count = nullptr;

PyObject* show_function_results(PyObject* results) {
  const bool is_tuple = results != nullptr && PyTuple_Check(results);
  for (Py_ssize_t i = 0; i < (is_tuple ? PyTuple_GET_SIZE(results) : results != nullptr); ++i) {
    if (PyObject* each = is_tuple ? PyTuple_GET_ITEM(results, i) : results;
        THPVariable_Check(each)) {
      on_function_result(THPVariable_Unpack(each));
    }
  }
  return results;
}

template <typename To, typename From>
To as_function(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

PyObject* apply_by_position(PyObject* function, PyObject* args) {
  return show_function_results(torch_apply(function, args));
}

PyObject* apply_with_keywords(PyObject* function, PyObject* args, PyObject* kwargs) {
  return show_function_results(
      as_function<PyCFunctionWithKeywords>(torch_apply)(function, args, kwargs));
}

// A swap begins by counting the uses.
PyObject* count_uses_for_a_swap(PyObject* object, PyObject* unused) {
  HANDLE_TH_ERRORS
  const at::Tensor& tensor = THPVariable_Unpack(object);
  if (compat::caller_is_named("check_use_count") &&
      tensor.use_count() + tensor.weak_use_count() > 2) {
    on_refused_swap(tensor);
  }
  return torch_use_count(object, unused);
  END_HANDLE_TH_ERRORS
}

}  // namespace

void watch_function_results(TensorListener listener) {
  constexpr int kFlags = METH_CLASS | METH_VARARGS;
  if (!std::exchange(on_function_result, listener) &&
      !(torch_apply =
            compat::replace_method("_FunctionBase", "apply", kFlags, apply_by_position))) {
    torch_apply = compat::replace_method(
        "_FunctionBase",
        "apply",
        kFlags | METH_KEYWORDS,
        as_function<PyCFunction>(apply_with_keywords));
  }
}

void watch_refused_swaps(TensorListener listener) {
  if (!std::exchange(on_refused_swap, listener)) {
    torch_use_count =
        compat::replace_method("TensorBase", "_use_count", METH_NOARGS, count_uses_for_a_swap);
  }
}

}  // namespace tse::offload
