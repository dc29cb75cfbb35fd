// Forecasts the whole of a step from the steps before it.
#pragma once

#include <vector>

#include "constants.h"
#include "recent_max.h"

namespace tse::plan {

// It compares the running total of saved bytes with the last step's at the same save, and so knows
// early how large this step is. Nothing but speed rests on that.
class StepForecast {
 public:
  void begin_step(size_t base_bytes);
  void note_save(size_t nbytes, double forward_seconds);
  // What plain autograd would have had in memory, and how much of that in records.
  void note_plain_bytes(size_t nbytes, size_t record_bytes);
  void note_cheap_drop(size_t nbytes) {
    now_.cheap_bytes += nbytes;
  }
  void end_step(double forward_seconds);
  // The step has run out of memory, after it had reached this much.
  void note_failure(size_t reached_bytes);

  int64_t steps_seen() const {
    return steps_seen_;
  }
  size_t plain_peak_bytes() const;
  // The part of its rise that is not in records: gradients and temporaries.
  size_t transient_bytes() const;
  // What the end of the forward pass needs beside the records that there are now.
  size_t loss_bytes() const;
  size_t largest_save_bytes() const {
    return now_.largest_save_bytes;
  }
  // The most that plain autograd would have added in any recent step, this one included.
  size_t largest_rise_bytes() const;
  // How much can be dropped for less than copying it costs.
  size_t cheap_bytes() const {
    return share_of(last_.record_bytes, scale() * cheap_share_.get());
  }
  double forward_seconds() const;
  // What this step is to stay under, if it is as large as one that failed.
  std::optional<size_t> bound_after_failure() const;

 private:
  struct Total {
    size_t saved_bytes = 0;
    double forward_seconds = 0;
  };
  struct Step {
    std::vector<Total> totals;  // At each save.
    size_t base_bytes = 0, rise_bytes = 0, record_bytes = 0, cheap_bytes = 0,
           largest_save_bytes = 0;
    double forward_seconds = 0;
  };
  struct Failure {
    size_t saves, saved_bytes;  // The step's size, by its first few saves.
    size_t bound_bytes;
  };

  // This step's size against the last one's.
  double scale() const;
  // The last step's total at the save that this one has reached. Both must have made one.
  const Total& total_then() const;

  Step now_, last_;
  int64_t steps_seen_ = 0;
  RecentMax<size_t, kRememberedSteps> rise_bytes_;
  RecentMax<double, kRememberedSteps> cheap_share_;
  std::vector<Failure> failures_;
};

}  // namespace tse::plan
