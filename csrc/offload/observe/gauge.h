// Measures how much of one device's memory is in use.
#pragma once

#include "offload/base/process.h"
#include "offload/plan/facts.h"

namespace tse::offload {

// An accelerator's memory is what its allocator has handed out. The CPU's is the process's resident
// memory, less the free pages that the arena keeps. The user's peak counters are never reset.
class Gauge {
 public:
  using Peak = plan::Peak;

  // An offloader's gauge only feeds a report. It may read less often, and shows 0 if it cannot
  // read.
  Gauge(c10::Device device, std::shared_ptr<const PySetup> setup)
      : device_(device), setup_(std::move(setup)) {}

  // Reads, and forgets the peaks so far.
  void restart();
  // An accelerator's peak between two readings is bounded by what was allocated between them, so
  // each further reading makes it tighter.
  void read();
  // An op has just made these, and its inputs are still alive. So what was freed since the last
  // reading was freed before them.
  void note_results(size_t nbytes) {
    result_bytes_ = nbytes;
  }
  // The peak up to the last reading, since the last call.
  Peak take_peak() {
    return std::exchange(peak_, {used_bytes_, used_bytes_, 0, used_bytes_});
  }

  // Reads, and gives the peak since the last call of this one, whatever else has been taken.
  Peak take_outer_peak();

  // At the last reading.
  size_t used_bytes() const {
    return used_bytes_;
  }
  size_t tensor_bytes() const {
    return tensor_bytes_;
  }
  // What the allocator holds, and is not likely to find a use for.
  size_t stranded_bytes() const {
    return std::max(size_t(counts_.stranded_bytes), overhang_bytes_);
  }
  // How many allocations have failed.
  int64_t failures() const {
    return counts_.failures;
  }

 private:
  Peak read_process();
  Peak read_accelerator();
  void note_overhang(int64_t growth_bytes, size_t peak_bytes);
  AllocatorCounts read_counts();

  const c10::Device device_;
  const std::shared_ptr<const PySetup> setup_;
  size_t result_bytes_ = 0;
  bool is_blind_ = false;
  AllocatorCounts counts_{};
  size_t used_bytes_ = 0, tensor_bytes_ = 0;
  Peak peak_, outer_peak_;
  size_t overhang_bytes_ = 0, highest_bytes_ = 0;  // The second is since the cache last shrank.
  int64_t outside_arena_bytes_ = 0;                // As if no weight were away.
  double next_look_seconds_ = 0;
};

}  // namespace tse::offload
