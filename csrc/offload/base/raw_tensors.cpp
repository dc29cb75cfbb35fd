#include "raw_tensors.h"

#include <ATen/ops/empty.h>

#include "process.h"
#include "storage.h"
#include "torch_compat.h"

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

c10::Storage clone_storage(const c10::Storage& storage) {
  const OwnOps own;
  auto clone = allocate_storage(storage.device(), storage.nbytes());
  byte_tensor(clone, 0, storage.nbytes()).copy_(byte_tensor(storage, 0, storage.nbytes()));
  return clone;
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

std::pair<size_t, size_t> byte_range(const c10::TensorImpl& tensor) {
  const size_t stop = bytes_needed(tensor);
  return {stop == 0 ? 0 : tensor.storage_offset() * tensor.itemsize(), stop};
}

}  // namespace tse::offload
