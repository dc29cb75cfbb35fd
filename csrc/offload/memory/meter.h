// Measures how much memory one device uses over a training step.
#pragma once

#include "offload/core/record.h"

namespace tse::offload {

// `kBetween` runs from the end of a block to the next block or the backward pass.
enum class Phase { kForward, kBetween, kBackward };
constexpr size_t kPhases = 3;

// An accelerator's memory is what its allocator has handed out. The CPU's is the process's resident
// memory, less the free pages that the arena keeps. The user's peak counters are never reset.
class Gauge {
 public:
  struct Reading {
    size_t bytes;
    size_t peak_bytes;          // Since the last reading. It may be too high, but never too low.
    size_t certain_peak_bytes;  // The same, but never too high.
  };

  // `read_allocator` serves where the allocator's counts cannot be read from C++. A gauge that
  // only feeds a report is not `essential`: it may read less often, and shows 0 if it cannot read.
  Gauge(c10::Device device, py::object read_allocator, bool essential)
      : device_(device), read_allocator_(std::move(read_allocator)), essential_(essential) {}

  // Forgets the peaks so far.
  void restart();
  Reading read();
  // The part of the last reading that is not known to be tensors.
  size_t other_bytes() const {
    return outside_arena_bytes_;
  }

 private:
  Reading read_process();
  Reading read_accelerator();
  compat::AllocatorCounts read_counts();

  const c10::Device device_;
  const py::object read_allocator_;
  const bool essential_;
  bool is_blind_ = false;
  compat::AllocatorCounts last_counts_{};
  int64_t outside_arena_bytes_ = 0;
  double next_look_seconds_ = 0;
};

// What a step needed. It begins at the first save after a backward pass, and ends with a backward
// pass. Memory is read at decision points, which are the moments at which the engine can act: each
// save, each read, and the end of each observed op.
struct Usage {
  size_t base_bytes = 0;  // At the start.
  size_t peak_bytes = 0;
  size_t certain_peak_bytes = 0;
  Phase peak_phase = Phase::kForward;
  size_t saved_bytes = 0;  // Of each save that is no parameter. It stands for the step's size.
  // If nothing had left memory, these would have been the peak, and the most in use at any decision
  // point of each phase.
  size_t plain_peak_bytes = 0;
  std::array<size_t, kPhases> plain_level_bytes{};
  // The largest rise from a decision point of each phase until the next decision point.
  std::array<size_t, kPhases> jump_bytes{};
};

class Meter {
 public:
  explicit Meter(Gauge gauge) : gauge_(std::move(gauge)) {}

  void begin_step();
  // At a decision point. `freed_bytes` is how much less is in use than plain autograd would use.
  void arrive(Phase phase, int64_t freed_bytes);
  // After the engine has acted. It reads again only if `freed_bytes` has changed.
  void depart(int64_t freed_bytes);
  // The rise after the last read does not count as a jump, as no saved storage is left to free.
  void end_pass();

  // At the last reading.
  size_t used_bytes() const {
    return used_bytes_;
  }
  size_t tensor_bytes() const {
    return used_bytes_ - gauge_.other_bytes();
  }
  // The peak since the last call.
  size_t take_recent_peak_bytes() {
    return std::exchange(recent_peak_bytes_, 0);
  }

  Usage usage;

 private:
  // Takes a reading, and returns the peak since the last one.
  size_t read_interval();

  Gauge gauge_;
  Phase phase_ = Phase::kForward;
  size_t used_bytes_ = 0, recent_peak_bytes_ = 0;
  int64_t freed_bytes_ = 0;
};

}  // namespace tse::offload
