// Moves one device's managed weights, and keeps their books for the planner.
#pragma once

#include <deque>

#include "offload/report/journal.h"
#include "offload/weights/weight_schedule.h"
#include "offload/weights/weight_uses.h"

namespace tse::offload {

// The planner sees two weights: the one that is needed first of those that are away, and the one
// that is needed last of those that are here. Times are those of the planner's clock.
class WeightMover {
 public:
  explicit WeightMover(std::shared_ptr<Journal> journal) : journal_(std::move(journal)) {}

  // They are in the model's order, and count from the next `begin_forward` on.
  void manage(std::vector<std::shared_ptr<Weight>> weights) {
    std::swap(managed_, weights);
  }
  bool is_empty() const {
    return managed_.empty();
  }
  // Finds out where each weight is, since Python moves them between steps.
  void begin_forward();
  // Whether a pass will need one that is away, or has been short of memory lately.
  bool must_stream() const {
    return schedule_.has_used_one_away() || has_evicted_ || last_step_was_short_;
  }
  void end_step(bool had_to_wait) {
    finish_copies();  // The optimizer is about to need the room.
    last_step_was_short_ = std::exchange(has_evicted_, false) || (had_to_wait && !is_empty());
  }
  // Seeing every op costs the host time. No weight moves while they are not watched, and watching
  // must not begin inside a call that may be using one.
  void watch();
  void stop_watching() {
    use_watch_ = nullptr;
  }
  bool is_watching() const {
    return use_watch_ != nullptr;
  }
  plan::Weights facts() const;

  // Returns how many of its bytes are at home.
  size_t note_use(const WeightUse& use, bool is_backward);
  void note_region_end() {
    if (is_watching()) {
      schedule_.note_region_end();
    }
  }
  // Whether it is at home, and may come to the device.
  bool can_fetch(const Weight& weight) const;
  // Returns when it is due, if the current stream has been made to wait for it, and otherwise 0.
  double take_up(Weight& weight);

  // Null unless this pass needs one that is away.
  std::shared_ptr<Weight> first_away() const {
    return schedule_.first_away().weight;
  }
  void fetch(Weight& weight, double due_seconds);
  void evict_last(double due_seconds);
  void finish_oldest_copy();
  void finish_copies();

 private:
  struct Leaving {
    std::shared_ptr<Weight> weight;
    std::shared_ptr<Departure> departure;
    double due_seconds;
  };

  void watch_addresses();

  const std::shared_ptr<Journal> journal_;
  std::vector<std::shared_ptr<Weight>> managed_;
  WeightSchedule schedule_;
  std::shared_ptr<void> use_watch_;
  bool is_in_backward_ = false, has_evicted_ = false, last_step_was_short_ = false;
  std::deque<Leaving> leaving_;
  std::unordered_map<const Weight*, double> arrival_seconds_;
};

}  // namespace tse::offload
