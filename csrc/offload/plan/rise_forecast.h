// Forecasts how far memory will rise before the planner can act again.
#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "facts.h"

namespace tse::plan {

// The rise from one decision point to the next is remembered by the last few points and their size,
// and not by its place in the step. So the first layer teaches the second, and a step of another
// depth, length or number of graphs needs no precedent.
class RiseForecast {
 public:
  struct Rise {
    size_t likely_bytes = 0;  // If it grows as the batch does.
    size_t worst_bytes = 0;   // If it grows as the square, like attention's weights.
  };

  void begin_step();
  // The rise since the last point.
  void learn(const Peak& rise);
  void arrive(const DecisionPoint& point);

  // Nothing if these points have not been seen at about this size.
  std::optional<Rise> recall() const {
    return after_these_points_ ? recall(*after_these_points_) : std::nullopt;
  }
  // For a point that is new, or may not be what it seems.
  size_t guess_bytes() const;

 private:
  // The rises after one run of points, at about one size.
  struct History {
    size_t point_bytes;
    // For certain, in this span of steps and in the last.
    size_t certain_bytes = 0, earlier_certain_bytes = 0;
    // A bound from above is loose in a step that stays far below an earlier peak. So only those of
    // the latest step count, and of the one before it until that is over.
    size_t bound_bytes = 0, earlier_bound_bytes = 0;
    int64_t step = 0;
    // Of the rises that allocated the most. Those are taken to be alike, so the tightest bound on
    // any of them holds for all, and for those that allocate less.
    Peak best_known{};
    // What the nearest size forecast when this one was first seen. It counts for that step, as the
    // same points may be followed by a larger rise later on, such as the one after the last layer.
    size_t inherited_bytes = 0;
    int64_t first_step = 0;
  };
  using Histories = std::vector<History>;

  void remember(Histories& histories, Peak rise);
  std::optional<Rise> recall(const Histories& histories) const;

  std::unordered_map<uint64_t, Histories> by_context_;
  std::array<DecisionPoint, 4> recent_{};  // Newest first.
  // In backward, a point names the node that is about to run, so it says much by itself.
  Histories *after_these_points_ = nullptr, *after_this_node_ = nullptr;
  size_t current_bytes_ = 0;
  size_t largest_rise_bytes_ = 0;  // In this step.
  int64_t steps_ = 0;
};

}  // namespace tse::plan
