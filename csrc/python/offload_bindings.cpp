// What the offloader needs and Python cannot do. torch_storage_ext/_C.pyi describes each function.
#include <torch/csrc/utils/object_ptr.h>

#include "../file_space.h"
#include "../storage.h"
#include "../torch_compat.h"
#include "bindings.h"
#include "convert.h"
#include "finalizer.h"

namespace tse::python {
namespace {

// A layout is a TensorImpl with no storage. It stays in a capsule so that no op can be given it.
constexpr const char* kLayoutName = "torch_storage_ext.layout";

// A new tensor with the same metadata and version counter, which no dispatch mode gets to see.
c10::intrusive_ptr<c10::TensorImpl> alias_on(
    const c10::TensorImpl& tensor, const c10::Storage& storage) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
  auto alias = tensor.shallow_copy_and_detach(
      tensor.version_counter(), /*allow_tensor_metadata_change=*/true);
  compat::replace_storage(*alias, storage);
  return alias;
}

bool is_plain_dense(const c10::TensorImpl& tensor) {
  constexpr c10::DispatchKeySet kOtherKinds(
      {c10::DispatchKey::Python,
       c10::DispatchKey::NestedTensor,
       c10::DispatchKey::Quantized,
       c10::DispatchKey::ZeroTensor,
       c10::DispatchKey::Functionalize,
       c10::DispatchKey::FuncTorchBatched,
       c10::DispatchKey::FuncTorchGradWrapper,
       c10::DispatchKey::Batched});
  const auto& storage = tensor.unsafe_storage();
  return !tensor.key_set().has_any(kOtherKinds) && storage && storage.device_type() != c10::kMeta;
}

PyObject* py_take_apart(PyObject* const* args) {
  const auto& tensor = to_tensor(args[0], "tensor");
  if (!is_plain_dense(tensor)) {
    Py_RETURN_NONE;
  }
  auto layout = alias_on(tensor, c10::Storage());
  THPObjectPtr capsule(checked(PyCapsule_New(layout.get(), kLayoutName, [](PyObject* self) {
    c10::raw::intrusive_ptr::decref(
        static_cast<c10::TensorImpl*>(PyCapsule_GetPointer(self, kLayoutName)));
  })));
  layout.release();
  const size_t stop = bytes_needed(tensor);
  const size_t start = stop == 0 ? 0 : tensor.storage_offset() * tensor.itemsize();
  THPObjectPtr storage(checked(THPStorage_Wrap(tensor.unsafe_storage())));
  return Py_BuildValue(
      "OOnn",
      capsule.get(),
      storage.get(),
      static_cast<Py_ssize_t>(start),
      static_cast<Py_ssize_t>(stop));
}

PyObject* py_put_together(PyObject* const* args) {
  const auto* layout = static_cast<c10::TensorImpl*>(PyCapsule_GetPointer(args[0], kLayoutName));
  return THPVariable_Wrap(at::Tensor(alias_on(*checked(layout), to_storage(args[1], "storage"))));
}

PyObject* py_share_version(PyObject* const* args) {
  to_tensor(args[0], "tensor").set_version_counter(to_tensor(args[1], "source").version_counter());
  Py_RETURN_NONE;
}

PyObject* py_owns_memory(PyObject* const* args) {
  auto& storage = *to_storage(args[0], "storage").unsafeGetStorageImpl();
  const auto& data = compat::peek_data_ptr(storage);
  // Shared, mapped, pinned and copy-on-write host memory all come with a context of their own.
  const bool is_simple = storage.device_type() != c10::kCPU || data.get() == data.get_context();
  return PyBool_FromLong(storage.allocator() != nullptr && data.get() != nullptr && is_simple);
}

PyObject* py_host_memory(PyObject* const* args) {
  const auto& storage = to_storage(args[0], "storage");
  TORCH_CHECK_VALUE(storage.device().is_cpu(), "storage must be on the CPU");
  return PyMemoryView_FromMemory(
      reinterpret_cast<char*>(address(storage, Access::kWrite)),
      static_cast<Py_ssize_t>(storage.nbytes()),
      PyBUF_WRITE);
}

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
      {"take_apart", {"tensor"}, 1, py_take_apart},
      {"put_together", {"layout", "storage"}, 2, py_put_together},
      {"share_version", {"tensor", "source"}, 2, py_share_version},
      {"owns_memory", {"storage"}, 1, py_owns_memory},
      {"host_memory", {"storage"}, 1, py_host_memory},
      {"punch_hole", {"descriptor", "position", "nbytes"}, 3, py_punch_hole},
      {"close_file", {"descriptor"}, 1, py_close_file},
      {"finalizer", {"callback"}, 1, py_finalizer},
  };
}

}  // namespace tse::python
