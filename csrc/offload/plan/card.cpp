// The planner's rules for an allocator that fragments.
//
// Note [A card that fragments]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A caching allocator splits a large free segment for a small tensor, and cannot give it back while
// that tensor lives. So what is kept for a while can strand memory for good. These rules limit it:
//
// - Regions never fill the room that the loss will need, even though they could be dropped in time.
//   The inputs between them would stay in the loss's segments.
// - On a card that is short, the cache is released before a step that sets a new high. That is
//   slow, but rare. offload/_first_update.py does the same before the optimizer makes its state.
// - A large loss's segments are released before gradients can settle in them: in the first step,
//   in the one after the first update, and as an accumulation begins if its next step could not
//   spare one. With no regions to show where the loss begins, they are released in every step, and
//   before its activations too.
// - A release takes the activations' segments, but not one of the loss's that is still in use. The
//   next step's activations would split that one, so that step begins with another release.
// - Releasing the cache waits for copies, and the allocator does it by itself on a full card, when
//   sizes change or after a release. So such a step with regions starts no copy that would risk
//   more than it gains.
// - Stranded memory counts in full for the soft bound. Checkpointing gets by on its holes, so for
//   the hard bound it does not count at all. See Note [Trial allocations] for what does, and Note
//   [Compaction] for the first remedy.
#include "constants.h"
#include "layout.h"
#include "planner.h"

