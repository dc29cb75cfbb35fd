// Forecasts the whole of a step from the steps before it.
#pragma once

#include <vector>

#include "constants.h"
#include "facts.h"
#include "recent.h"

namespace tse::plan {

// It compares the running total of saved bytes with the last step's at the same save, and so knows
// early how large this step is. Nothing but speed rests on that.
class Outlook {
 public:
  // A step of about this size has run out of memory.
  struct Failure {
    size_t saves, saved_bytes;  // Its size, by its first few saves.
    size_t ceiling_bytes;       // What such steps are to stay under.
    bool allows_waiting;        // Whether dropping alone has proved to be too little.
  };

  void begin_step(size_t base_bytes);
  void note_save(size_t nbytes, double forward_seconds);
  // What plain autograd would have had in memory, and how much of that in records.
  void note_plain_bytes(size_t nbytes, size_t record_bytes);
  void note_cheap_bytes(size_t nbytes) {
    now_.cheap_bytes += nbytes;
  }
  void note_region_end() {
    now_.bytes_at_region_end = now_.plain_bytes;
  }
  void end_step(double forward_seconds);
  void note_failure(size_t reached_bytes, bool could_drop_more);

  bool has_seen_a_step() const {
    return !last_.totals.empty();
  }
  size_t plain_peak_bytes() const;
  // The most that plain autograd would have added in any recent step, this one included.
  size_t largest_rise_bytes() const;
  // Whether this step needs more than the last one, and about as much as any recent one.
  bool is_a_new_high() const;
  // Whether this step's tensors differ in size from the last one's.
  bool changes_size() const {
    return has_seen_a_step() && scale() != 1;
  }
  // The most that plain autograd would have needed in any recent step, or will in this one.
  size_t highest_peak_bytes() const;
  // The largest save of this step so far, and of any recent step.
  size_t largest_save_bytes() const {
    return now_.largest_save_bytes;
  }
  size_t largest_recent_save_bytes() const;
  bool had_regions() const {
    return last_.bytes_at_region_end != SIZE_MAX;
  }
  // How much of a card that fragments is to be left for what follows the last region.
  size_t loss_bytes() const;
  // What costs less to recompute than to offload.
  size_t cheap_bytes() const {
    return size_t(scale() * last_.cheap_bytes);
  }
  double forward_seconds() const;
  // Null unless this step is as large as one that failed.
  const Failure* failure() const;

 private:
  struct Total {
    size_t saved_bytes = 0;
    double forward_seconds = 0;
  };
  struct Step {
    std::vector<Total> totals;  // At each save.
    size_t base_bytes = 0, plain_peak_bytes = 0, record_bytes = 0, cheap_bytes = 0;
    double forward_seconds = 0;
    size_t largest_save_bytes = 0, plain_bytes = 0, bytes_at_region_end = SIZE_MAX;

    size_t loss_bytes() const {
      return less_by(plain_peak_bytes, bytes_at_region_end);
    }
    size_t rise_bytes() const {
      return plain_peak_bytes - base_bytes;
    }
  };

  // This step's size against the last one's.
  double scale() const;
  // The last step's total at the save that this one has reached. Both must have made one.
  const Total& total_then() const;

  Step now_, last_;
  RecentMax<size_t, kRememberedSteps> rise_bytes_, peak_bytes_, loss_bytes_, save_bytes_;
  std::vector<Failure> failures_;
};

}  // namespace tse::plan
