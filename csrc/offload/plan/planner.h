// All the choices of a `MemoryBudget` on one device. Facts go in, and moves come out.
//
// The *headroom* is the limit less what the step began with. The *target* is the limit less a
// margin, or lower where stranded memory would fill the card or such a step has failed before.
//
// Note [The planner's rules]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~
// 1. If the worst rise before the next decision point would pass the target, free what costs the
//    least time for each byte: drop a unit, or wait for a copy. Take nothing that backward has just
//    brought back, and in a step with regions, nothing that checkpointing would have kept.
//    On an accelerator, do so too while the records leave no room on the card for the coming loss.
// 2. If the likely rise would pass it, take those too. If nothing can be dropped, copy and wait.
// 3. Under the default limit, a step with regions uses the rest of the device before rule 2 makes
//    it wait, as checkpointing would. Only known rises count against that.
// 4. Until a backward pass has been seen, the worst rise is three quarters of the headroom.
// 5. Time in which the link was idle is lost. So a step that is forecast not to fit starts at once
//    to copy what is dearest to rebuild, as far as the forward pass hides the copies.
// 6. Pinning is slow. Unless it has to wait, a first step pins nothing, and a step with regions
//    pins only if it is among the first few.
// 7. A prefetch starts when the link would otherwise be late, if all that comes before its use fits
//    beside it. One that is due may drop what is cheaper than waiting for it.
// 8. After a step has run out of memory, steps of its size keep no region, and have a lower target.
// 9. A managed weight leaves only if nothing else can, and not for backward's wide guesses unless
//    the card is at stake. After that, or after waiting, the next step *streams*: it keeps no
//    region, and all weights but the next few have the price of the link.
// 10. Weights are fetched in the order of their use, as soon as there is room, or in the place of
//    one that the pass is done with. The next few may take the place of any that is needed later.
// 11. A step that begins above its limit aims at the least peak that the last one could have had.
#pragma once

#include "link_clock.h"
#include "ranking.h"
#include "rise_forecast.h"
#include "step_forecast.h"

namespace tse::plan {

// How short of memory a step is. Each mode does all that those before it do.
enum class Mode {
  kAmple,    // Recent steps took a small part of the headroom.
  kFitting,  // The step should fit. Its ops are recorded, in case it does not.
  kShort,  // It is not known to fit. Small sources are held, so that large results can be dropped.
  kWaiting,  // Dropping was not enough. Second runs are recorded, and the link is kept busy.
};

struct Move {
  enum class Kind {
    kNone,
    kStuck,  // Rule 2 applies, and nothing is left to evict.
    kMeasureLink,
    kBeginWaiting,  // Offer again what `expected_nodes` no longer protects.
    kDrop,
    kCopy,
    kFinishOldestCopy,
    kFetch,
    kEvictWeight,  // The one that is needed last.
    kFinishOldestWeight,
  };

  Kind kind = Kind::kNone;
  Candidate candidate{};   // What is dropped, copied or fetched.
  double due_seconds = 0;  // When the copy should be over.
};

class Planner {
 public:
  explicit Planner(Traits traits) : traits_(traits) {}

  // What happens, in the order that it does.
  void begin_step(const StepStart& start);
  void note_link(double seconds_per_byte) {
    clock_.seconds_per_byte = seconds_per_byte;
  }
  void note_op(double seconds) {
    clock_.note_op(seconds, point_.phase != Phase::kBackward);
  }
  void note_save(size_t nbytes) {
    steps_.note_save(nbytes, clock_.forward_seconds());
  }
  void note_region() {
    step_.has_regions = true;
  }
  // The backward pass has reached what the forward pass saved at that time.
  void note_backward_at(double forward_seconds) {
    clock_.note_backward_at(forward_seconds);
  }
  // At a decision point. `peak` is the most that was in use since the last `depart`.
  void arrive(const DecisionPoint& point, const Usage& usage, const Peak& peak);
  void note_move(const Move& move);
  void note_wait(double until_seconds) {
    clock_.note_wait(until_seconds);
  }
  void depart(const Usage& usage) {
    departed_ = usage;
  }
  void end_step(const Peak& peak);
  // The step has run out of memory, in place of ending.
  void note_failure() {
    steps_.note_failure(step_.peak_bytes);
  }

  // A unit may now be evicted, or has become cheaper. After `forget_units`, all must be offered
  // again.
  void offer(UnitId unit);
  void forget_units() {
    ranking_ = {};
  }

