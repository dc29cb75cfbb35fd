// Measures how much of one device's memory is in use.
#pragma once

#include <c10/util/FunctionRef.h>

#include "offload/base/process.h"
#include "offload/plan/facts.h"
#include "offload/torch/internals.h"

namespace tse::offload {

// An accelerator's memory is what its allocator has handed out. The CPU's is the process's resident
// memory, less the free pages that the arena keeps. The user's peak counters are never reset.
class Gauge {
 public:
  using Peak = plan::Peak;

  // `read_allocator` serves where the allocator's counts cannot be read from C++. A gauge that
  // only feeds a report is not `essential`: it may read less often, and shows 0 if it cannot read.
  Gauge(c10::Device device, py::object read_allocator, bool essential)
      : device_(device), read_allocator_(std::move(read_allocator)), essential_(essential) {}

  // Reads, and forgets the peaks so far.
  void restart();
  // An accelerator's peak between two readings is bounded by what was allocated between them, so
  // each further reading makes it tighter.
  void read();
  // The peak up to the last reading, since the last call.
  Peak take_peak() {
    return std::exchange(peak_, {used_bytes_, used_bytes_, 0, used_bytes_});
  }

  // What `work` allocates, or fails to, counts in no reading. It must free as much again.
  void unseen(c10::function_ref<void()> work);
  // Whether the allocator can give all these at once.
  bool try_allocating(const plan::Sizes& sizes);

  // At the last reading.
  size_t used_bytes() const {
    return used_bytes_;
  }
  size_t tensor_bytes() const {
    return used_bytes_ - outside_arena_bytes_;
  }
  size_t awaited_bytes() const {
    return size_t(std::max<int64_t>(counts_.awaited_bytes, 0));  // Not all allocators count them.
  }
  size_t stranded_bytes() const {
    return size_t(counts_.stranded_bytes);
  }
  // How many allocations have failed, but for unseen ones.
  int64_t failures() const {
    return counts_.failures - unseen_failures_;
  }

 private:
  Peak read_process();
  Peak read_accelerator();
  compat::AllocatorCounts read_counts();

  const c10::Device device_;
  const py::object read_allocator_;
  const bool essential_;
  bool is_blind_ = false;
  compat::AllocatorCounts counts_{};
  int64_t unseen_failures_ = 0;
  size_t used_bytes_ = 0;
  Peak peak_;
  int64_t outside_arena_bytes_ = 0;
  double next_look_seconds_ = 0;
};

}  // namespace tse::offload
