#include "raw_tensors.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/python_variable.h>

#include "offload/base/process.h"
#include "references.h"
#include "storage.h"

namespace tse::offload {

c10::Storage allocate_storage(c10::Device device, size_t nbytes) {
  const OwnOps own;
  return at::empty({int64_t(nbytes)}, at::TensorOptions(device).dtype(at::kByte)).storage();
}

at::Tensor tensor_on(
    const c10::Storage& storage,
    c10::ScalarType dtype,
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    int64_t offset) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage),
      c10::DispatchKeySet(c10::computeDispatchKey(dtype, c10::kStrided, storage.device())),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

void copy_bytes(const c10::Storage& from, const c10::Storage& to) {
  const OwnOps own;
  byte_tensor(to, 0, from.nbytes()).copy_(byte_tensor(from, 0, from.nbytes()));
}

c10::Storage clone_storage(const c10::Storage& storage) {
  auto clone = allocate_storage(storage.device(), storage.nbytes());
  copy_bytes(storage, clone);
  return clone;
}

Snapshot Snapshot::of(const c10::Storage& original, size_t start, size_t stop, size_t itemsize) {
  const size_t nbytes = stop - start;
  const auto* first = static_cast<const char*>(original.data()) + start;
  const size_t offset = uintptr_t(first) % (original.device().is_cpu() ? 64 : 256) / itemsize;
  const size_t lead = offset * itemsize;
  const auto copy = allocate_storage(original.device(), lead + nbytes);
  if (original.device().is_cpu()) {
    std::copy_n(first, nbytes, static_cast<char*>(copy.mutable_data()) + lead);
  } else {
    const OwnOps own;
    byte_tensor(copy, lead, nbytes).copy_(byte_tensor(original, start, nbytes));
  }
  return {copy, int64_t(offset)};
}

at::Tensor alias_on(const c10::TensorImpl& tensor, const c10::Storage& storage) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
  auto alias = tensor.shallow_copy_and_detach(
      tensor.version_counter(), /*allow_tensor_metadata_change=*/true);
  compat::replace_storage(*alias, storage);
  return at::Tensor(std::move(alias));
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

bool is_parameter(const at::Tensor& tensor) {
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  PyObject* object = compat::python_object_of(*base.unsafeGetTensorImpl());
  return object != nullptr &&
         !Py_IS_TYPE(object, reinterpret_cast<PyTypeObject*>(THPVariableClass)) && base.is_leaf() &&
         py::isinstance(object, ParameterClass);
}

std::pair<size_t, size_t> byte_range(const c10::TensorImpl& tensor) {
  const size_t stop = bytes_needed(tensor);
  return {stop == 0 ? 0 : tensor.storage_offset() * tensor.itemsize(), stop};
}

}  // namespace tse::offload
