// The ops that allocate or move memory.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/resize_cpu_dispatch.h>
#include <ATen/ops/set_cpu_dispatch.h>
#include <torch/library.h>

#include "kernel.h"

namespace sim {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

c10::Device allocation_device(std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return resolve(device.value_or(c10::kPrivateUse1));
}

at::Tensor empty(
    c10::IntArrayRef sizes,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout> /*layout*/,
    std::optional<c10::Device> device,
    std::optional<bool> pin_memory,
    std::optional<c10::MemoryFormat> format) {
  const c10::DeviceGuard guard(allocation_device(device, pin_memory));
  return at::detail::empty_generic(
      sizes, DeviceAllocator::get(), kDeviceKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout> /*layout*/,
    std::optional<c10::Device> device,
    std::optional<bool> pin_memory) {
  const c10::DeviceGuard guard(allocation_device(device, pin_memory));
  return at::detail::empty_strided_generic(
      sizes, strides, DeviceAllocator::get(), kDeviceKeys, c10::dtype_or_default(dtype));
}

// The CPU's resize_ and set_ touch no data once the storage is large enough.
void grow_to_fit(
    const c10::Storage& storage,
    size_t item_bytes,
    int64_t offset,
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  if (!storage.device().is_privateuseone() || c10::multiply_integers(sizes) == 0) {
    return;
  }
  const size_t bytes = strides.empty()
                           ? at::detail::computeStorageNbytesContiguous(sizes, item_bytes, offset)
                           : at::detail::computeStorageNbytes(sizes, strides, item_bytes, offset);
  if (bytes > storage.nbytes()) {
    DeviceAllocator::get()->resize(storage, bytes);
  }
}

const at::Tensor& resize(
    const at::Tensor& self, c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  const auto strides = sizes == self.sizes() ? self.strides() : c10::IntArrayRef();
  grow_to_fit(self.storage(), self.itemsize(), self.storage_offset(), sizes, strides);
  return at::cpu::resize_(self, sizes, format);
}

at::Tensor& set_storage(
    at::Tensor& self,
    c10::Storage storage,
    int64_t offset,
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides) {
  grow_to_fit(storage, self.itemsize(), offset, sizes, strides);
  return at::cpu::set_(self, std::move(storage), offset, sizes, strides);
}

at::Tensor& set_empty(at::Tensor& self) {
  return at::cpu::set_(self, empty({0}, self.scalar_type(), {}, self.device(), {}, {}).storage());
}

void record_stream(at::Tensor& self, c10::Stream stream) {
  DeviceAllocator::get()->recordStream(self.storage().data_ptr(), stream);
}

// Between two devices the source's stream does the work, fenced both ways with the destination's.
// `spans` are the source and the destination.
void launch_device_copy(const at::Tensor& to, const at::Tensor& from, c10::ArrayRef<Span> spans) {
  const StreamIndex worker = current_stream_index(from.device());
  const StreamIndex receiver = current_stream_index(to.device());
  const bool to_host = is_on_host(spans[1].address);
  // Only a plain run of bytes goes through a copy engine. See Note [Tensors at home].
  const bool uses_engine = to_host != is_on_host(spans[0].address) && to.dtype() == from.dtype() &&
                           to.sizes() == from.sizes() && to.strides() == from.strides() &&
                           to.is_non_overlapping_and_dense();
  LockedMachine machine;
  machine->timeline.stream_wait(worker, machine->timeline.tail(receiver));
  if (uses_engine) {
    machine->launch_copy("aten::copy_", worker, to_host ? kToHost : kToDevice, to.nbytes(), spans);
  } else {
    machine->launch_kernel("aten::copy_", worker, spans);
  }
  machine->timeline.stream_wait(receiver, machine->timeline.tail(worker));
}

void launch_link_copy(
    const at::Tensor& to, const at::Tensor& from, c10::ArrayRef<Span> spans, bool non_blocking) {
  const bool to_host = to.is_cpu();
  const StreamIndex stream = current_stream_index((to_host ? from : to).device());
  const void* host_data = (to_host ? to : from).storage().data();
  LockedMachine machine;
  machine->launch_copy(
      to_host ? "a copy to the host" : "a copy to the device",
      stream,
      to_host ? kToHost : kToDevice,
      to.nbytes(),
      spans);
  if (non_blocking && machine->pinned_memory.find(host_data)) {
    machine->record_stream(host_data, stream);
  } else {
    machine->synchronize(stream);
  }
}

at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  const at::AutoDispatchBelowADInplaceOrView no_second_version_bump;
  if (source._is_zerotensor()) {
    return self.zero_();
  }
  const c10::DeviceGuard guard((self.is_cpu() ? source : self).device());
  self.storage().mutable_data();  // ends copy-on-write, which moves the data
  const std::array spans{span_of(source, /*written=*/false), span_of(self, /*written=*/true)};
  const InsideKernel inside;
  HostMirror mirror;
  const auto on_host = [&](const at::Tensor& t) { return t.is_cpu() ? t : mirror.to_host(t); };
  on_host(self).copy_(on_host(source));
  if (self.numel() == 0) {
    return self;
  }
  if (self.is_cpu() || source.is_cpu()) {
    launch_link_copy(self, source, spans, non_blocking);
  } else {
    launch_device_copy(self, source, spans);
  }
  return self;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("copy_", &copy);
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("record_stream", &record_stream);
  library.impl("resize_", &resize);
  library.impl("set_", &set_empty);
  library.impl("set_.source_Storage_storage_offset", &set_storage);
}

}  // namespace
}  // namespace sim
