// Storages, and tensors over them, made without autograd or the user's modes seeing it.
#pragma once

#include <ATen/core/Tensor.h>

namespace tse::offload {

c10::Storage allocate_storage(c10::Device device, size_t nbytes);

at::Tensor tensor_on(
    const c10::Storage& storage,
    c10::ScalarType dtype,
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    int64_t offset);

inline at::Tensor byte_tensor(const c10::Storage& storage, size_t start, size_t nbytes) {
  return tensor_on(storage, at::kByte, {int64_t(nbytes)}, {1}, int64_t(start));
}

c10::Storage clone_storage(const c10::Storage& storage);

}  // namespace tse::offload
