// All the state of the simulation, behind one lock.
#pragma once

#include <c10/util/ArrayRef.h>

#include <cmath>
#include <deque>
#include <mutex>

#include "contexts.h"
#include "device_memory.h"
#include "pinned_memory.h"

namespace sim {

// A device address is the address of its host buffer with these bits set. It does not fit a signed
// integer, and host code that dereferences it crashes, as it would with a real device.
constexpr uintptr_t kDeviceAddressBits = 0xff80'0000'0000'0000;

inline void* device_address(const void* host) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(host) | kDeviceAddressBits);
}

inline char* host_address(const void* address) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & ~kDeviceAddressBits);
}

// Note [Tensors at home]
// Kernels can address pinned memory, by its host address. A device tensor whose storage points
// there is at home, and what a kernel reads or writes of it crosses the link. As on CUDA, the
// pinned allocator does not learn of those kernels, so the owner must wait for them before a free.
inline bool is_on_host(const void* address) {
  return address == host_address(address);
}

// Memory that an op touches, by its device or host address.
struct Span {
  const void* address;
  size_t bytes;
  bool written;
  size_t gap_bytes = 0;    // between the elements of a strided view, which cost no time
  double link_passes = 1;  // how often its bytes cross the link, if it is at home
};

// What the device can be told to ignore. Mirrors _ORDERINGS in __init__.py.
enum class Ordering { kSideStreamWaits, kDefaultStreamWaits, kRecordStream, kEventSynchronize };

struct Machine {
  Timeline timeline;
  Driver driver{timeline};
  Graphs graphs{timeline};
  Card card;
  std::deque<DeviceMemory> device_memory;
  PinnedMemory pinned_memory;
  Reports reports;
  LinkBytes link_bytes{};
  double kernel_link_bytes = 0;
  bool can_pin = true;
  bool has_streams = true;
  bool has_statistics = true;
  int ignored_orderings = 0;  // one bit for each Ordering

  Machine() {
    for (c10::DeviceIndex device = 0; device < kDevices; ++device) {
      device_memory.emplace_back(card, timeline, driver, graphs);
    }
  }

  bool obeys(Ordering ordering) const {
    return (ignored_orderings >> static_cast<int>(ordering) & 1) == 0;
  }

  void release_cached() {
    for (DeviceMemory& memory : device_memory) {
      memory.release_cached();
    }
  }

  // Null for pageable memory.
  Block* find_block(const void* address) {
    for (DeviceMemory& memory : device_memory) {
      if (Block* block = memory.find(host_address(address))) {
        return block;
      }
    }
    return pinned_memory.find(address);
  }

  void record_stream(const void* address, StreamIndex stream) {
    if (Block* block = find_block(address)) {
      block->recorded_streams.set(stream);
    }
  }

  // In these two `op` must outlive the simulation: reports quote it later.
  void launch_copy(
      std::string_view op,
      StreamIndex stream,
      Direction direction,
      size_t bytes,
      c10::ArrayRef<Span> spans) {
    link_bytes[direction] += static_cast<double>(bytes);
    launched(
        op, stream, timeline.launch_copy(stream, direction, static_cast<double>(bytes)), spans);
  }

  void launch_kernel(
      std::string_view op, StreamIndex stream, c10::ArrayRef<Span> spans, double flops = 0) {
    double memory_bytes = 0;
    LinkBytes crossing{};
    for (const Span& span : spans) {
      const auto bytes = static_cast<double>(span.bytes - span.gap_bytes);
      if (is_on_host(span.address)) {
        crossing[span.written ? kToHost : kToDevice] += std::round(bytes * span.link_passes);
      } else {
        memory_bytes += bytes;
      }
    }
    for (const Direction direction : {kToDevice, kToHost}) {
      link_bytes[direction] += crossing[direction];
      kernel_link_bytes += crossing[direction];
    }
    const Rates& rates = timeline.rates;
    const double seconds =
        std::max(memory_bytes / rates.memory_bytes_per_second, flops / rates.flops_per_second);
    launched(op, stream, timeline.launch_kernel(stream, seconds, crossing), spans);
  }

  void synchronize(StreamIndex stream) {
    graphs.forbid_in_capture("waiting for a stream");
    timeline.host_wait(timeline.tail(stream));
  }

  void access(
      std::string_view op,
      std::optional<StreamIndex> stream,
      const Moment& moment,
      const Span& span) {
    Block* block = span.bytes ? find_block(span.address) : nullptr;
    if (block) {
      const size_t begin = host_address(span.address) - block->data;
      block->log.add(
          {op, stream, begin, begin + span.bytes, span.written}, moment, timeline.host(), reports);
    }
  }

 private:
  void launched(
      std::string_view op, StreamIndex stream, const Moment& end, c10::ArrayRef<Span> spans) {
    Contexts::touch(device_of(stream));
    for (const Span& span : spans) {
      access(op, stream, end, span);
    }
  }
};

// Holds the lock while it lives. Let no tensor die meanwhile: freeing takes the lock too.
class LockedMachine {
 public:
  static inline std::mutex mutex;

  Machine* operator->() const {
    static auto* machine = new Machine;  // never destroyed: tensors are freed during exit
    return machine;
  }

 private:
  std::lock_guard<std::mutex> lock_{mutex};
};

// Each thread has its own current stream on each device.
inline thread_local std::array<c10::StreamId, kDevices> current_stream_ids{};

inline c10::Device resolve(c10::Device device) {
  TORCH_CHECK(
      device.is_privateuseone() && device.index() < kDevices,
      "invalid device ",
      device,
      ": the simulated devices are sim:0 and sim:1");
  return {c10::kPrivateUse1, device.has_index() ? device.index() : Contexts::current()};
}

inline void check_same_device(std::string_view op, c10::Device first, c10::Device second) {
  TORCH_CHECK(
      first == second,
      "Expected all tensors to be on the same device, but ",
      op,
      " got ",
      first,
      " and ",
      second);
}

inline c10::Stream current_stream(c10::Device device) {
  device = resolve(device);
  return c10::Stream(c10::Stream::UNSAFE, device, current_stream_ids[device.index()]);
}

inline StreamIndex current_stream_index(c10::Device device) {
  return index_of(current_stream(device));
}

}  // namespace sim
