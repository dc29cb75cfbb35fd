// The time on the device, and on its link to the host.
#pragma once

#include <utility>

#include "constants.h"
#include "recent_max.h"

namespace tse::plan {

// The host runs ahead of an accelerator, so it cannot look. It adds up the estimated times of what
// it has queued instead. All times are in seconds from the start of the step.
class LinkClock {
 public:
  enum Direction { kOut, kIn };

  void begin_step() {
    step_ = {};
  }
  void note_op(double seconds, bool is_forward) {
    step_.now += seconds;
    step_.forward += is_forward ? seconds : 0;
    op_seconds_.add(seconds);
  }
  // Backward takes at least as long as the forward pass did over the same ops.
  void note_backward_at(double forward_seconds) {
    const auto before = std::exchange(step_.backward_at, forward_seconds);
    step_.now += std::max(before.value_or(0) - forward_seconds, 0.0);
  }
  void note_second_run(double seconds) {
    step_.second_runs += seconds;
  }
  void note_copy(Direction direction, size_t nbytes) {
    step_.busy_until[direction] = due_seconds(direction, nbytes);
  }
  void note_wait(double until_seconds) {
    step_.now = std::max(step_.now, until_seconds);
  }

  double copy_seconds(size_t nbytes) const {
    return seconds_per_byte * double(nbytes);
  }
  // When a copy that began now would be over.
  double due_seconds(Direction direction, size_t nbytes) const {
    return std::max(step_.busy_until[direction], step_.now) + copy_seconds(nbytes);
  }
  double seconds_until(double seconds) const {
    return std::max(seconds - step_.now, 0.0);
  }
  double forward_seconds() const {
    return step_.forward;
  }
  // How long it may be until the next decision point.
  double longest_op_seconds() const {
    return op_seconds_.get();
  }
  // The least that backward takes for each second of the forward pass.
  double backward_pace() const {
    return 1 + step_.second_runs / std::max(step_.forward, 1e-30);
  }

  double seconds_per_byte = 0;  // Of a copy one way. It is 0 until it has been measured.

 private:
  struct {
    double now = 0, forward = 0, second_runs = 0;
    double busy_until[2] = {0, 0};
    std::optional<double> backward_at{};
  } step_;
  RecentMax<double, kRecentPoints> op_seconds_;
};

}  // namespace tse::plan
