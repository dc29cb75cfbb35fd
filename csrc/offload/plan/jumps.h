// Forecasts how far memory will rise before the planner can act again.
#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "facts.h"

namespace tse::plan {

// A jump is the rise from one decision point to the next. It is remembered by the last few sites
// and their size, and not by its place in the step. So the first layer teaches the second, and a
// step of another depth, length or number of graphs needs no precedent.
class Jumps {
 public:
  struct Forecast {
    bool is_known = false;
    size_t site_bytes = 0;
    size_t likely_bytes = 0;  // If jumps grow as the batch does. A guess if the site is unknown.
    size_t worst_bytes = 0;   // If they grow as its square, like attention's weights.
    size_t least_bytes = 0;   // What the latest such jump took for certain, at this size.
  };

  void begin_step();
  // The jump since the last site.
  void learn(const Peak& jump);
  Forecast arrive(const Site& site);
  // For a site that has never been seen.
  size_t guess_bytes() const;

 private:
  // The jumps after one run of sites, at about one size.
  struct Memory {
    size_t site_bytes;
    // For certain, in this span of steps and in the last.
    size_t jump_bytes = 0, earlier_jump_bytes = 0;
    // A bound from above is loose in a step that stays far below an earlier peak. So only those of
    // the latest step count, and of the one before it until that is over.
    size_t bound_bytes = 0, earlier_bound_bytes = 0;
    int64_t step = 0;
    // Of the jumps that allocated the most. Those are taken to be alike, so the tightest bound on
    // any of them holds for all, and for those that allocate less.
    Peak best_known{};
    // What the nearest size forecast when this one was first seen. It counts for that step, as the
    // same sites may be followed by a larger jump later on, such as the one after the last layer.
    size_t inherited_bytes = 0;
    int64_t first_step = 0;
    double least_share = 0;  // What the latest jump took for certain, for each byte of its sites.
  };

  using Memories = std::vector<Memory>;

  void remember(Memories& memories, Peak jump);
  std::optional<Forecast> recall(const Memories& memories) const;

  std::unordered_map<uint64_t, Memories> by_context_;
  std::array<Site, 4> recent_{};  // Newest first.
  // In backward, a site names the node that is about to run, so it says much by itself.
  Memories *current_ = nullptr, *of_site_alone_ = nullptr;
  size_t current_bytes_ = 0;
  size_t largest_jump_bytes_ = 0;  // In this step.
  int64_t steps_ = 0;
};

}  // namespace tse::plan
