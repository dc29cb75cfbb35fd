// The Python front end of the storage ops. Their documentation is in torch_storage_ext/storage.py.
#include <ATen/EmptyTensor.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/utils/object_ptr.h>

#include "../storage.h"
#include "../storage_lock.h"
#include "../torch_compat.h"
#include "bindings.h"
#include "convert.h"

namespace tse::python {
namespace {

// See Note [Storage ops stay out of graphs]. Dynamo breaks the graph before it would call these
// functions, but make_fx, non-strict export and jit.trace do call them.
void check_not_recording(const char* op) {
  if (C10_UNLIKELY(compat::graph_is_being_recorded())) {
    refuse_to_trace(op);
  }
}

PyObject* py_storage_use_count(PyObject* const* args) {
  check_not_recording("storage_use_count");
  const StorageLock lock;
  return PyLong_FromLongLong(use_count(to_storage(args[0], "x")));
}

PyObject* py_storage_id(PyObject* const* args) {
  const StorageLock lock;
  return PyLong_FromUnsignedLongLong(storage_id(to_storage(args[0], "x")));
}

PyObject* py_unsafe_set_storage(PyObject* const* args) {
  check_not_recording("unsafe_set_storage_");
  const StorageLock lock;
  set_storage(to_tensor(args[0], "tensor"), to_storage(args[1], "source"));
  return Py_NewRef(args[0]);
}

uint64_t address_of(PyObject* object, const char* name, Access access) {
  const StorageLock lock;
  if (is_tensor(object)) {
    const auto& tensor = to_tensor(object, name);
    const uint64_t result = address(tensor, access);
    note_address_escape(tensor.unsafe_storage());
    return result;
  }
  const c10::Storage storage = to_storage(object, name);
  note_address_escape(storage);
  return address(storage, access);
}

template <Access access>
PyObject* py_data_ptr(PyObject* const* args) {
  check_not_recording(access == Access::kWrite ? "data_ptr" : "const_data_ptr");
  return PyLong_FromUnsignedLongLong(address_of(args[0], "x", access));
}

// Returns (id, address, bytes, is copy-on-write) for torch_storage_ext/identity.py. That module
// only compares these numbers and puts none into a graph, so this may be called while tracing.
PyObject* py_describe_storage(PyObject* const* args) {
  const StorageLock lock;
  const c10::Storage storage = to_storage(args[0], "x");
  const auto& allocation = compat::peek_data_ptr(*storage.unsafeGetStorageImpl());
  const bool has_address = allocation.get() != nullptr && data_pointer_is_address(storage);
  const size_t nbytes = has_address ? storage.nbytes() : 0;
  const auto start = nbytes > 0 ? reinterpret_cast<uintptr_t>(allocation.get()) : 0;
  const bool copy_on_write = nbytes > 0 && compat::is_copy_on_write(allocation);
  return pybind11::make_tuple(storage_id(storage), start, nbytes, copy_on_write).release().ptr();
}

c10::ScalarType table_dtype(PyObject* dtype) {
  if (dtype == nullptr) {
    return c10::kUInt64;
  }
  TORCH_CHECK_TYPE(
      THPDtype_Check(dtype), "dtype must be a torch.dtype, not ", Py_TYPE(dtype)->tp_name);
  const auto* unpacked = reinterpret_cast<THPDtype*>(dtype);
  TORCH_CHECK_VALUE(
      unpacked->scalar_type == c10::kUInt64 || unpacked->scalar_type == c10::kLong,
      "dtype must be torch.uint64 or torch.int64, not torch.",
      unpacked->name);
  return unpacked->scalar_type;
}

c10::Device table_device(PyObject* device, c10::ArrayRef<PyObject*> entries) {
  if (device != nullptr && device != Py_None) {
    THPObjectPtr parsed(
        checked(PyObject_CallOneArg(reinterpret_cast<PyObject*>(&THPDeviceType), device)));
    return reinterpret_cast<THPDevice*>(parsed.get())->device;
  }
  const StorageLock lock;
  std::optional<c10::Device> common;
  for (PyObject* entry : entries) {
    const c10::Device own = to_storage(entry, "each of tensors").device();
    TORCH_CHECK_VALUE(
        common.value_or(own) == own,
        "the tensors are on both ",
        *common,
        " and ",
        own,
        "; pass device= to say where the table goes");
    common = own;
  }
  return common.value_or(c10::kCPU);
}

PyObject* py_pointer_table(PyObject* const* args) {
  check_not_recording("pointer_table");
  // Iterating over a tensor would give the addresses of its rows, which is rarely what was meant.
  TORCH_CHECK_TYPE(
      !is_tensor(args[0]) && !is_storage(args[0]),
      "tensors must be an iterable of tensors, not a single ",
      Py_TYPE(args[0])->tp_name);
  const c10::ScalarType dtype = table_dtype(args[1]);
  THPObjectPtr tuple(checked(PySequence_Tuple(args[0])));
  const auto entries = items_of(tuple.get());

  // This bypasses the dispatcher, where a mode could answer with a tensor that has no memory.
  at::Tensor table = at::detail::empty_cpu({static_cast<int64_t>(entries.size())}, dtype);
  auto* slot = static_cast<uint64_t*>(table.mutable_data_ptr());
  for (PyObject* entry : entries) {
    *slot++ = address_of(entry, "each of tensors", Access::kWrite);
  }
  const c10::Device device = table_device(args[2], entries);
  THPObjectPtr on_host(checked(THPVariable_Wrap(table)));
  if (device.is_cpu()) {
    return on_host.release();
  }
  // The copy goes through Python, which initialises the device if this is its first use.
  return PyObject_CallMethod(on_host.get(), "to", "N", THPDevice_New(device));
}

}  // namespace

std::vector<FunctionSpec> storage_functions() {
  return {
      {"storage_use_count", {"x"}, 1, py_storage_use_count},
      {"storage_id", {"x"}, 1, py_storage_id},
      {"unsafe_set_storage_", {"tensor", "source"}, 2, py_unsafe_set_storage},
      {"data_ptr", {"x"}, 1, py_data_ptr<Access::kWrite>},
      {"const_data_ptr", {"x"}, 1, py_data_ptr<Access::kRead>},
      {"describe_storage", {"x"}, 1, py_describe_storage},
      {"pointer_table", {"tensors", "dtype", "device"}, 1, py_pointer_table},
  };
}

}  // namespace tse::python
