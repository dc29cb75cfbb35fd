// The device and pinned allocators, as torch sees them.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Storage.h>

#include <bit>
#include <cstring>

#include "machine.h"

namespace sim {

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  static DeviceAllocator* get() {
    static auto* allocator = new DeviceAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device(c10::kPrivateUse1, Contexts::current());
    if (bytes == 0) {
      return {nullptr, nullptr, &free, device};
    }
    Contexts::touch(device.index());
    LockedMachine machine;
    const Block& block =
        machine->device_memory[device.index()].allocate(bytes, current_stream_index(device));
    // NaN in every float type, so that reading what was never written cannot pass by luck.
    std::memset(block.data, 0xff, block.bytes);
    void* address = device_address(block.data);
    return {address, address, &free, device};
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    if (bytes == 0) {
      return;
    }
    std::memcpy(host_address(destination), host_address(source), bytes);
    LockedMachine machine;
    machine->launch_kernel(
        "a storage copy",
        current_stream_index(c10::kPrivateUse1),
        {{source, bytes, false}, {destination, bytes, true}});
  }

  void resize(const c10::Storage& storage, size_t bytes) {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr data = allocate(bytes);
    copy_data(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }

  bool initialized() override {
    return true;
  }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    LockedMachine machine;
    machine->graphs.forbid_in_capture("emptying the cache");
    machine->release_cached();
  }

  // As on CUDA, it ignores memory that this allocator did not give.
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    LockedMachine machine;
    if (!is_on_host(data.get()) && machine->obeys(Ordering::kRecordStream)) {
      machine->record_stream(data.get(), index_of(stream));
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    LockedMachine machine;
    TORCH_CHECK(machine->has_statistics, "this allocator does not support getDeviceStats");
    return machine->device_memory.at(device).stats();
  }

  // Free and total bytes. It overrides nothing on torch 2.9.
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) {
    const c10::DeviceGuard guard(c10::Device(c10::kPrivateUse1, device));
    Contexts::touch(Contexts::current());
    LockedMachine machine;
    return {
        machine->device_memory.at(Contexts::current()).free_bytes(), machine->card.capacity_bytes};
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    LockedMachine()->device_memory.at(device).reset_totals();
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    LockedMachine()->device_memory.at(device).reset_peaks();
  }

 private:
  static void free(void* address) {
    LockedMachine machine;
    Block& block = *machine->find_block(address);
    machine->device_memory[device_of(*block.owner)].free(block, machine->reports);
  }
};

class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator* get() {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) {
      return {nullptr, nullptr, &free, c10::kCPU};
    }
    LockedMachine machine;
    TORCH_CHECK(machine->can_pin, "the simulated device failed to pin ", bytes, " bytes");
    // torch's own host allocators round up like this, and so waste up to half of what they pin.
    char* data =
        machine->pinned_memory.allocate(std::bit_ceil(bytes), machine->timeline, machine->driver);
    return {data, data, &free, c10::kCPU};
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

  bool record_event(void* address, void* /*context*/, c10::Stream stream) override {
    LockedMachine machine;
    machine->record_stream(address, index_of(stream));
    return machine->pinned_memory.find(address) != nullptr;
  }

  void empty_cache() override {
    LockedMachine machine;
    machine->graphs.forbid_in_capture("emptying the pinned cache");
    machine->pinned_memory.release_cached(machine->timeline, machine->driver);
  }

  at::HostStats get_stats() override {
    at::HostStats stats;
    stats.allocated_bytes = LockedMachine()->pinned_memory.reserved_bytes;
    return stats;
  }

  void reset_accumulated_stats() override {
    LockedMachine()->pinned_memory.reset_totals();
  }

  void reset_peak_stats() override {
    LockedMachine()->pinned_memory.reset_peaks();
  }

 private:
  static void free(void* address) {
    LockedMachine machine;
    machine->pinned_memory.free(address, machine->timeline, machine->reports);
  }
};

}  // namespace sim
