#include "raw_tensors.h"

#include <ATen/ops/empty.h>

#include "process.h"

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

}  // namespace tse::offload
