#include "planner.h"

#include <algorithm>
#include <cmath>

#include "constants.h"

namespace tse::plan {
namespace {

size_t plain_bytes(size_t nbytes, const Level& level) {
  return size_t(std::max<int64_t>(int64_t(nbytes) + level.freed_bytes, 0));
}

}  // namespace

// What happens ------------------------------------------------------------------------------------

void Planner::begin_step(const Start& start) {
  const bool has_released = step_.has_compacted || step_.released_cache_in == Phase::kBackward;
  const size_t last_base_bytes = step_.start.base_bytes;
  step_ = {start};
  step_.accumulated_bytes = less_by(last_base_bytes, start.base_bytes);
  step_.follows_a_release = has_released || start.follows_first_update;
  const auto usual_bytes = size_t(kDefaultShareOfCapacity * double(start.capacity_bytes));
  const size_t most_bytes = traits_.is_accelerator ? start.capacity_bytes : usual_bytes;
  limit_bytes_ = start.limit_bytes.value_or(usual_bytes);
  limit_bytes_ = limit_bytes_ > start.capacity_bytes ? most_bytes : limit_bytes_;
  jumps_.begin_step();
  outlook_.begin_step(start.base_bytes);
  phase_ = Phase::kForward;
  departed_ = {start.base_bytes};
  note_link(link_seconds_per_byte_);
}

void Planner::note_link(double seconds_per_byte) {
  if (seconds_per_byte > 0) {
    link_seconds_per_byte_ = seconds_per_byte;
  } else if (!knows_the_link() && !traits_.is_accelerator) {
    link_seconds_per_byte_ = kUnmeasuredDiskSecondsPerByte;
  }
}

void Planner::note_op(double seconds) {
  step_.seconds += seconds;
  step_.forward_seconds += phase_ == Phase::kBackward ? 0 : seconds;
  op_seconds_.add(seconds);
}

void Planner::note_save(size_t nbytes) {
  outlook_.note_save(nbytes, step_.forward_seconds);
}

void Planner::note_region() {
  step_.has_regions = step_.is_in_region = true;
}

void Planner::note_region_end() {
  step_.is_in_region = false;
  outlook_.note_region_end();
}

// Backward takes at least as long as the forward pass did over the same ops.
void Planner::note_backward_at(double forward_seconds, Sizes gradients) {
  holes_.expect_gradients(std::move(gradients));
  step_.seconds +=
      std::max(step_.backward_at_seconds.value_or(forward_seconds) - forward_seconds, 0.0);
  step_.backward_at_seconds = forward_seconds;
}

void Planner::learn(const Peak& peak) {
  const auto rise = [&](size_t nbytes) { return less_by(nbytes, departed_.used_bytes); };
  jumps_.learn({rise(peak.nbytes), rise(peak.certain_bytes), rise(peak.loose_bytes)});
  outlook_.note_plain_bytes(
      plain_bytes(peak.nbytes, departed_),
      plain_bytes(departed_.resident_bytes + departed_.leaving_bytes, departed_));
}

void Planner::arrive(const Site& site, const Level& level, const Peak& peak) {
  learn(peak);
  temporary_bytes_.add(less_by(peak.nbytes, departed_.resident_bytes + departed_.leaving_bytes));
  step_.peak_bytes = std::max(step_.peak_bytes, peak.nbytes);
  phase_ = site.phase;
  compaction_.reset();
  jump_ = jumps_.arrive(site);
  holes_.arrive(site, jump_);
  if (!jump_.is_known) {
    jump_.likely_bytes = std::max(jump_.likely_bytes, holes_.gradient_bytes());
  }
  departed_ = level;
}

void Planner::depart(const Level& level) {
  departed_ = level;
}

void Planner::end_step(const Peak& peak) {
  learn(peak);
  outlook_.end_step(step_.forward_seconds);
}

void Planner::note_failure() {
  outlook_.note_failure(step_.peak_bytes, step_.could_drop_more);
}

void Planner::offer(UnitId unit) {
  newest_unit_ = std::max(newest_unit_, unit);
  ranking_.add(unit);
}

// The two bounds ----------------------------------------------------------------------------------

size_t Planner::room_bytes() const {
  return less_by(limit_bytes_, step_.start.base_bytes);
}

size_t Planner::margin_bytes() const {
  return size_t(kMarginShareOfRoom * double(room_bytes())) +
         (traits_.is_accelerator ? 0 : kCpuNoiseBytes);
}

// With no limit to hold, waiting for each small write or read would only lose time.
bool Planner::is_negligible(size_t moving_bytes) const {
  return room_bytes() == 0 && moving_bytes <= margin_bytes();
}

size_t Planner::aim_bytes() const {
  const auto* failure = outlook_.failure();
  return std::min(
      less_by(limit_bytes_, margin_bytes()), failure ? failure->ceiling_bytes : SIZE_MAX);
}

bool Planner::keeps_pace_with_checkpointing() const {
  const auto* failure = outlook_.failure();
  return step_.has_regions && traits_.is_accelerator && !step_.has_to_wait &&
         !(failure && failure->allows_waiting);
}

// The default limit's last tenth is a reserve, which is better used than waited for.
bool Planner::counts_only_what_is_known() const {
  return keeps_pace_with_checkpointing() || (step_.has_regions && traits_.is_accelerator &&
                                             !step_.start.limit_bytes && !outlook_.failure());
}

bool Planner::is_over_soft_bound(const Level& level, size_t extra_bytes) const {
  const size_t nbytes = level.used_bytes + extra_bytes;
  return nbytes > aim_bytes() || overfills_card(level, nbytes);
}

bool Planner::is_over_hard_bound(const Level& level, size_t extra_bytes) const {
  return level.used_bytes + extra_bytes >
         std::min(step_.start.limit_bytes.value_or(SIZE_MAX), step_.start.capacity_bytes);
}

Planner::Pressure Planner::pressure(
    const Level& level, size_t wanted_bytes, size_t working_bytes) const {
  const auto need = [&](size_t jump_bytes) {
    return wanted_bytes + std::max(working_bytes, jump_bytes);
  };
  // Where room is ample, no guess may take more than the rest of it.
  const auto caution_bytes = size_t((1 - kAmpleShareOfRoom) * double(room_bytes()));
  const size_t likely_bytes =
      jump_.is_known ? jump_.likely_bytes : std::min(jump_.likely_bytes, caution_bytes);
  // In a first step, sites that are known from the layers may be followed by the loss.
  const bool is_blind = !outlook_.has_seen_a_step() && phase_ != Phase::kBackward;
  const size_t guess_bytes = is_blind ? std::min(jumps_.guess_bytes(), caution_bytes) : 0;
  if (counts_only_what_is_known()) {
    const size_t gradient_bytes = phase_ == Phase::kBackward ? jump_.site_bytes : 0;
    if (is_over_hard_bound(level, need(jump_.is_known ? likely_bytes : gradient_bytes))) {
      return Pressure::kHard;
    }
  } else if (is_over_soft_bound(level, need(std::max(likely_bytes, guess_bytes)))) {
    return Pressure::kHard;
  }
  const size_t worst_bytes = is_blind ? caution_bytes : std::min(jump_.worst_bytes, caution_bytes);
  return crowds_the_loss(level) ||
                 is_over_soft_bound(level, need(std::max(worst_bytes, likely_bytes)))
             ? Pressure::kSoft
             : Pressure::kNone;
}

size_t Planner::excess_bytes() const {
  const size_t nbytes = less_by(outlook_.plain_peak_bytes(), aim_bytes());
  return double(nbytes) >= kForecastErrorShare * double(room_bytes()) ? nbytes : 0;
}

bool Planner::expects_to_fit() const {
  return outlook_.has_seen_a_step() && !step_.is_short && room_bytes() > 0 && excess_bytes() == 0;
}

bool Planner::records_ops() const {
  if (phase_ == Phase::kBackward) {  // A region's second run.
    return step_.has_to_wait || (step_.is_short && departed_.stranded_bytes > 0);
  }
  // Should this step turn out larger, what it has not recorded by then takes little of the room.
  return !outlook_.has_seen_a_step() || step_.is_short ||
         double(outlook_.largest_rise_bytes()) >= kAmpleShareOfRoom * double(room_bytes());
}

bool Planner::drops_regions_at_once() const {
  return step_.keeps_no_region() || outlook_.failure() != nullptr || room_bytes() == 0;
}

size_t Planner::expected_nodes() const {
  return step_.has_to_wait ? 0 : kExpectedNodes;
}

// Prices ------------------------------------------------------------------------------------------

size_t Planner::max_chain_bytes(const Level& level) const {
  const auto nbytes = size_t(kChainShareOfRoom * double(room_bytes()));
  if (traits_.offloads) {
    return nbytes;
  }
  return std::max(
      {nbytes,
       kChainRecordsWithoutOffloading * step_.largest_record_bytes,
       size_t(kChainShareOfRoom * double(level.resident_bytes))});
}

Ranking::Appraise Planner::appraiser(const Level& level, Device& device) {
  return [this, &level, &device](UnitId unit, bool is_new) -> std::optional<Offer> {
    const auto quote = device.quote(unit);
    if (!quote) {
      return std::nullopt;
    }
    Offer offer{unit, *quote, std::nullopt};
    if (quote->kind == Quote::Kind::kRecord) {
      step_.largest_record_bytes = std::max(step_.largest_record_bytes, quote->nbytes);
      const bool is_too_long = quote->chain.nbytes + quote->dependents.nbytes >
                                   std::max(max_chain_bytes(level), quote->nbytes) ||
                               quote->chain.length + quote->dependents.length > kMaxChainLength;
      if (is_too_long || (quote->must_wait && newest_unit_ - unit > kPatienceUnits)) {
        return offer;
      }
    }
    if (quote->rebuild_seconds) {
      const double seconds =
          *quote->rebuild_seconds + link_seconds_per_byte_ * double(quote->refetched_bytes);
      offer.seconds_per_byte = seconds / double(std::max<size_t>(quote->nbytes, 1));
      if (is_new && quote->kind == Quote::Kind::kRecord && phase_ != Phase::kBackward &&
          *offer.seconds_per_byte < link_seconds_per_byte_) {
        outlook_.note_cheap_bytes(quote->nbytes);
      }
    }
    return offer;
  };
}

std::optional<Offer> Planner::cheapest(const Level& level, Device& device, Pressure pressure) {
  return ranking_.first_to_drop(appraiser(level, device), [&](const Offer& offer) {
    // Checkpointing would have run the regions again anyway, but would have kept all else.
    const bool costs_extra = offer.quote.kind == Quote::Kind::kReturned ||
                             (keeps_pace_with_checkpointing() && offer.quote.region_bytes == 0 &&
                              offer.quote.kind == Quote::Kind::kRecord);
    // The next read would only start it again.
    const bool stays = offer.quote.is_arriving && is_negligible(offer.quote.nbytes);
    return !offer.quote.must_wait && !stays && (pressure == Pressure::kHard || !costs_extra);
  });
}

double Planner::wait_seconds(const Level::Copy& copy) const {
  if (!traits_.is_accelerator) {
    return link_seconds_per_byte_ * double(copy.nbytes) / 2;
  }
  return std::max(copy.due_seconds - step_.seconds, 0.0);
}

// Moves -------------------------------------------------------------------------------------------

Move Planner::next_move(
    const Level& level, Device& device, const Sizes& wanted, size_t working_bytes) {
  if (releases_cache(level)) {
    step_.released_cache_in = phase_;
    return {Move::Kind::kReleaseCache};
  }
  // The estimates may be off, so a copy gets as long again before the device waits for it.
  if (const auto& copy = level.oldest_copy;
      copy && traits_.is_accelerator &&
      copy->due_seconds + link_seconds_per_byte_ * double(copy->nbytes) <= step_.seconds) {
    return finish(*copy);
  }
  const Pressure now = pressure(level, total_of(wanted), working_bytes);
  if (now != Pressure::kNone) {
    step_.is_short = true;
    if (const Move move = relieve(level, device, now); move.kind != Move::Kind::kDone) {
      return move;
    }
  }
  is_stuck_ = now == Pressure::kHard;
  if (const Move move = make_hole(level, device, wanted); move.kind != Move::Kind::kDone) {
    return move;
  }
  return phase_ == Phase::kForward && traits_.offloads ? copy_early(level, device) : Move{};
}

Move Planner::relieve(const Level& level, Device& device, Pressure pressure) {
  const auto to_drop = cheapest(level, device, pressure);
  step_.could_drop_more = to_drop.has_value();
  const bool is_open_region = to_drop && to_drop->quote.kind == Quote::Kind::kOpenRegion;
  const double drop_price = !to_drop ? INFINITY : is_open_region ? 0 : *to_drop->seconds_per_byte;
  // Waiting is for when it is cheaper than dropping, or when nothing else will do.
  const bool may_wait = to_drop ? knows_the_link() && (drop_price > link_seconds_per_byte_ ||
                                                       !keeps_pace_with_checkpointing())
                                : pressure == Pressure::kHard;
  // A small unit is dear for each byte, but dropping it may still be all that checkpointing does.
  const double longest_wait_seconds = to_drop && keeps_pace_with_checkpointing()
                                          ? drop_price * double(to_drop->quote.nbytes)
                                          : INFINITY;
  step_.has_to_wait |= may_wait && !to_drop;

  if (const auto& copy = level.oldest_copy; copy && !is_negligible(level.leaving_bytes)) {
    const double seconds = wait_seconds(*copy);
    if (seconds == 0 ||
        (may_wait &&
         seconds <= std::min(drop_price * double(copy->nbytes), longest_wait_seconds))) {
      return finish(*copy);
    }
  }
  if (traits_.offloads && may_wait && drop_price > link_seconds_per_byte_) {
    const auto to_copy =
        ranking_.first_to_copy(appraiser(level, device), [](const Offer&) { return true; });
    if (to_copy && link_seconds_per_byte_ * double(to_copy->quote.nbytes) <= longest_wait_seconds) {
      return copy(*to_copy);
    }
  }
  return to_drop ? drop(*to_drop) : Move{};
}

Move Planner::copy_early(const Level& level, Device& device) {
  const bool is_forecast =
      step_.copied_bytes + (traits_.is_accelerator ? 0 : outlook_.cheap_bytes()) < excess_bytes();
  const bool is_needed =
      is_forecast || (step_.is_short && (traits_.is_accelerator || !outlook_.has_seen_a_step()));
  if (!is_needed) {
    return {};
  }
  // The first copy measures the link. After that, it has work until the next decision point.
  const bool is_link_busy = !traits_.is_accelerator ? level.leaving_bytes >= traits_.window_bytes
                            : knows_the_link()
                                ? step_.out_seconds > step_.seconds + op_seconds_.get()
                            : step_.has_to_wait ? level.oldest_copy.has_value()
                                                : step_.copied_bytes > 0;
  const auto offer = is_link_busy
                         ? std::nullopt
                         : ranking_.first_to_copy(appraiser(level, device), [&](const Offer& each) {
                             // Nobody knows how long that first copy will take, so it is a small
                             // one if a wait would matter.
                             return knows_the_link() || outlook_.has_seen_a_step() ||
                                    !keeps_pace_with_checkpointing() ||
                                    each.quote.nbytes <= margin_bytes();
                           });
  if (!offer) {
    return {};
  }
  if (!step_.has_to_wait) {
    const double seconds = link_seconds_per_byte_ * double(offer->quote.nbytes);
    const bool is_too_late =
        traits_.is_accelerator && knows_the_link() &&
        std::max(step_.out_seconds, step_.seconds) + seconds > outlook_.forward_seconds();
    const bool has_no_way_back =
        !offer->seconds_per_byte &&
        kRegionsOfRoomToOffloadOne * double(offer->quote.region_bytes) > double(room_bytes());
    if (is_too_late || has_no_way_back || risks_a_stall(level, seconds)) {
      return {};
    }
  }
  const bool is_free = traits_.is_accelerator && !step_.has_to_wait;
  if (!is_free && offer->seconds_per_byte.value_or(INFINITY) < link_seconds_per_byte_) {
    return {};
  }
  return copy(*offer);
}

size_t Planner::bytes_to_make_spare() const {
  return size_t(kShareOfRoomOnRequest * double(room_bytes()));
}

size_t Planner::spare_bytes(const Level& level) const {
  const size_t free_bytes = less_by(aim_bytes(), level.used_bytes + level.stranded_bytes);
  return step_.is_short ? std::min(free_bytes, bytes_to_make_spare()) : free_bytes;
}

bool Planner::is_time_for(const Fetch& fetch) const {
  if (fetch.arriving_bytes > 0 && fetch.arriving_bytes + fetch.nbytes > traits_.window_bytes) {
    return false;
  }
  const double busy_seconds = std::max(step_.in_seconds - step_.seconds, 0.0);
  return !knows_the_link() || !traits_.is_accelerator || fetch.is_expected ||
         fetch.seconds_ahead <=
             busy_seconds + link_seconds_per_byte_ * double(fetch.away_bytes) + op_seconds_.get();
}

Move Planner::before_fetch(const Level& level, Device& device, const Fetch& fetch) {
  const double arrives_seconds =
      std::max(step_.in_seconds, step_.seconds) + link_seconds_per_byte_ * double(fetch.nbytes);
  // The second runs of dropped regions give the link more time.
  const double pace = 1 + step_.second_run_seconds / std::max(step_.forward_seconds, 1e-30);
  const bool is_due =
      fetch.is_expected || arrives_seconds - step_.seconds >= pace * fetch.seconds_ahead;
  const size_t temporary_bytes =
      less_by(level.used_bytes, level.resident_bytes + level.leaving_bytes);
  const size_t more_temporary_bytes =
      fetch.is_expected ? 0 : less_by(temporary_bytes_.get(), temporary_bytes);
  const size_t reserve_bytes =
      fetch.rise_bytes + std::max(jump_.likely_bytes, more_temporary_bytes);
  bool starts = is_negligible(fetch.arriving_bytes + fetch.nbytes) ||
                !is_over_soft_bound(level, fetch.nbytes + reserve_bytes);
  if (!starts && is_due) {
    const auto to_drop =
        step_.has_to_wait ? std::nullopt : cheapest(level, device, Pressure::kSoft);
    if (to_drop && *to_drop->seconds_per_byte <= link_seconds_per_byte_) {
      return drop(*to_drop);
    }
    // Checkpointing would have had it in memory all along.
    starts =
        counts_only_what_is_known() && !is_over_hard_bound(level, fetch.nbytes + reserve_bytes);
  }
  if (!starts || takes_a_needed_hole(level, device, fetch.nbytes)) {
    return {};
  }
  step_.in_seconds = arrives_seconds;
  return {Move::Kind::kFetch};
}

Move Planner::drop(const Offer& offer) {
  step_.no_region_fits |=
      offer.quote.kind == Quote::Kind::kOpenRegion && !outlook_.has_seen_a_step();
  step_.second_run_seconds +=
      offer.quote.kind == Quote::Kind::kRegion ? *offer.quote.rebuild_seconds : 0;
  return {Move::Kind::kDrop, offer.unit};
}

Move Planner::copy(const Offer& offer) {
  step_.copied_bytes += offer.quote.nbytes;
  if (!knows_the_link()) {
    return {Move::Kind::kCopy, offer.unit, INFINITY};
  }
  step_.out_seconds = std::max(step_.out_seconds, step_.seconds) +
                      link_seconds_per_byte_ * double(offer.quote.nbytes);
  return {Move::Kind::kCopy, offer.unit, step_.out_seconds};
}

Move Planner::finish(const Level::Copy& copy) {
  if (std::isfinite(copy.due_seconds)) {
    step_.seconds = std::max(step_.seconds, copy.due_seconds);
  }
  return {Move::Kind::kFinishOldestCopy};
}

}  // namespace tse::plan
