// Storages, and tensors over them, made without autograd or the user's modes seeing it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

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

// The two must be of one size.
void copy_bytes(const c10::Storage& from, const c10::Storage& to);
c10::Storage clone_storage(const c10::Storage& storage);

// A copy of a byte range. Kernels choose their vector width by alignment, so it keeps that too.
struct Snapshot {
  static Snapshot of(const c10::Storage& original, size_t start, size_t stop, size_t itemsize);

  c10::Storage storage;
  int64_t offset = 0;  // In elements.
};

// A new tensor with the same metadata and version counter, which no dispatch mode gets to see.
at::Tensor alias_on(const c10::TensorImpl& tensor, const c10::Storage& storage);

// Whether the tensor is no more than a layout over a storage with data.
bool is_plain_dense(const c10::TensorImpl& tensor);

inline bool is_plain_dense(const at::Tensor& tensor) {
  return is_plain_dense(*tensor.unsafeGetTensorImpl());
}

// Whether it is an `nn.Parameter`, or a view of one. This needs the GIL.
bool is_parameter(const at::Tensor& tensor);

// 0 for an inference tensor.
inline int64_t version_of(const at::Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

// Null for a tensor that has none.
inline const c10::Storage& storage_under(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}

// The first byte of its storage that a plain dense tensor uses, and the end of the last.
std::pair<size_t, size_t> byte_range(const c10::TensorImpl& tensor);

template <typename Visit>
void for_each_tensor_in(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    for (const auto& item : value.toListRef()) {
      if (item.isTensor() && item.toTensor().defined()) {
        visit(item.toTensor());
      }
    }
  }
}

template <typename Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, Visit visit) {
  for (const auto& value : values) {
    for_each_tensor_in(value, visit);
  }
}

}  // namespace tse::offload
