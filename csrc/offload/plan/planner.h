// All the choices of a `MemoryBudget` on one device. It is pure: facts go in, and moves come out.
//
// Note [Holding the limit]
// ~~~~~~~~~~~~~~~~~~~~~~~~
// At each decision point the planner adds the coming jump to the memory in use, and compares the
// sum with two bounds. Then it gives one move at a time, by these rules:
//
// 1. Over the soft bound, it drops the unit that costs the least time for each byte. That bound is
//    cautious: it keeps a margin, counts stranded memory, and expects the worst jump. Dropping is
//    instant, so it is left until then.
// 2. Over the hard bound, it also makes the device wait for copies, and evicts what backward has
//    just brought back. That bound is the limit itself.
// 3. A copy is free while compute hides it, and time in which the link was idle cannot be used
//    later. So if the step will not fit, copies start at once, with what is dearest to rebuild.
// 4. A step with checkpointed regions must not be slower than checkpointing, which never waits. So
//    there, the hard bound counts only what is known, until waiting has proved to be necessary.
// 5. Backward prefetches what is due soon if there is room for it now, and the rest if there is
//    also room for the largest rebuild that may come first.
//
// card.cpp has the rules for an allocator that fragments.
#pragma once

#include "holes.h"
#include "jumps.h"
#include "outlook.h"
#include "ranking.h"

namespace tse::plan {

class Planner {
 public:
  explicit Planner(Traits traits) : traits_(traits) {}

  // What happens, in the order that it does.
  void begin_step(const Start& start);
  void note_link(double seconds_per_byte);
  void note_op(double seconds);
  void note_save(size_t nbytes);
  void note_region();
  void note_region_end();
  // The backward pass has reached what the forward pass saved at that time. The node that reads it
  // makes these gradients.
  void note_backward_at(double forward_seconds, Sizes gradients);
  // At a decision point. `peak` is the most that was in use since the last `depart`.
  void arrive(const Site& site, const Level& level, const Peak& peak);
  void depart(const Level& level);
  void end_step(const Peak& peak);
  // The step has run out of memory, in place of ending.
  void note_failure();

  // A unit may now be evicted, or has become cheaper. After `forget_units`, all must be offered
  // again.
  void offer(UnitId unit);
  void forget_units() {
    ranking_.clear();
  }
  size_t remembered_units() const {
    return ranking_.size();
  }

  // The next move at this decision point. A read is about to bring back records of the sizes
  // `wanted`, and needs `working_bytes` more while it does.
  Move next_move(const Level& level, Device& device, const Sizes& wanted, size_t working_bytes);
  // For work that sizes itself: how much room to make for it, and then how much it may take.
  size_t bytes_to_make_spare() const;
  size_t spare_bytes(const Level& level) const;
  // Whether a prefetch is worth a look yet. This does not need its `rise_bytes`.
  bool is_time_for(const Fetch& fetch) const;
  // `kFetch` if the prefetch is to start, `kDone` if it is to wait, or a move that makes room.
  Move before_fetch(const Level& level, Device& device, const Fetch& fetch);

  bool expects_to_fit() const;
  // Whether the last call of `next_move` found memory over the hard bound, and had no move.
  bool is_stuck() const {
    return is_stuck_;
  }
  // Whether ops are to be recorded, so that their results can be dropped.
  bool records_ops() const;
  // Whether a region that begins now is to keep nothing.
  bool drops_regions_at_once() const;
  // How many of backward's next nodes have their records protected, beside the current one.
  size_t expected_nodes() const;
  bool knows_the_link() const {
    return link_seconds_per_byte_ > 0;
  }
  // How much of the forward pass the device will have run, once it has caught up with the host.
  double forward_seconds() const {
    return step_.forward_seconds;
  }
  // The limit in force, and what the step aims to stay under.
  size_t limit_bytes() const {
    return limit_bytes_;
  }
  size_t aim_bytes() const;

 private:
  enum class Pressure { kNone, kSoft, kHard };

