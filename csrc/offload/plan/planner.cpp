// The numbers in the comments are those of Note [The planner's rules].
#include "planner.h"

#include <cmath>

namespace tse::plan {

using UnitKind = EvictionCost::Kind;

// What happens ------------------------------------------------------------------------------------

void Planner::begin_step(const StepStart& start) {
  const size_t capacity = start.capacity_bytes, least_rise_bytes = step_.least_rise_bytes;
  const size_t limit = start.limit_bytes.value_or(share_of(capacity, kDefaultShareOfCapacity));
  step_ = {start, limit > capacity ? share_of(capacity, traits_.usable_share) : limit};
  size_t& base_bytes = step_.start.base_bytes;
  base_bytes = less_by(base_bytes, start.streamed_bytes.value_or(0));
  step_.aim_bytes = step_.limit_bytes;
  if (0 < step_.limit_bytes && step_.limit_bytes <= base_bytes && !streams()) {  // Rule 11.
    step_.aim_bytes = base_bytes + least_rise_bytes;
  }
  step_.least_mode = streams() ? Mode::kShort : Mode::kAmple;
  rises_.begin_step();
  steps_.begin_step(base_bytes);
  clock_.begin_step();
  point_ = {};
  departed_ = {start.base_bytes};
}

void Planner::learn(const Peak& peak) {
  const auto rise = [&](size_t nbytes) { return less_by(nbytes, departed_.used_bytes); };
  const auto plain = [&](size_t nbytes) {
    return size_t(std::max<int64_t>(int64_t(nbytes) + departed_.freed_bytes, 0));
  };
  const size_t record_bytes = departed_.resident_bytes + departed_.leaving_bytes;
  const size_t beside_bytes = less_by(peak.nbytes, departed_.weights.resident_bytes);
  rises_.learn({rise(peak.nbytes), rise(peak.certain_bytes), rise(peak.loose_bytes)});
  steps_.note_plain_bytes(plain(streams() ? beside_bytes : peak.nbytes), plain(record_bytes));
  temporary_bytes_.add(less_by(beside_bytes, record_bytes));
  bytes_beside_weights_.add(beside_bytes);
  step_.bytes_beside_weights = std::max(step_.bytes_beside_weights, beside_bytes);
  step_.least_rise_bytes = std::max(
      step_.least_rise_bytes, less_by(peak.certain_bytes, record_bytes + step_.start.base_bytes));
  step_.peak_bytes = std::max(step_.peak_bytes, peak.nbytes);
}

void Planner::arrive(const DecisionPoint& point, const Usage& usage, const Peak& peak) {
  learn(peak);
  point_ = point;
  departed_ = usage;
  rises_.arrive(point);
  const auto known = rises_.recall();
  const size_t most_bytes = share_of(headroom_bytes(), 1 - kAmpleShareOfHeadroom);
  const bool has_saves = steps_.largest_save_bytes() > 0;
  const bool is_blind = steps_.steps_seen() == 0 && point.phase != Phase::kBackward && has_saves;
  // No guess may be the cause of the first move in a step that has ample headroom.
  const size_t guess_bytes = std::min(
      known && !is_blind ? 0 : rises_.guess_bytes(),
      step_.least_mode == Mode::kAmple ? most_bytes : SIZE_MAX);
  known_rise_bytes_ = known ? known->likely_bytes : point.result_bytes;
  // With no gradients, only the uses of weights are points, and a whole loss may follow a new one.
  const bool may_be_a_loss = streams() && !known && !has_saves;
  rise_.likely_bytes = std::max({known_rise_bytes_, guess_bytes, may_be_a_loss * most_bytes});
  const size_t worst_bytes = is_blind ? SIZE_MAX : known ? known->worst_bytes : 0;  // Rule 4.
  rise_.worst_bytes = std::max(rise_.likely_bytes, std::min(worst_bytes, most_bytes));
}

void Planner::note_move(const Move& move) {
  const auto& [unit, cost, price] = move.candidate;
  if (move.kind == Move::Kind::kBeginWaiting) {
    step_.least_mode = Mode::kWaiting;
  } else if (move.kind == Move::Kind::kDrop) {
    step_.least_mode = std::max(step_.least_mode, Mode::kShort);
    clock_.note_second_run(cost.kind == UnitKind::kRegion ? *cost.rebuild_seconds : 0);
    const bool is_cheap = *price < traits_.copy_cost_share * clock_.seconds_per_byte;
    steps_.note_cheap_drop(is_cheap && point_.phase != Phase::kBackward ? cost.nbytes : 0);
  } else if (move.kind == Move::Kind::kCopy) {
    step_.copied_bytes += cost.nbytes;
    clock_.note_copy(LinkClock::kOut, cost.nbytes);
  } else if (move.kind == Move::Kind::kEvictWeight) {
    clock_.note_copy(LinkClock::kOut, cost.nbytes);
  } else if (
      move.kind == Move::Kind::kFinishOldestCopy || move.kind == Move::Kind::kFinishOldestWeight) {
    clock_.note_wait(move.due_seconds);
  } else if (move.kind == Move::Kind::kFetch) {
    clock_.note_copy(LinkClock::kIn, cost.nbytes);
  }
}

void Planner::end_step(const Peak& peak) {
  learn(peak);
  last_bytes_beside_weights_ = step_.bytes_beside_weights;
  steps_.end_step(clock_.forward_seconds());
}

void Planner::offer(UnitId unit) {
  newest_unit_ = std::max(newest_unit_, unit);
  ranking_.add(unit);
}

// The bound ---------------------------------------------------------------------------------------

size_t Planner::headroom_bytes() const {
  return less_by(step_.aim_bytes, step_.start.base_bytes);
}

size_t Planner::margin_bytes() const {
  return share_of(headroom_bytes(), kMarginShareOfHeadroom) + traits_.noise_bytes;
}

size_t Planner::card_bytes(const Usage& usage) const {
  return less_by(
      share_of(step_.start.capacity_bytes, kReservedShareOfCapacity), usage.stranded_bytes);
}

size_t Planner::target_bytes(const Usage& usage) const {
  const size_t hole_bytes = std::min(
      share_of(steps_.largest_save_bytes(), traits_.holes),
      share_of(step_.start.capacity_bytes, kMostHoleShareOfCapacity));
  return std::min(
      {less_by(step_.aim_bytes, step_.aim_bytes == step_.limit_bytes ? margin_bytes() : 0),
       less_by(card_bytes(usage), hole_bytes),
       steps_.bound_after_failure().value_or(SIZE_MAX)});
}

// By how much plain autograd is forecast to pass the target.
size_t Planner::excess_bytes() const {
  const size_t nbytes = less_by(steps_.plain_peak_bytes(), target_bytes(departed_));
  return nbytes >= share_of(headroom_bytes(), kForecastErrorShareOfHeadroom) ? nbytes : 0;
}

Mode Planner::mode() const {
  const bool may_fit = steps_.steps_seen() > 0 && headroom_bytes() > 0 && excess_bytes() == 0;
  // Should the step turn out larger, what it has not recorded by then takes little of the headroom.
  const bool is_ample =
      steps_.largest_rise_bytes() < share_of(headroom_bytes(), kAmpleShareOfHeadroom);
  return std::max(
      step_.least_mode,
      !may_fit   ? Mode::kShort
      : is_ample ? Mode::kAmple
                 : Mode::kFitting);
}

// With no limit to hold, waiting for each small write or read would only lose time.
bool Planner::is_negligible(size_t moving_bytes) const {
  return headroom_bytes() == 0 && moving_bytes <= traits_.noise_bytes;
}

// Whether checkpointing could run the step, so that it must not be slower than that.
bool Planner::paces_checkpointing() const {
  return step_.has_regions && step_.least_mode < Mode::kWaiting;
}

bool Planner::may_pass_target() const {  // Rule 3.
  return paces_checkpointing() && !step_.start.limit_bytes && !steps_.bound_after_failure();
}

bool Planner::must_act_before(const Usage& usage, size_t more_bytes) const {
  return usage.used_bytes + more_bytes > (may_pass_target() ? usable_bytes() : target_bytes(usage));
}

// The clock may be off, so a copy gets as long again before the device waits for it.
bool Planner::is_overdue(const std::optional<CopyOut>& copy) const {
  return copy && clock_.seconds_until(copy->due_seconds + clock_.copy_seconds(copy->nbytes)) == 0;
}

Planner::Pressure Planner::pressure(const Usage& usage, Demand demand) const {
  const auto with = [&](size_t rise_bytes) {
    return demand.nbytes + std::max(demand.working_bytes, rise_bytes);
  };
  // Checkpointing may not fit beside weights that are managed, so there a guess counts too.
  const bool ignores_guesses = may_pass_target() && !usage.weights.last_here;
  if (must_act_before(usage, with(ignores_guesses ? known_rise_bytes_ : rise_.likely_bytes))) {
    return Pressure::kLikely;
  }
  // What left only when the loss came would leave holes that are too small for its tensors.
  const size_t record_bytes = usage.resident_bytes + usage.leaving_bytes;
  if (traits_.holes > 0 && point_.phase == Phase::kForward && !streams() &&
      step_.start.base_bytes + record_bytes + steps_.loss_bytes() > card_bytes(usage)) {
    return Pressure::kPossible;
  }
  const auto& next = usage.weights.first_away;
  const size_t next_bytes = next && next->uses_ahead < kExpectedWeights ? next->nbytes : 0;
  const size_t staying_bytes = less_by(usage.used_bytes, usage.weights.leaving_bytes);
  return staying_bytes + next_bytes + with(rise_.worst_bytes) > target_bytes(usage)
             ? Pressure::kPossible
             : Pressure::kNone;
}

// Prices ------------------------------------------------------------------------------------------

std::optional<Candidate> Planner::appraise(
    UnitId unit, const Usage& usage, const Units& units) const {
  const auto cost = units.eviction_cost(unit);
  if (!cost) {
    return std::nullopt;
  }
  const size_t other_bytes = steps_.steps_seen() ? steps_.transient_bytes() : headroom_bytes() / 2;
  size_t max_chain_bytes = std::max(
      share_of(less_by(headroom_bytes(), other_bytes), kChainShareOfHeadroom), cost->nbytes);
  if (!traits_.offloads) {
    max_chain_bytes = std::max(
        {max_chain_bytes,
         kChainRecordsWithoutOffloading * steps_.largest_save_bytes(),
         share_of(usage.resident_bytes, kChainShareOfHeadroom)});
  }
  const bool is_held_for_good =
      cost->kind == UnitKind::kRecord && cost->must_wait && newest_unit_ - unit > kPatienceUnits;
  const bool would_not_fit = traits_.offloads && headroom_bytes() > 0 &&
                             cost->rebuild_bytes > less_by(headroom_bytes(), other_bytes);
  if (!cost->rebuild_seconds || is_held_for_good || would_not_fit ||
      cost->chain.nbytes + cost->dependents.nbytes > max_chain_bytes ||
      cost->chain.length + cost->dependents.length > kMaxChainLength) {
    return Candidate{unit, *cost};
  }
  const double seconds = *cost->rebuild_seconds + clock_.copy_seconds(cost->refetched_bytes);
  return Candidate{unit, *cost, seconds / double(std::max<size_t>(cost->nbytes, 1))};
}

std::optional<Candidate> Planner::cheapest(
    const Usage& usage, const Units& units, Pressure level) const {
  return ranking_.first(
      Ranking::kToDrop,
      [&](UnitId unit) { return appraise(unit, usage, units); },
      [&](const Candidate& candidate) {
        const EvictionCost& cost = candidate.cost;
        const bool is_spared =
            cost.kind == UnitKind::kReturned ||  // Rule 1.
            (paces_checkpointing() && cost.kind == UnitKind::kRecord && cost.region_bytes == 0);
        return !cost.must_wait && !(cost.is_arriving && is_negligible(cost.nbytes)) &&
               (level == Pressure::kLikely || !is_spared);
      });
}

// Moves -------------------------------------------------------------------------------------------

Move Planner::next_move(const Usage& usage, const Units& units, Demand demand) const {
  if (is_overdue(usage.oldest_copy)) {
    return {Move::Kind::kFinishOldestCopy, {}, usage.oldest_copy->due_seconds};
  }
  const Pressure level = pressure(usage, demand);
  if (const auto& copy = usage.weights.oldest_copy;
      copy && (is_overdue(copy) || level == Pressure::kLikely)) {
    return {Move::Kind::kFinishOldestWeight, {}, copy->due_seconds};
  }
  const bool will_not_fit = !(streams() && step_.has_regions) &&
                            step_.copied_bytes + steps_.cheap_bytes() < excess_bytes();
  const bool wants_to_copy = traits_.offloads && point_.phase == Phase::kForward &&
                             (step_.least_mode == Mode::kWaiting || will_not_fit);
  if (traits_.offloads && clock_.seconds_per_byte == 0 &&
      (wants_to_copy || streams() || level != Pressure::kNone)) {
    return {Move::Kind::kMeasureLink};
  }
  const Move move = level == Pressure::kNone ? Move{} : relieve(usage, units, level);
  const size_t wanted_bytes = usage.used_bytes + demand.nbytes;
  if (move.kind == Move::Kind::kStuck && usage.weights.last_here &&  // Rule 9.
      (streams() || point_.phase != Phase::kBackward ||
       wanted_bytes + rise_.likely_bytes > usable_bytes() ||
       wanted_bytes + std::max(known_rise_bytes_, demand.working_bytes) > target_bytes(usage))) {
    return evict_weight(*usage.weights.last_here);
  }
  return move.kind == Move::Kind::kNone && wants_to_copy ? copy_early(usage, units) : move;
}

Move Planner::copy_dearest(const Usage& usage, const Units& units, bool is_needed) const {
  const int64_t steps = steps_.steps_seen();
  const bool may_pin =
      is_needed || step_.least_mode == Mode::kWaiting ||  // Rule 6.
      (steps > 0 && (!step_.has_regions || steps % kRememberedSteps < kPinningSteps));
  const auto candidate = ranking_.first(
      Ranking::kToCopy,
      [&](UnitId unit) { return appraise(unit, usage, units); },
      [](const Candidate&) { return true; });
  if (!traits_.offloads || !candidate || (!may_pin && candidate->cost.must_pin)) {
    return {};
  }
  return {
      Move::Kind::kCopy, *candidate, clock_.due_seconds(LinkClock::kOut, candidate->cost.nbytes)};
}

Move Planner::evict_weight(const Weights::One& weight) const {
  const size_t copied_bytes = weight.is_clean ? 0 : weight.nbytes;
  return {
      Move::Kind::kEvictWeight,
      {0, {UnitKind::kReturned, copied_bytes}},
      clock_.due_seconds(LinkClock::kOut, copied_bytes)};
}

Move Planner::relieve(const Usage& usage, const Units& units, Pressure level) const {
  const auto to_drop = cheapest(usage, units, level);
  const auto& weight = usage.weights.last_here;
  if (streams() && weight && weight->uses_ahead >= kExpectedWeights &&  // Rule 9.
      (!to_drop || *to_drop->price > clock_.seconds_per_byte)) {
    return evict_weight(*weight);
  }
  const bool is_needed = !to_drop && level == Pressure::kLikely;  // Rule 2.
  // How long a copy of this size is worth waiting for.
  const auto worth_seconds = [&](size_t nbytes) -> double {
    if (!to_drop || to_drop->cost.kind == UnitKind::kOpenRegion) {
      return is_needed ? INFINITY : 0;
    }
    // A small unit is dear for each byte, but dropping it may still be all that checkpointing does.
    return *to_drop->price *
           double(paces_checkpointing() ? std::min(nbytes, to_drop->cost.nbytes) : nbytes);
  };
  const auto& oldest = usage.oldest_copy;
  const bool can_finish =
      oldest && (!is_negligible(usage.leaving_bytes) || usage.copy_count >= traits_.window.count);
  const double wait_seconds = can_finish ? clock_.seconds_until(oldest->due_seconds) : INFINITY;
  if (is_needed && wait_seconds > 0 && step_.least_mode < Mode::kWaiting) {
    return {Move::Kind::kBeginWaiting};
  }
  if (can_finish && wait_seconds <= worth_seconds(oldest->nbytes)) {
    return {Move::Kind::kFinishOldestCopy, {}, oldest->due_seconds};
  }
  if (worth_seconds(1) > clock_.copy_seconds(1)) {
    const Move copy = copy_dearest(usage, units, is_needed);
    const size_t nbytes = copy.candidate.cost.nbytes;
    if (copy.kind == Move::Kind::kCopy && clock_.copy_seconds(nbytes) <= worth_seconds(nbytes)) {
      return copy;
    }
  }
  return to_drop ? Move{Move::Kind::kDrop, *to_drop}
                 : Move{is_needed ? Move::Kind::kStuck : Move::Kind::kNone};
}

Move Planner::copy_early(const Usage& usage, const Units& units) const {  // Rule 5.
  const double busy_seconds = clock_.seconds_until(clock_.due_seconds(LinkClock::kOut, 0));
  if ((usage.oldest_copy && busy_seconds > clock_.longest_op_seconds()) ||
      !traits_.window.admits(usage.copy_count + 1, usage.leaving_bytes)) {
    return {};
  }
  const Move copy = copy_dearest(usage, units, /*is_needed=*/false);
  const auto& [unit, cost, price] = copy.candidate;
  const bool is_waiting = step_.least_mode == Mode::kWaiting;
  const bool is_hidden =
      copy.due_seconds <= steps_.forward_seconds() &&
      (price || share_of(cost.region_bytes, kRegionsOfHeadroomToOffloadOne) <= headroom_bytes());
  const double lost_share = is_waiting ? 1 : traits_.copy_cost_share;
  return (is_waiting || is_hidden) &&
                 price.value_or(INFINITY) >= lost_share * clock_.seconds_per_byte
             ? copy
             : Move{};
}

bool Planner::is_time_for(const Fetch& fetch) const {  // Rule 7.
  const double link_seconds =
      clock_.seconds_until(clock_.due_seconds(LinkClock::kIn, fetch.away_bytes));
  return traits_.window.admits(fetch.arriving_count + 1, fetch.arriving_bytes + fetch.nbytes) &&
         (fetch.is_expected || fetch.seconds_ahead <= link_seconds + clock_.longest_op_seconds());
}

Move Planner::move_for(const Fetch& fetch, const Usage& usage, const Units& units) const {
  const Move start{Move::Kind::kFetch, {0, {UnitKind::kReturned, fetch.nbytes}}};
  const size_t temporary_bytes = less_by(
      usage.used_bytes, usage.resident_bytes + usage.leaving_bytes + usage.weights.resident_bytes);
  const size_t more_temporary_bytes =
      fetch.is_expected ? 0 : less_by(temporary_bytes_.get(), temporary_bytes);
  const size_t needed_bytes =
      fetch.nbytes + fetch.rise_bytes + std::max(rise_.likely_bytes, more_temporary_bytes);
  if (is_negligible(fetch.arriving_bytes + fetch.nbytes) ||
      usage.used_bytes + needed_bytes <= target_bytes(usage)) {
    return start;
  }
  const double link_seconds =
      clock_.seconds_until(clock_.due_seconds(LinkClock::kIn, fetch.nbytes));
  if (!fetch.is_expected && link_seconds < clock_.backward_pace() * fetch.seconds_ahead) {
    return {};
  }
  const auto to_drop = step_.least_mode == Mode::kWaiting
                           ? std::nullopt
                           : cheapest(usage, units, Pressure::kPossible);
  if (to_drop && *to_drop->price <= clock_.seconds_per_byte) {
    return {Move::Kind::kDrop, *to_drop};
  }
  return must_act_before(usage, needed_bytes) ? Move{} : start;
}

Move Planner::move_for_weights(const Usage& usage) const {  // Rule 10.
  const auto &next = usage.weights.first_away, &last = usage.weights.last_here;
  // One that has to be copied home would hold up the step's peak if it left only then.
  const size_t staying_bytes = usage.weights.resident_bytes - usage.weights.leaving_bytes;
  if (streams() && last && !last->is_in_this_pass && !last->is_clean &&
      staying_bytes + last_bytes_beside_weights_ > target_bytes(usage)) {
    return evict_weight(*last);
  }
  if (!next) {
    return {};
  }
  const bool is_expected = next->uses_ahead < kExpectedWeights;
  const size_t beside_bytes = less_by(usage.used_bytes, usage.weights.resident_bytes);
  const size_t rise_bytes =
      is_expected ? rise_.likely_bytes
                  : std::max(rise_.worst_bytes, less_by(bytes_beside_weights_.get(), beside_bytes));
  const size_t missing_bytes =
      less_by(usage.used_bytes + rise_bytes + next->nbytes, target_bytes(usage));
  if (missing_bytes == 0) {
    return fetch_weight(next->nbytes);
  }
  // All that the pass is done with will have to go, and the link out is idle meanwhile.
  if (last && usage.weights.leaving_bytes < usage.weights.away_bytes + missing_bytes &&
      (!last->is_in_this_pass || (is_expected && last->uses_ahead > next->uses_ahead &&
                                  usage.weights.leaving_bytes < missing_bytes))) {
    return evict_weight(*last);
  }
  const auto& copy = usage.weights.oldest_copy;
  return copy && is_expected ? Move{Move::Kind::kFinishOldestWeight, {}, copy->due_seconds}
                             : Move{};
}

Move Planner::move_for_use(const Usage& usage, size_t nbytes, size_t other_bytes) const {
  const size_t wanted_bytes = usage.used_bytes + nbytes + other_bytes;
  if (const auto& copy = usage.weights.oldest_copy; copy && wanted_bytes > target_bytes(usage)) {
    return {Move::Kind::kFinishOldestWeight, {}, copy->due_seconds};
  }
  if (usage.weights.last_here && wanted_bytes > target_bytes(usage)) {
    return evict_weight(*usage.weights.last_here);
  }
  return wanted_bytes > usable_bytes() ? Move{} : fetch_weight(nbytes);
}

Move Planner::fetch_weight(size_t nbytes) const {
  const Candidate weight{0, {UnitKind::kReturned, nbytes}};
  return {Move::Kind::kFetch, weight, clock_.due_seconds(LinkClock::kIn, nbytes)};
}

}  // namespace tse::plan