  // The questions, none of which has an effect.
  Move next_move(const Usage& usage, const Units& units, Demand demand = {}) const;
  // Whether a prefetch is worth a look yet. This does not need its `rise_bytes`.
  bool is_time_for(const Fetch& fetch) const;
  // `kFetch` if the prefetch is to start, `kNone` if it is to wait, or a move that makes room.
  Move move_for(const Fetch& fetch, const Usage& usage, const Units& units) const;
  // The same for the weight that is needed first of those that are away.
  Move move_for_weights(const Usage& usage) const;
  // And for one that is needed now, beside `other_bytes`. It stays at home if the card is full.
  Move move_for_use(const Usage& usage, size_t nbytes, size_t other_bytes) const;
  Mode mode() const;
  // Whether no move is near, so that the units need not be offered yet.
  bool is_at_ease(const Usage& usage) const {
    return mode() == Mode::kAmple && !usage.oldest_copy && pressure(usage, {}) == Pressure::kNone;
  }
  // Whether a step that knew what was coming has had to wait for copies all the same.
  bool had_to_wait() const {
    return step_.least_mode == Mode::kWaiting && steps_.steps_seen() > 0;
  }
  bool records_ops() const {
    return mode() >= (point_.phase == Phase::kBackward ? Mode::kWaiting : Mode::kFitting);
  }
  bool keeps_regions() const {
    return headroom_bytes() > 0 && !steps_.bound_after_failure() && !streams();
  }
  // How many of backward's next nodes have their records protected, beside the current one.
  size_t expected_nodes() const {
    return step_.least_mode == Mode::kWaiting ? 0 : kExpectedNodes;
  }
  // How much of the forward pass the device will have run, once it has caught up with the host.
  double forward_seconds() const {
    return clock_.forward_seconds();
  }
  size_t limit_bytes() const {
    return step_.limit_bytes;
  }
  size_t remembered_units() const {
    return ranking_.size();
  }

 private:
  enum class Pressure { kNone, kPossible, kLikely };  // Of rules 1 and 2.

  void learn(const Peak& peak);

  bool streams() const {
    return step_.start.streamed_bytes.has_value();
  }
  size_t usable_bytes() const {
    return share_of(step_.start.capacity_bytes, traits_.usable_share);
  }
  size_t headroom_bytes() const;
  size_t margin_bytes() const;
  size_t card_bytes(const Usage& usage) const;
  size_t target_bytes(const Usage& usage) const;
  size_t excess_bytes() const;
  bool is_negligible(size_t moving_bytes) const;
  bool paces_checkpointing() const;
  bool may_pass_target() const;
  bool must_act_before(const Usage& usage, size_t more_bytes) const;
  bool is_overdue(const std::optional<CopyOut>& copy) const;
  Pressure pressure(const Usage& usage, Demand demand) const;

  std::optional<Candidate> appraise(UnitId unit, const Usage& usage, const Units& units) const;
  std::optional<Candidate> cheapest(const Usage& usage, const Units& units, Pressure level) const;
  Move copy_dearest(const Usage& usage, const Units& units, bool is_needed) const;
  Move fetch_weight(size_t nbytes) const;
  Move evict_weight(const Weights::One& weight) const;
  Move relieve(const Usage& usage, const Units& units, Pressure level) const;
  Move copy_early(const Usage& usage, const Units& units) const;

  const Traits traits_;
  RiseForecast rises_;
  StepForecast steps_;
  LinkClock clock_;
  Ranking ranking_;
  UnitId newest_unit_ = 0;
  struct {
    StepStart start{};
    size_t limit_bytes = 0, aim_bytes = 0;  // They differ only by rule 11.
    Mode least_mode = Mode::kAmple;  // What its moves have shown, whatever the forecast says.
    bool has_regions = false;
    size_t copied_bytes = 0, peak_bytes = 0;
    size_t bytes_beside_weights = 0;
    size_t least_rise_bytes = 0;  // Had no record been in memory.
  } step_;

  // Of the current decision point.
  DecisionPoint point_;
  size_t known_rise_bytes_ = 0;
  RiseForecast::Rise rise_;
  Usage departed_;
  RecentMax<size_t, kRecentPoints> temporary_bytes_;  // In use at a peak, and not in records.
  // The most that was in use beside the weights: lately, and in the last whole step.
  RecentMax<size_t, kPointsThatReserveRoom> bytes_beside_weights_;
  size_t last_bytes_beside_weights_ = 0;
};

}  // namespace tse::plan