  // What is known of the step that is under way.
  struct Step {
    Start start;
    bool has_regions = false, is_in_region = false;
    bool is_short = false;     // Memory has been over a bound.
    bool has_to_wait = false;  // It has been over the hard one with nothing to drop.
    bool could_drop_more = true;
    std::optional<Phase> released_cache_in{};
    bool has_compacted = false;
    bool follows_a_release = false;  // One that the last step's loss or gradients were there for.
    bool no_region_fits = false;     // In what a first step may keep.
    size_t copied_bytes = 0, peak_bytes = 0;
    size_t largest_record_bytes = 0;
    size_t accumulated_bytes = 0;  // What the last step began with and this one did not: gradients.
    // The host runs ahead of an accelerator, so these estimate the device's time: when the ops so
    // far will have run, and the copies out and in.
    double seconds = 0, out_seconds = 0, in_seconds = 0;
    double forward_seconds = 0, second_run_seconds = 0;
    std::optional<double> backward_at_seconds{};

    bool keeps_no_region() const {
      return has_regions && no_region_fits;
    }
  };

  // A round of moves within the card. Another begins once evictions have made more room.
  struct Compaction {
    size_t used_bytes;
    int clearings_left;
    size_t stranded_bytes = 0;  // At the last snapshot. If that stays, its move was no help.
  };

  void learn(const Peak& peak);

  size_t room_bytes() const;
  size_t margin_bytes() const;
  bool is_negligible(size_t moving_bytes) const;
  // By how much plain autograd is forecast to pass the aim.
  size_t excess_bytes() const;
  bool keeps_pace_with_checkpointing() const;
  bool counts_only_what_is_known() const;
  bool is_over_soft_bound(const Level& level, size_t extra_bytes) const;
  bool is_over_hard_bound(const Level& level, size_t extra_bytes) const;
  Pressure pressure(const Level& level, size_t wanted_bytes, size_t working_bytes) const;

  Ranking::Appraise appraiser(const Level& level, Device& device);
  size_t max_chain_bytes(const Level& level) const;
  std::optional<Offer> cheapest(const Level& level, Device& device, Pressure pressure);
  double wait_seconds(const Level::Copy& copy) const;

  Move relieve(const Level& level, Device& device, Pressure pressure);
  Move copy_early(const Level& level, Device& device);
  Move drop(const Offer& offer);
  Move copy(const Offer& offer);
  Move finish(const Level::Copy& copy);

  // In card.cpp.
  bool overfills_card(const Level& level, size_t nbytes) const;
  bool crowds_the_loss(const Level& level) const;
  bool loss_takes_more_than(double share_of_room) const;
  bool has_large_loss() const;
  bool has_notable_loss() const;
  bool places_lasting_gradients(const Level& level) const;
  bool releases_cache(const Level& level) const;
  size_t unreserved_bytes(const Level& level) const;
  bool needs_a_trial(const Level& level, size_t nbytes) const;
  // Whether all these can be allocated at once. It makes a trial only if the card is nearly full.
  bool have_places(const Level& level, Device& device, const Sizes& sizes) const;
  std::optional<Move> compact(const Level& level, Device& device, const Sizes& sizes);
  Move make_hole(const Level& level, Device& device, const Sizes& wanted);
  // Whether a prefetch would leave the node in hand with no place for its tensors.
  bool takes_a_needed_hole(const Level& level, Device& device, size_t nbytes) const;
  bool risks_a_stall(const Level& level, double copy_seconds) const;

  const Traits traits_;
  Jumps jumps_;
  Holes holes_;
  Outlook outlook_;
  Ranking ranking_;
  Step step_;
  size_t limit_bytes_ = 0;
  double link_seconds_per_byte_ = 0;
  UnitId newest_unit_ = 0;

  // Of the current decision point.
  Phase phase_ = Phase::kForward;
  bool is_stuck_ = false;
  std::optional<Compaction> compaction_;
  Jumps::Forecast jump_;
  Level departed_;
  RecentMax<size_t, kRecentPoints> temporary_bytes_;  // In use at a peak, and not in records.
  RecentMax<double, kRecentPoints> op_seconds_;
};

}  // namespace tse::plan
