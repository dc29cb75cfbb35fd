// The functions that Python calls, through ctypes: Python's headers would slow the build.

#include <ATen/ops/ones.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>

#include <utility>

#include "allocators.h"

using sim::LockedMachine;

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

double sim_now_seconds() {
  return LockedMachine()->timeline.now_seconds();
}

void sim_host_access(const void* address, size_t bytes, bool writes) {
  LockedMachine machine;
  machine->access("host code", std::nullopt, machine->timeline.host(), {address, bytes, writes});
}

// These return the previous setting.
int sim_ignore_orderings(int bits) {
  return std::exchange(LockedMachine()->ignored_orderings, bits);
}

int64_t sim_set_capacity(int64_t bytes) {
  return std::exchange(LockedMachine()->capacity_bytes, bytes);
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