namespace tse::plan {

bool Planner::overfills_card(const Level& level, size_t nbytes) const {
  return double(nbytes + level.stranded_bytes) >
         kUsableShareOfCard * double(step_.start.capacity_bytes);
}

bool Planner::crowds_the_loss(const Level& level) const {
  return step_.is_in_region && level.stranded_bytes > 0 &&
         overfills_card(level, level.used_bytes + outlook_.loss_bytes());
}

bool Planner::loss_takes_more_than(double share_of_room) const {
  const size_t nbytes = less_by(step_.start.capacity_bytes, step_.start.base_bytes);
  return kTensorsOfALoss * double(outlook_.largest_recent_save_bytes()) >
         share_of_room * double(nbytes);
}

bool Planner::has_large_loss() const {
  return loss_takes_more_than(kShareOfRoomOfALargeLoss);
}

bool Planner::has_notable_loss() const {
  return loss_takes_more_than(kShareOfRoomOfANotableLoss);
}

bool Planner::places_lasting_gradients(const Level& level) const {
  if (!outlook_.has_seen_a_step() || step_.start.follows_first_update) {
    return true;
  }
  const auto loss_bytes = size_t((kTensorsOfALoss + 1) * outlook_.largest_recent_save_bytes());
  return step_.accumulated_bytes > margin_bytes() &&
         overfills_card(level, step_.start.base_bytes + step_.accumulated_bytes + loss_bytes);
}

bool Planner::releases_cache(const Level& level) const {
  if (level.stranded_bytes == 0 || step_.released_cache_in == phase_) {
    return false;
  }
  if (phase_ == Phase::kBackward) {
    const double loss_bytes = kTensorsOfALoss * double(outlook_.largest_save_bytes());
    const bool is_past_loss =
        double(less_by(step_.peak_bytes, level.used_bytes)) > kSameSizeShare * loss_bytes;
    // The small copy that measures the link is long over, but nobody has asked.
    const bool is_link_idle =
        level.leaving_bytes <= margin_bytes() && step_.in_seconds <= step_.seconds;
    const bool guards_segments =
        step_.is_short && has_notable_loss() && places_lasting_gradients(level);
    const bool is_routine = has_large_loss() && step_.released_cache_in && !step_.has_regions;
    return is_past_loss && is_link_idle && (guards_segments || is_routine);
  }
  if (step_.released_cache_in || !outlook_.has_seen_a_step()) {
    return false;
  }
  if (step_.follows_a_release && has_notable_loss()) {
    return true;
  }
  if (has_large_loss() && !outlook_.had_regions()) {
    return overfills_card(level, outlook_.highest_peak_bytes());
  }
  return outlook_.is_a_new_high() && overfills_card(level, outlook_.plain_peak_bytes());
}

size_t Planner::unreserved_bytes(const Level& level) const {
  return less_by(
      step_.start.capacity_bytes, level.used_bytes + level.stranded_bytes + level.awaited_bytes);
}

// Each tensor may take a free segment that is far too large, and strand the rest of it.
bool Planner::needs_a_trial(const Level& level, size_t nbytes) const {
  return level.stranded_bytes > 0 && kTrialFactor * nbytes > unreserved_bytes(level);
}

bool Planner::have_places(const Level& level, Device& device, const Sizes& sizes) const {
  return !needs_a_trial(level, total_of(sizes)) || device.can_allocate(sizes);
}

std::optional<Move> Planner::compact(const Level& level, Device& device, const Sizes& sizes) {
  // A trial's first pieces may have split cached segments, which its failure could not release.
  if (!compaction_ || level.used_bytes + margin_bytes() < compaction_->used_bytes) {
    compaction_ = {level.used_bytes, kMaxClearings};
    step_.has_compacted = true;
    return Move{Move::Kind::kReleaseCache};
  }
  const bool has_changed =
      std::exchange(compaction_->stranded_bytes, level.stranded_bytes) != level.stranded_bytes;
  if (!has_changed || compaction_->clearings_left-- <= 0) {
    return std::nullopt;
  }
  const auto stretch =
      stretch_to_clear(device.segments(), unreserved_bytes(level), largest_of(sizes));
  return stretch ? std::optional(Move{Move::Kind::kClear, 0, 0, *stretch}) : std::nullopt;
}

// The remedies come in the order of their cost.
Move Planner::make_hole(const Level& level, Device& device, const Sizes& wanted) {
  if (!needs_a_trial(level, total_of(wanted) + holes_.likely_bytes())) {
    return {};
  }
  const Sizes likely = holes_.likely_sizes(wanted, device);
  if (have_places(level, device, likely)) {
    return {};
  }
  step_.is_short = true;
  if (const auto to_drop = cheapest(level, device, Pressure::kSoft)) {
    return drop(*to_drop);
  }
  if (const auto move = compact(level, device, likely)) {
    return *move;
  }
  const auto is_large = [&](const Offer& each) {
    return double(each.quote.nbytes) >= kShareThatMakesAHole * double(largest_of(likely));
  };
  const auto appraise = appraiser(level, device);
  if (const auto to_drop = ranking_.first_to_drop(
          appraise, [&](const Offer& each) { return !each.quote.must_wait && is_large(each); })) {
    return drop(*to_drop);
  }
  const Sizes certain = holes_.certain_sizes(wanted);
  if (certain != likely && have_places(level, device, certain)) {
    return {};
  }
  if (level.oldest_copy) {
    return finish(*level.oldest_copy);
  }
  const auto to_copy = traits_.offloads ? ranking_.first_to_copy(appraise, is_large) : std::nullopt;
  return to_copy ? copy(*to_copy) : relieve(level, device, Pressure::kHard);
}

bool Planner::takes_a_needed_hole(const Level& level, Device& device, size_t nbytes) const {
  return needs_a_trial(level, nbytes + holes_.likely_bytes()) &&
         !have_places(level, device, holes_.likely_sizes({nbytes}, device));
}

// A release at a random moment of the forward pass waits for half of a copy that it falls into. The
// copy's bytes gain the time that the forward pass takes for as many. In a large loss, a release is
// all but certain.
bool Planner::risks_a_stall(const Level& level, double copy_seconds) const {
  const double seconds = outlook_.forward_seconds();
  const double rise_seconds =
      link_seconds_per_byte_ * double(outlook_.plain_peak_bytes() - step_.start.base_bytes);
  return keeps_pace_with_checkpointing() && (outlook_.changes_size() || step_.follows_a_release) &&
         overfills_card(level, outlook_.highest_peak_bytes()) &&
         (copy_seconds * rise_seconds / 2 > seconds * seconds ||
          (!step_.is_in_region && has_large_loss()));
}

}  // namespace tse::plan
