// What the allocators ask of the driver, and what that costs the host.
#pragma once

#include "timeline.h"

namespace sim {

// Mirrors Costs in __init__.py, which has the sources.
struct Costs {
  double pin_seconds_per_byte = 0;
  double segment_seconds = 0;
  double page_seconds = 0;
  double snapshot_seconds_per_block = 0;
};

// A map or an unmap is one call for a run of pages, as in the allocator's statistics.
struct DriverCalls {
  int64_t segments_reserved = 0;
  int64_t segments_released = 0;
  int64_t maps = 0;
  int64_t unmaps = 0;
  int64_t pages = 0;  // mapped or unmapped
};

class Driver {
 public:
  struct Totals {
    DriverCalls calls;
    int64_t bytes_pinned = 0;
    int64_t bytes_unpinned = 0;
    int64_t refusals = 0;
    int64_t snapshots = 0;
  };

  Costs costs;
  Totals totals;

  explicit Driver(Timeline& timeline) : timeline_(timeline) {}

  // For memory of `stream`. cudaFree waits for the whole device, and unmapping for that stream.
  void call(const DriverCalls& calls, StreamIndex stream) {
    if (calls.segments_released > 0) {
      timeline_.host_idle_until(timeline_.device_tail(device_of(stream)).seconds);
    } else if (calls.unmaps > 0) {
      timeline_.host_idle_until(timeline_.tail(stream).seconds);
    }
    spend(calls.segments_reserved + calls.segments_released, costs.segment_seconds);
    spend(calls.pages, costs.page_seconds);
    totals.calls.segments_reserved += calls.segments_reserved;
    totals.calls.segments_released += calls.segments_released;
    totals.calls.maps += calls.maps;
    totals.calls.unmaps += calls.unmaps;
    totals.calls.pages += calls.pages;
  }

  void pin(int64_t bytes) {
    spend(bytes, costs.pin_seconds_per_byte);
    totals.bytes_pinned += bytes;
  }

  // Any device may be using pinned memory, so this waits for them all.
  void unpin(int64_t bytes) {
    for (c10::DeviceIndex device = 0; device < kDevices; ++device) {
      timeline_.host_idle_until(timeline_.device_tail(device).seconds);
    }
    totals.bytes_unpinned += bytes;
  }

  void take_snapshot(int64_t blocks) {
    spend(blocks, costs.snapshot_seconds_per_block);
    ++totals.snapshots;
  }

 private:
  void spend(int64_t count, double seconds_each) {
    timeline_.hold_up_launches(static_cast<double>(count) * seconds_each);
  }

  Timeline& timeline_;
};

}  // namespace sim
