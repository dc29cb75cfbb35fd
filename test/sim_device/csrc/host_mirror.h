// Lets CPU kernels work on device tensors.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include "allocators.h"

namespace sim {

// From the first element to the last, gaps included.
inline Span span_of(const at::Tensor& tensor, bool written) {
  if (tensor.numel() == 0) {
    return {nullptr, 0, written};
  }
  const size_t offset_bytes = tensor.storage_offset() * tensor.itemsize();
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(
      storage.data() && offset_bytes + bytes <= storage.nbytes(),
      "illegal memory access on the simulated device: a tensor reaches byte ",
      offset_bytes + bytes,
      " of a storage that holds ",
      storage.data() ? storage.nbytes() : 0);
  TORCH_CHECK(
      tensor.is_cpu() || !is_on_host(storage.data()) ||
          LockedMachine()->pinned_memory.find(storage.data()),
      "illegal memory access on the simulated device: a tensor points at host memory that is not "
      "pinned");
  const size_t gap_bytes = bytes - std::min(bytes, tensor.nbytes());
  return {static_cast<const char*>(storage.data()) + offset_bytes, bytes, written, gap_bytes};
}

inline at::SparseTensorImpl& sparse_impl(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

// The strided tensors that hold a tensor's data.
inline std::vector<at::Tensor> parts_of(const at::Tensor& tensor) {
  if (tensor.is_sparse()) {
    return {sparse_impl(tensor).indices(), sparse_impl(tensor).values()};
  }
  return {tensor};
}

// Pairs the device tensors of one op with CPU tensors over the same bytes. Tensors that are one
// object, or share a storage, on one side do so on the other: kernels check for both.
class HostMirror {
 public:
  at::Tensor to_host(const at::Tensor& tensor) {
    for (const auto& [device, host] : tensors_) {
      if (device.is_same(tensor)) {
        return host;
      }
    }
    at::Tensor host;
    if (tensor.is_sparse()) {
      host = empty_sparse(tensor, c10::DispatchKey::SparseCPU);
      const at::SparseTensorImpl& parts = sparse_impl(tensor);
      set_sparse(host, tensor, to_host(parts.indices()), to_host(parts.values()));
    } else {
      host = view_like(tensor, to_host(tensor.storage()), c10::DispatchKey::CPU);
    }
    tensors_.push_back({tensor, host});
    return host;
  }

  // A result that the kernel allocated moves to the current device.
  at::Tensor to_device(const at::Tensor& tensor) {
    for (const auto& [device, host] : tensors_) {
      if (host.is_same(tensor)) {
        return device;
      }
    }
    if (tensor.is_sparse()) {
      at::Tensor device = empty_sparse(tensor, c10::DispatchKey::SparsePrivateUse1);
      tensors_.push_back({device, tensor});
      update(device);
      return device;
    }
    return view_like(tensor, to_device(tensor.storage()), c10::DispatchKey::PrivateUse1);
  }

  // Repeats on `tensor` any change of shape or storage that the kernel made to its twin.
  void update(const at::Tensor& tensor) {
    const at::Tensor host = to_host(tensor);
    if (tensor.is_sparse()) {
      const at::SparseTensorImpl& parts = sparse_impl(host);
      return set_sparse(tensor, host, to_device(parts.indices()), to_device(parts.values()));
    }
    if (host.storage().data() != host_address(tensor.storage().data())) {
      tensor.storage().set_data_ptr_noswap(upload(host.storage()));
      tensor.storage().set_nbytes(host.storage().nbytes());
      host.storage().set_data_ptr_noswap({host_address(tensor.storage().data()), c10::kCPU});
    }
    if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
          host.sizes(), host.strides(), host.storage_offset());
    }
  }

 private:
  template <typename T>
  struct Twins {
    T device;
    T host;
  };

  c10::Storage to_host(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_) {
      if (device.is_alias_of(storage)) {
        return host;
      }
    }
    c10::Storage host(
        c10::Storage::use_byte_size_t(),
        storage.nbytes(),
        c10::DataPtr(host_address(storage.data()), c10::kCPU),
        c10::GetDefaultCPUAllocator(),
        storage.resizable());
    storages_.push_back({storage, host});
    return host;
  }

  c10::Storage to_device(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_) {
      if (host.is_alias_of(storage)) {
        return device;
      }
    }
    c10::Storage device(
        c10::Storage::use_byte_size_t(),
        storage.nbytes(),
        upload(storage),
        DeviceAllocator::get(),
        /*resizable=*/true);
    storages_.push_back({device, storage});
    return device;
  }

  static c10::DataPtr upload(const c10::Storage& host) {
    c10::DataPtr data = DeviceAllocator::get()->allocate(host.nbytes());
    std::copy_n(static_cast<const char*>(host.data()), host.nbytes(), host_address(data.get()));
    return data;
  }

  static at::Tensor view_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
    auto view = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(key), model.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(
        model.sizes(), model.strides(), model.storage_offset());
    view._set_conj(model.is_conj());
    view._set_neg(model.is_neg());
    return view;
  }

  static at::Tensor empty_sparse(const at::Tensor& model, c10::DispatchKey key) {
    return at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), model.dtype());
  }

  static void set_sparse(
      const at::Tensor& tensor,
      const at::Tensor& model,
      const at::Tensor& indices,
      const at::Tensor& values) {
    at::SparseTensorImpl& sparse = sparse_impl(tensor);
    sparse.raw_resize_(indices.size(0), values.dim() - 1, model.sizes());
    sparse.set_indices_and_values_unsafe(indices, values);
    sparse.set_coalesced(sparse_impl(model).coalesced());
  }

  std::vector<Twins<at::Tensor>> tensors_;
  std::vector<Twins<c10::Storage>> storages_;
};

}  // namespace sim
