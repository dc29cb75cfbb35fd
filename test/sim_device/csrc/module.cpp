// The functions that Python calls, through ctypes: Python's headers would slow the build.

#include <ATen/ops/ones.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>

#include <utility>

#include "allocators.h"

using sim::LockedMachine;

namespace {

// What is cached would serve no request under the new setting, so it is released.
template <typename T>
T change_allocator(T sim::Card::* setting, T value) {
  LockedMachine machine;
  if (machine->card.*setting != value) {
    machine->release_cached();
  }
  return std::exchange(machine->card.*setting, value);
}

}  // namespace

extern "C" {

// Mirrors Counters in __init__.py.
struct SimCounters {
  int64_t bytes_to_host;
  int64_t bytes_to_device;
  int64_t host_blocks;
  int64_t pinned_bytes;
  int64_t peak_pinned_bytes;
  int64_t pinned_allocations;
};

void sim_read_counters(SimCounters* counters) {
  LockedMachine machine;
  *counters = {
      machine->bytes_to_host,
      machine->bytes_to_device,
      machine->timeline.host_blocks,
      machine->pinned_memory.reserved_bytes.current,
      machine->pinned_memory.reserved_bytes.peak,
      machine->pinned_memory.allocations.allocated};
}

void sim_reset_counters() {
  LockedMachine machine;
  machine->bytes_to_host = machine->bytes_to_device = machine->timeline.host_blocks = 0;
  machine->pinned_memory.reset_peaks();
  machine->pinned_memory.reset_totals();
  sim::Contexts::touched = 0;
}

int sim_touched_devices() {
  return sim::Contexts::touched;
}

// Leaves the previous rates in `rates`.
void sim_swap_rates(sim::Rates* rates) {
  std::swap(LockedMachine()->timeline.rates, *rates);
}

void sim_release_pinned_cache() {
  sim::PinnedAllocator::get()->empty_cache();
}

// One report per line, valid until this thread calls again.
const char* sim_take_reports() {
  thread_local std::string lines;
  lines = c10::Join("\n", std::exchange(LockedMachine()->reports, {}));
  return lines.c_str();
}

// A line for each block, valid until this thread calls again. It has the place and address of its
// segment, its own address and size, its pool's kind, and its state.
const char* sim_list_blocks(int device) {
  thread_local std::string lines;
  lines.clear();
  LockedMachine()->device_memory.at(device).for_each_block(
      [](const sim::Pool& pool, sim::Range range, const char* state) {
        const auto address = [&](uint64_t place) {
          return uintptr_t(sim::device_address(pool.data_of({place, 0})));
        };
        const uint64_t segment = pool.segment_of(range);
        lines += c10::str(segment, " ", address(segment), " ", address(range.begin), " ");
        lines += c10::str(range.bytes, pool.is_small ? " small " : " large ", state, "\n");
      });
  return lines.c_str();
}

double sim_now_seconds() {
  return LockedMachine()->timeline.now_seconds();
}

void sim_host_access(const void* address, size_t bytes, bool writes) {
  LockedMachine machine;
  machine->access("host code", std::nullopt, machine->timeline.host(), {address, bytes, writes});
}

// `device` must be valid in these three.
void sim_read_memory_info(int device, int64_t* free_and_total_bytes) {
  std::tie(free_and_total_bytes[0], free_and_total_bytes[1]) =
      sim::DeviceAllocator::get()->getMemoryInfo(static_cast<c10::DeviceIndex>(device));
}

double sim_memory_fraction(int device) {
  return LockedMachine()->device_memory[device].fraction;
}

void sim_set_memory_fraction(int device, double fraction) {
  LockedMachine()->device_memory[device].fraction = fraction;
}

// These return the previous setting.
int sim_ignore_orderings(int bits) {
  return std::exchange(LockedMachine()->ignored_orderings, bits);
}

int64_t sim_set_capacity(int64_t bytes) {
  return std::exchange(LockedMachine()->card.capacity_bytes, bytes);
}

int64_t sim_set_others_bytes(int64_t bytes) {
  return std::exchange(LockedMachine()->card.others_bytes, bytes);
}

int64_t sim_set_allocator_scale(int64_t scale) {
  return change_allocator(&sim::Card::allocator_scale, scale);
}

bool sim_set_expandable_segments(bool enabled) {
  return change_allocator(&sim::Card::expandable_segments, enabled);
}

bool sim_allow_observers(bool allowed) {  // on this thread
  const bool previous = at::isRecordFunctionEnabled();
  at::enableRecordFunction(allowed);
  return previous;
}

bool sim_allow_pinning(bool allowed) {
  return std::exchange(LockedMachine()->can_pin, allowed);
}

bool sim_allow_statistics(bool allowed) {
  return std::exchange(LockedMachine()->has_statistics, allowed);
}

bool sim_allow_streams(bool allowed) {
  return std::exchange(LockedMachine()->has_streams, allowed);
}

// Sends an empty task through autograd's thread for each device. Returns an error, or null.
//
// Such a thread drops a task's Python objects after backward() has returned. If the interpreter is
// finalising by then, taking the GIL aborts the process. These tasks hold nothing of Python's, so
// once they have run the threads need the GIL no more.
const char* sim_drain_autograd_threads() {
  thread_local std::string error;
  try {
    const c10::InferenceMode with_autograd(false);
    for (c10::DeviceIndex index = 0; index < sim::kDevices; ++index) {
      at::ones({}, c10::Device(c10::kPrivateUse1, index)).requires_grad_().backward();
    }
    return nullptr;
  } catch (const std::exception& exception) {
    error = exception.what();
    return error.c_str();
  }
}

}  // extern "C"
