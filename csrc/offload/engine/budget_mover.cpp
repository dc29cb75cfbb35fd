#include "budget_mover.h"

#include <c10/util/ScopeExit.h>

#include "offload/base/streams.h"
#include "offload/cpu/arena.h"
#include "offload/rebuild/recorder.h"
#include "offload/torch/hooks.h"
#include "offload/torch/nodes.h"

namespace tse::offload {
namespace {

using MoveKind = plan::Move::Kind;

// Backward looks this many reads ahead for what to prefetch. That is several layers, and bounds the
// host's work at each read.
constexpr size_t kLookaheadUses = 1024;

size_t dense_bytes(c10::ArrayRef<c10::IValue> values) {
  size_t nbytes = 0;
  for_each_tensor(values, [&](const at::Tensor& tensor) {
    nbytes += is_plain_dense(tensor) && !is_parameter(tensor) ? tensor.nbytes() : 0;
  });
  return nbytes;
}

std::shared_ptr<Region> kept_region_of(const Record& record) {
  const auto* lineage = record.attached<Lineage>();
  const auto region = lineage ? lineage->region() : nullptr;
  return region && region->is_kept() ? region : nullptr;
}

plan::Traits traits_of(c10::Device device, const Tier* tier) {
  plan::Traits traits = device.is_cpu() ? plan::kCpu : plan::kAccelerator;
  traits.offloads = tier != nullptr;
  // What is in flight on an accelerator is bounded by the link's clock instead.
  traits.window = tier && device.is_cpu() ? tier->window : Window{};
  return traits;
}

}  // namespace

BudgetMover::BudgetMover(Parts parts, const PySetup& setup)
    : Mover(std::move(parts)),
      limit_(setup.limit_on(ledger->device)),
      recomputes_(setup.recomputes),
      min_bytes_(setup.min_bytes),
      planner_(traits_of(ledger->device, tier.get())),
      weights_(journal),
      costs_(ledger->device) {}

void BudgetMover::begin_block() {
  // A library may try again after an allocation has failed, but then its step has gone on to end.
  if (step_is_open_ && (gauge_.read(), gauge_.failures() > failures_before_step_)) {
    planner_.note_failure();
    step_is_open_ = false;
  }
  Mover::begin_block();
}

void BudgetMover::manage(std::vector<std::shared_ptr<Weight>> weights) {
  if (weights.empty() && weights_.is_empty()) {
    return;
  }
  weights_.stop_watching();
  weights_.manage(std::move(weights));
  if (step_is_open_) {
    weights_.begin_forward();
    watch_weights_if_needed();
  }
  open_step();  // A pass with no gradients would make no save to open it.
}

void BudgetMover::watch_weights_if_needed() {
  if (!weights_.is_empty() && (weights_.must_stream() || planner_.mode() > plan::Mode::kAmple)) {
    weights_.watch();
  }
}

void BudgetMover::end_pass() {
  weights_.end_step(planner_.had_to_wait());
  Mover::end_pass();
}

std::optional<Terms> BudgetMover::on_step_begun() {
  outbox_.finish_done();
  if (!weights_.is_empty()) {
    weights_.begin_forward();
    gauge_.restart();
  }
  costs_.begin_step();
  const size_t used_bytes = gauge_.used_bytes();
  const auto [limit, capacity] = limit_.begin_step(used_bytes);
  const size_t saved_bytes = ledger->bytes(State::kIdle) + outbox_.nbytes();
  const auto streamed_bytes =
      weights_.must_stream() ? std::optional(weights_.facts().resident_bytes) : std::nullopt;
  planner_.begin_step({limit, capacity, plan::less_by(used_bytes, saved_bytes), streamed_bytes});
  watch_weights_if_needed();
  planner_.note_link(tier ? tier->seconds_per_byte() : 0);
  planner_.depart(usage());
  offer_units(/*all=*/true);
  failures_before_step_ = gauge_.failures();
  if (ledger->saves().empty()) {
    streams_.clear();
  }
  return Terms{planner_.limit_bytes(), capacity, tier != nullptr, recomputes_};
}

void BudgetMover::on_step_ended(const plan::Peak& peak) {
  const auto& step = journal->last_step();
  if (!step) {
    return;
  }
  planner_.end_step(peak);
  const size_t limit_bytes = planner_.limit_bytes();
  if (step->certain_peak_bytes > limit_bytes && limit_bytes > 0 &&
      limit_.is_worth_a_warning(step->certain_peak_bytes, limit_bytes)) {
    limit_.warn_of_miss(describe_step(ledger->device, *step));
  }
}

void BudgetMover::note_stream() {
  if (!ledger->device.is_cpu()) {
    const c10::Stream stream = current_stream(ledger->device);
    if (std::find(streams_.begin(), streams_.end(), stream) == streams_.end()) {
      streams_.push_back(stream);
    }
  }
}

void BudgetMover::note_save(Record* record, size_t nbytes) {
  Mover::note_save(record, nbytes);
  if (compat::backward_pass_id() < 0) {
    planner_.note_save(nbytes);
  }
  if (record != nullptr) {
    note_stream();
    Lineage::note_save(*record);
    Lineage::link(*record, planner_.mode() >= plan::Mode::kShort);
  }
}

void BudgetMover::note_region(const std::shared_ptr<Region>& region) {
  open_step();
  planner_.note_region();
  journal->note_region(planner_.keeps_regions());
  if (!planner_.keeps_regions()) {
    return region->drop();
  }
  regions_.emplace(region->number, region);
  planner_.offer(region->number);
}

void BudgetMover::note_op(OpCall& call) {
  const bool is_forward = compat::backward_pass_id() < 0;
  if (is_forward) {
    open_step();
    watch_weights_if_needed();  // No call is running now.
  }
  const double seconds = costs_.stop(call);
  planner_.note_op(seconds);
  note_stream();
  if (call.op && recomputes_ && compat::kHasWriteBarrier && planner_.records_ops()) {
    record_op(
        call,
        {std::min(min_bytes_, kNeverCopiedBytes),
         frees_before_ == WriteWatch::frees(),
         planner_.mode() >= plan::Mode::kShort,
         seconds,
         draw_counts_});
  }
  // An opaque call does not show its results.
  const size_t nbytes = dense_bytes(call.op ? call.outputs : c10::ArrayRef(call.inputs));
  gauge_.note_results(call.op && call.op->written_arguments.empty() ? nbytes : 0);
  decide({is_forward ? Phase::kForward : Phase::kBackward, call.kind(), nbytes});
  costs_.start();
}

void BudgetMover::note_use(const WeightUse& use, bool is_backward) {
  if (!is_backward) {
    open_step();
  }
  if (!weights_.is_watching()) {
    return;
  }
  // A replay is no part of the schedule. It has claimed records, so only weights can make room.
  const bool is_replay = OwnOps::are_running();
  if (!is_replay) {
    wanted_weight_bytes_ = weights_.note_use(use, is_backward);
    const auto forgets_them = c10::make_scope_exit([&] { wanted_weight_bytes_ = 0; });
    const Phase phase = is_backward ? Phase::kBackward : Phase::kForward;
    decide({phase, ~use.weights[0]->nbytes, use.input_bytes, use.result_bytes});
  }
  for (const auto& weight : use.weights) {
    fetch_for_use(*weight, is_replay ? rebuild_bytes_ : use.result_bytes);
  }
  // A copy waits for the stream that starts it, so these start before that waits for its own.
  if (!is_replay) {
    prefetch_weights();
  }
  for (const auto& weight : use.weights) {
    planner_.note_wait(weights_.take_up(*weight));
  }
  depart();
  costs_.start();
}

void BudgetMover::fetch_for_use(Weight& weight, size_t other_bytes) {
  while (weights_.can_fetch(weight)) {
    const plan::Move move = planner_.move_for_use(usage(), weight.nbytes, other_bytes);
    make(move);
    if (move.kind == MoveKind::kNone) {
      return;
    }
    if (move.kind == MoveKind::kFetch) {
      weights_.fetch(weight, move.due_seconds);
    }
  }
}

void BudgetMover::prefetch_weights() {
  for (plan::Move move; (move = planner_.move_for_weights(usage())).kind != MoveKind::kNone;) {
    const auto weight = weights_.first_away();
    make(move);
    if (move.kind == MoveKind::kFetch) {
      weights_.fetch(*weight, move.due_seconds);
    }
  }
}

void BudgetMover::advance(const std::shared_ptr<Schedule>& schedule, size_t place) {
  schedule_ = schedule;
  schedule->advance_to(place, planner_.expected_nodes());
  planner_.note_backward_at(schedule->forward_seconds());
}

// Where memory is shortest, the sources must not stay beside what the node is about to make.
void BudgetMover::after_rebuild(Schedule& schedule, const Records& sources) {
  if (!tier) {
    return;  // They could only be dropped, and each link of a chain would rebuild them all again.
  }
  for (const auto& source : sources) {
    schedule.end_use(*source);
  }
  if (planner_.mode() == plan::Mode::kWaiting) {
    ledger->collect(sources.size());
    balance(Phase::kBackward, {});
  }
}

bool BudgetMover::on_arrival(const plan::DecisionPoint& point, const Journal::Reading& now) {
  planner_.arrive(point, now.usage, now.peak);
  constexpr size_t kMaxUnoffered = 1 << 14;
  is_at_rest_ = planner_.is_at_ease(now.usage) && wanted_weight_bytes_ == 0 &&
                ledger->bytes(State::kAway) + ledger->bytes(State::kDropped) == 0;
  return !is_at_rest_ || point.phase == Phase::kBetween ||
         ledger->evictable().size() > kMaxUnoffered;
}

void BudgetMover::balance(Phase phase, const Records& wanted) {
  if (!step_is_open_ && phase != Phase::kBackward && ledger->idle().empty()) {
    return;
  }
  if (ledger->device.is_cpu()) {
    outbox_.finish_done();
  }
  plan::Demand demand{wanted_weight_bytes_};
  for (const auto& record : with_sources(wanted)) {
    if (record->state() == State::kDropped) {
      const size_t working_bytes = record->rebuilder()->working_bytes() - record->nbytes;
      demand.working_bytes = std::max(demand.working_bytes, working_bytes);
    }
    if (record->state() == State::kDropped || record->state() == State::kAway) {
      demand.nbytes += record->nbytes;
    }
  }
  rebuild_bytes_ = demand.nbytes + demand.working_bytes;
  plan::Move move;
  do {
    offer_units(/*all=*/false);
    make(move = planner_.next_move(usage(), *this, demand));
  } while (move.kind != MoveKind::kNone && move.kind != MoveKind::kStuck);
  if (phase == Phase::kBetween && ledger->is_empty()) {
    weights_.finish_copies();  // No backward pass may come to do so.
  }
  if (ledger->device.is_cpu() && planner_.limit_bytes() > 0) {
    // The arena's free pages are resident too.
    const size_t free_bytes = plan::less_by(planner_.limit_bytes(), gauge_.used_bytes());
    if (arena::stats().cached_bytes > free_bytes) {
      arena::trim(free_bytes);
    }
  }
}

bool BudgetMover::admits(const Schedule& schedule, size_t place, plan::Fetch fetch) {
  while (planner_.is_time_for(fetch)) {
    const auto rise_bytes = schedule.rise_before(place, kLookaheadUses);
    if (!rise_bytes) {
      break;
    }
    fetch.rise_bytes = *rise_bytes;
    offer_units(/*all=*/false);
    const plan::Move move = planner_.move_for(fetch, usage(), *this);
    make(move);
    if (move.kind == MoveKind::kNone || move.kind == MoveKind::kFetch) {
      return move.kind == MoveKind::kFetch;
    }
  }
  return false;
}

void BudgetMover::offer_region_of(plan::UnitId unit) {
  const Record* record = regions_.empty() ? nullptr : ledger->evictable_record(unit);
  if (const auto region = record ? kept_region_of(*record) : nullptr) {
    planner_.offer(region->number);
  }
}

void BudgetMover::offer_units(bool all) {
  // The planner hears of no unit's end, so in a step that never ends its lists must be made anew.
  constexpr size_t kSlack = 1 << 12;
  const size_t count = ledger->idle().size() + ledger->arriving().size() + regions_.size();
  if (all || planner_.remembered_units() > 8 * count + kSlack) {
    planner_.forget_units();
    for (auto entry = regions_.begin(); entry != regions_.end();) {
      planner_.offer(entry->first);
      entry = entry->second.expired() ? regions_.erase(entry) : std::next(entry);
    }
    for (const auto* records : {&ledger->idle(), &ledger->arriving()}) {
      for (const auto& [number, record] : *records) {
        planner_.offer(number);
      }
    }
  } else {
    for (const int64_t number : ledger->evictable()) {
      planner_.offer(number);
      offer_region_of(number);
    }
  }
  ledger->forget_evictable();
}

std::shared_ptr<Unit> BudgetMover::unit_numbered(plan::UnitId unit) const {
  if (Record* record = ledger->evictable_record(unit)) {
    return record->need.is_expected() ? nullptr
                                      : std::make_shared<Replay>(record->shared_from_this());
  }
  const auto region = regions_.find(unit);
  return region == regions_.end() ? nullptr : region->second.lock();
}

std::optional<plan::EvictionCost> BudgetMover::eviction_cost(plan::UnitId unit) const {
  const auto found = unit_numbered(unit);
  auto cost = found ? found->eviction_cost() : std::nullopt;
  if (const Record* record = cost ? ledger->evictable_record(unit) : nullptr) {
    const auto region = kept_region_of(*record);
    cost->region_bytes = region ? region->nbytes() : 0;
    cost->must_pin = tier && tier->must_pin(record->nbytes);
  }
  return cost;
}

void BudgetMover::make(const plan::Move& move) {
  planner_.note_move(move);
  if (move.kind != MoveKind::kNone && move.kind != MoveKind::kStuck) {
    costs_.note_disturbance();
  }
  switch (move.kind) {
    case MoveKind::kNone:
    case MoveKind::kFetch:  // Whoever asked starts it.
      return;
    case MoveKind::kStuck:
      return tier ? void() : Journal::note_stuck(*ledger);
    case MoveKind::kMeasureLink:
      return planner_.note_link(tier->measure(gauge_.used_bytes()));
    case MoveKind::kBeginWaiting:
      if (const auto schedule = schedule_.lock()) {
        schedule->advance_to(0, planner_.expected_nodes());
      }
      return;
    case MoveKind::kFinishOldestCopy:
      return outbox_.finish_oldest();
    case MoveKind::kCopy:
      return send_away(
          *ledger->idle().at(move.candidate.unit)->shared_from_this(), move.due_seconds);
    case MoveKind::kDrop:
      return drop(move.candidate.unit);
    case MoveKind::kEvictWeight:
      return weights_.evict_last(move.due_seconds);
    case MoveKind::kFinishOldestWeight:
      return weights_.finish_oldest_copy();
  }
}

void BudgetMover::drop(plan::UnitId number) {
  // Plain autograd would have kept the memory from its stream's next allocation, while others use
  // it.
  for (const c10::Stream& waiter : streams_) {
    for (const c10::Stream& other : streams_) {
      wait_for_stream(waiter, other);
    }
  }
  if (const auto unit = unit_numbered(number); unit && unit->eviction_cost()) {
    offer_region_of(number);
    unit->drop();
  }
}

}  // namespace tse::offload
