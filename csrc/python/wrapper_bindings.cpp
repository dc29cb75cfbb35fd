// The private functions that torch_storage_ext/subclass/ builds on. See csrc/wrapper.h.
#include <c10/util/safe_numerics.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/utils/object_ptr.h>
#include <torch/csrc/utils/python_symnode.h>

#include "../storage.h"
#include "../torch_compat.h"
#include "../wrapper.h"
#include "attributes.h"
#include "bindings.h"
#include "convert.h"

namespace tse::python {
namespace {

c10::TensorImpl& to_wrapper(PyObject* object) {
  auto& tensor = to_tensor(object, "wrapper");
  TORCH_CHECK_TYPE(
      is_dataless_subclass(tensor), "expected a wrapper tensor, but this one holds its own data");
  return tensor;
}

// A size, stride or offset. A symbolic one counts as 1, since asking about it would add a guard.
uint64_t to_extent(PyObject* value, const char* name) {
  if (!PyLong_Check(value) && torch::is_symint(value)) {
    return 1;
  }
  TORCH_CHECK_TYPE(
      PyIndex_Check(value), name, " must be an integer, not ", Py_TYPE(value)->tp_name);
  THPObjectPtr integer(checked(PyNumber_Index(value)));
  int overflow = 0;
  const int64_t extent = PyLong_AsLongLongAndOverflow(integer.get(), &overflow);
  TORCH_CHECK_VALUE(overflow == 0, name, " must fit in 64 bits");
  TORCH_CHECK_VALUE(extent >= 0, name, " must not be negative, but got ", extent);
  return extent;
}

c10::SmallVector<uint64_t, 6> to_extents(PyObject* values, const char* name, const char* each) {
  TORCH_CHECK_TYPE(
      is_sequence(values), name, " must be a tuple of integers, not ", Py_TYPE(values)->tp_name);
  THPObjectPtr frozen(PyTuple_Check(values) ? Py_NewRef(values) : checked(PyList_AsTuple(values)));
  c10::SmallVector<uint64_t, 6> extents;
  for (PyObject* value : items_of(frozen.get())) {
    extents.push_back(to_extent(value, each));
  }
  return extents;
}

uint64_t checked_product(uint64_t a, uint64_t b, uint64_t plus = 0) {
  uint64_t result = 0;
  TORCH_CHECK_VALUE(
      !c10::mul_overflows(a, b, &result) && !c10::add_overflows(result, plus, &result) &&
          result >> 63 == 0,
      "size, strides and storage_offset overflow: they describe 2**63 bytes or more");
  return result;
}

PyObject* py_check_layout(PyObject* const* args) {
  const auto sizes = to_extents(args[0], "size", "each size");
  const uint64_t offset = args[2] == Py_None ? 0 : to_extent(args[2], "storage_offset");
  TORCH_CHECK_TYPE(
      THPDtype_Check(args[3]), "dtype must be a torch.dtype, not ", Py_TYPE(args[3])->tp_name);
  if (args[4] != Py_None) {
    to_extent(args[4], "storage_size");
  }
  const bool empty = std::count(sizes.begin(), sizes.end(), 0) > 0;
  uint64_t elements = empty ? 0 : 1;
  for (const uint64_t size : sizes) {
    elements = checked_product(elements, size);
  }
  uint64_t span = elements;
  if (args[1] != Py_None) {
    const auto strides = to_extents(args[1], "strides", "each stride");
    TORCH_CHECK_VALUE(
        strides.size() == sizes.size(),
        "size has ",
        sizes.size(),
        " dimension(s) but strides has ",
        strides.size());
    span = 1;
    for (size_t dim = 0; dim < sizes.size() && !empty; ++dim) {
      span = checked_product(sizes[dim] - 1, strides[dim], span);
    }
  }
  const size_t itemsize = c10::elementSize(reinterpret_cast<THPDtype*>(args[3])->scalar_type);
  checked_product(checked_product(span, 1, offset), itemsize);
  Py_RETURN_NONE;
}

PyObject* py_guard_storage(PyObject* const* args) {
  guard_storage(to_wrapper(args[0]));
  Py_RETURN_NONE;
}

PyObject* py_is_wrapper_with_layout(PyObject* const* args) {
  const auto& tensor = to_tensor(args[0], "tensor");
  return PyBool_FromLong(
      is_dataless_subclass(tensor) && stores_its_layout(tensor) &&
      !compat::is_tracing_tensor(args[0]));
}

PyObject* py_take_layout(PyObject* const* args) {
  take_layout(to_wrapper(args[0]), to_tensor(args[1], "source"));
  Py_RETURN_NONE;
}

PyObject* py_take_storage(PyObject* const* args) {
  if (args[1] == Py_None) {
    reset_storage(to_wrapper(args[0]));
  } else {
    swap_storage(to_wrapper(args[0]), to_storage(args[1], "source"));
  }
  Py_RETURN_NONE;
}

PyObject* py_shadow_inner(PyObject* const* args) {
  shadow_inner(to_wrapper(args[0]), to_tensor(args[1], "inner"));
  Py_RETURN_NONE;
}

PyObject* py_follow_inner(PyObject* const* args) {
  auto& wrapper = to_wrapper(args[0]);
  const auto& inner = to_tensor(args[1], "inner");
  shadow_inner(wrapper, inner);
  take_layout(wrapper, inner);
  Py_RETURN_NONE;
}

PyObject* py_storage_behind(PyObject* const* args) {
  return THPStorage_Wrap(storage_behind(to_storage(args[0], "storage")));
}

PyObject* py_held_tensors(PyObject* const* args) {
  to_tensor(args[0], "wrapper");
  THPObjectPtr list(checked(PyList_New(0)));
  for (PyObject* tensor : held_tensors(args[0])) {
    if (PyList_Append(list.get(), tensor) < 0) {
      throw_python_error();
    }
  }
  return list.release();
}

using Storages = c10::SmallVector<const c10::StorageImpl*, 8>;

void add_storages(PyObject* value, Storages& found, int depth = 0) {
  if (depth > kMaxNesting) {
    return;
  }
  if (is_sequence(value)) {
    for (PyObject* item : items_of(value)) {
      add_storages(item, found, depth + 1);
    }
  } else if (is_tensor(value)) {
    const auto& tensor = to_tensor(value, "value");
    if (is_dataless_subclass(tensor) && !compat::is_tracing_tensor(value)) {
      for (PyObject* held : held_tensors(value)) {
        add_storages(held, found, depth + 1);
      }
    } else if (tensor.unsafe_storage()) {
      found.push_back(tensor.unsafe_storage().unsafeGetStorageImpl());
    }
  }
}

PyObject* py_hold_a_common_storage(PyObject* const* args) {
  Storages a;
  Storages b;
  add_storages(args[0], a);
  add_storages(args[1], b);
  return PyBool_FromLong(std::find_first_of(a.begin(), a.end(), b.begin(), b.end()) != a.end());
}

PyObject* py_call_with_math_bits(PyObject* const* args) {
  const auto guard = compat::honour_math_bits();
  return PyObject_Vectorcall(args[0], args + 1, 2, nullptr);
}

}  // namespace

std::vector<FunctionSpec> wrapper_functions() {
  return {
      {"check_layout",
       {"size", "strides", "storage_offset", "dtype", "storage_size"},
       5,
       py_check_layout},
      {"guard_storage", {"wrapper"}, 1, py_guard_storage},
      {"is_wrapper_with_layout", {"tensor"}, 1, py_is_wrapper_with_layout},
      {"take_layout", {"wrapper", "source"}, 2, py_take_layout},
      {"take_storage", {"wrapper", "source"}, 2, py_take_storage},
      {"shadow_inner", {"wrapper", "inner"}, 2, py_shadow_inner},
      {"follow_inner", {"wrapper", "inner"}, 2, py_follow_inner},
      {"storage_behind", {"storage"}, 1, py_storage_behind},
      {"held_tensors", {"wrapper"}, 1, py_held_tensors},
      {"hold_a_common_storage", {"a", "b"}, 2, py_hold_a_common_storage},
      {"call_with_math_bits", {"route", "args", "kwargs"}, 3, py_call_with_math_bits},
  };
}

}  // namespace tse::python
