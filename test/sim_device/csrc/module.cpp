// The functions that Python calls, through ctypes: Python's headers would slow the build.

#include <ATen/ops/ones.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>

#include <utility>

#include "allocators.h"

using sim::LockedMachine;

namespace {

// An exception cannot pass through ctypes.
const char* error_of(void (*work)()) {
  thread_local std::string error;
  try {
    work();
    return nullptr;
  } catch (const std::exception& exception) {
    error = exception.what();
    return error.c_str();
  }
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
  int64_t bytes_pinned;
  int64_t bytes_unpinned;
  int64_t segments_reserved;
  int64_t segments_released;
  int64_t maps;
  int64_t unmaps;
  int64_t failed_allocations;
  int64_t peak_reserved_bytes;
  int64_t snapshots;
  int64_t kernel_link_bytes;
};

void sim_read_counters(SimCounters* counters) {
  LockedMachine machine;
  const sim::Driver::Totals& driver = machine->driver.totals;
  int64_t peak_reserved_bytes = 0;
  for (const sim::DeviceMemory& memory : machine->device_memory) {
    peak_reserved_bytes = std::max(peak_reserved_bytes, memory.peak_reserved_bytes);
  }
  *counters = {
      static_cast<int64_t>(machine->link_bytes[sim::kToHost]),
      static_cast<int64_t>(machine->link_bytes[sim::kToDevice]),
      machine->timeline.host_blocks,
      machine->pinned_memory.reserved_bytes.current,
      machine->pinned_memory.reserved_bytes.peak,
      machine->pinned_memory.allocations.allocated,
      driver.bytes_pinned,
      driver.bytes_unpinned,
      driver.calls.segments_reserved,
      driver.calls.segments_released,
      driver.calls.maps,
      driver.calls.unmaps,
      driver.refusals,
      peak_reserved_bytes,
      driver.snapshots,
      static_cast<int64_t>(machine->kernel_link_bytes)};
}

void sim_reset_counters() {
  LockedMachine machine;
  machine->link_bytes = {};
  machine->kernel_link_bytes = 0;
  machine->timeline.host_blocks = 0;
  machine->pinned_memory.reset_peaks();
  machine->pinned_memory.reset_totals();
  machine->driver.totals = {};
  for (sim::DeviceMemory& memory : machine->device_memory) {
    memory.peak_reserved_bytes = memory.reserved_bytes();
  }
  sim::Contexts::touched = 0;
}

int sim_touched_devices() {
  return sim::Contexts::touched;
}

// These two leave the previous values in their argument.
void sim_swap_rates(sim::Rates* rates) {
  std::swap(LockedMachine()->timeline.rates, *rates);
}

void sim_swap_costs(sim::Costs* costs) {
  std::swap(LockedMachine()->driver.costs, *costs);
}

// Sets torch's option, and the text that torch gives as its last settings. Parsing a text that
// does not name the option leaves it as it is.
void sim_set_allocator_options(bool expandable, const char* text) {
  auto& config = c10::CachingAllocator::AcceleratorAllocatorConfig::instance();
  config.parseArgs(expandable ? "expandable_segments:True" : "expandable_segments:False");
  config.parseArgs(text);
}

// The text is valid until this thread calls again.
const char* sim_read_allocator_options(bool* expandable) {
  using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
  thread_local std::string text;
  *expandable = Config::use_expandable_segments();
  text = Config::last_allocator_settings();
  return text.c_str();
}

// Takes nothing and returns false if so much is not free. A negative amount gives memory back.
bool sim_take_library_memory(int device, int64_t bytes) {
  LockedMachine machine;
  sim::DeviceMemory& memory = machine->device_memory.at(device);
  if (bytes > static_cast<int64_t>(memory.free_bytes())) {
    return false;
  }
  memory.library_bytes += bytes;
  return true;
}

// Returns an error, valid until this thread calls again, or null.
const char* sim_release_pinned_cache() {
  return error_of([] { sim::PinnedAllocator::get()->empty_cache(); });
}

int64_t sim_begin_capture() {
  return LockedMachine()->graphs.begin_capture(sim::current_stream_index(c10::kPrivateUse1));
}

// Why the capture has failed, or an empty text. It is valid until this thread calls again.
const char* sim_end_capture() {
  thread_local std::string failure;
  failure = LockedMachine()->graphs.end_capture();
  return failure.c_str();
}

bool sim_is_capturing() {
  return LockedMachine()->graphs.capturing_on(sim::current_stream_index(c10::kPrivateUse1)) != 0;
}

void sim_release_graph(int64_t graph) {
  LockedMachine()->graphs.alive.erase(graph);
}

// One report per line, valid until this thread calls again.
const char* sim_take_reports() {
  thread_local std::string lines;
  lines = c10::Join("\n", std::exchange(LockedMachine()->reports, {}));
  return lines.c_str();
}

// A line for each block, valid until this thread calls again. It has the device, the place and
// address of its segment, its own address and size, whether it is expandable, its pool's graph and
// kind, and its state.
const char* sim_list_blocks() {
  thread_local std::string lines;
  lines.clear();
  LockedMachine machine;
  for (int device = 0; device < sim::kDevices; ++device) {
    machine->device_memory[device].for_each_block(
        [&](const sim::Pool& pool, sim::Range range, const char* state) {
          const auto address = [&](uint64_t place) {
            return uintptr_t(sim::device_address(pool.data_of({place, 0})));
          };
          const uint64_t segment = pool.segment_of(range);
          lines += c10::str(device, " ", segment, " ", address(segment), " ");
          lines +=
              c10::str(address(range.begin), " ", range.bytes, " ", pool.is_expandable(segment));
          lines +=
              c10::str(" ", pool.key.graph, pool.key.is_small ? " small " : " large ", state, "\n");
        });
  }
  machine->driver.take_snapshot(std::ranges::count(lines, '\n'));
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

// What is cached would serve no request at the new scale, so it is released.
int64_t sim_set_allocator_scale(int64_t scale) {
  LockedMachine machine;
  if (machine->card.allocator_scale != scale) {
    machine->release_cached();
  }
  return std::exchange(machine->card.allocator_scale, scale);
}

bool sim_allow_expandable_segments(bool allowed) {
  return std::exchange(LockedMachine()->card.has_expandable_segments, allowed);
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
  return error_of([] {
    const c10::InferenceMode with_autograd(false);
    for (c10::DeviceIndex index = 0; index < sim::kDevices; ++index) {
      at::ones({}, c10::Device(c10::kPrivateUse1, index)).requires_grad_().backward();
    }
  });
}

}  // extern "C"
