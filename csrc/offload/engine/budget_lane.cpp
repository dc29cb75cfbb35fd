#include "budget_lane.h"

#include "compaction.h"
#include "offload/base/python_calls.h"
#include "offload/base/streams.h"
#include "offload/cpu/arena.h"
#include "offload/rebuild/recorder.h"

namespace tse::offload {
namespace {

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

}  // namespace

BudgetLane::BudgetLane(Parts parts, py::object keeper, bool recomputes, size_t min_bytes)
    : Lane(std::move(parts)),
      keeper_(std::move(keeper)),
      recomputes_(recomputes),
      small_bytes_(std::min(min_bytes, plan::kNeverCopiedBytes)),
      planner_(
          {tier != nullptr,
           !ledger->device.is_cpu(),
           tier && ledger->device.is_cpu() ? tier->window.nbytes : SIZE_MAX}),
      costs_(ledger->device) {}

void BudgetLane::begin_block() {
  // A library may try again after an allocation has failed, but then its step has gone on to end.
  if (step_is_open_ && (gauge_.read(), gauge_.failures() > failures_before_step_)) {
    planner_.note_failure();
    step_is_open_ = false;
  }
  Lane::begin_block();
}

std::optional<Terms> BudgetLane::on_step_begun() {
  outbox_.finish_done();
  costs_.begin_step();
  const size_t used_bytes = gauge_.used_bytes();
  const auto [limit, capacity] = keeper_.attr(interned("begin_step"))(used_bytes)
                                     .cast<std::pair<std::optional<size_t>, size_t>>();
  const bool follows_first_update = keeper_.attr(interned("follows_first_update"))().cast<bool>();
  const size_t saved_bytes = ledger->bytes(State::kIdle) + outbox_.nbytes();
  planner_.begin_step(
      {limit, capacity, used_bytes - std::min(used_bytes, saved_bytes), follows_first_update});
  planner_.note_link(tier ? tier->seconds_per_byte() : 0);
  planner_.depart(level());
  offer_units(/*all=*/true);
  failures_before_step_ = gauge_.failures();
  if (ledger->saves().empty()) {
    streams_.clear();
  }
  return Terms{planner_.limit_bytes(), capacity, tier != nullptr, recomputes_};
}

void BudgetLane::on_step_ended(const plan::Peak& peak) {
  const auto& step = journal->last_step();
  if (!step) {
    return;
  }
  planner_.end_step(peak);
  const size_t limit_bytes = planner_.limit_bytes();
  if (step->certain_peak_bytes > limit_bytes && limit_bytes > 0 &&
      keeper_.attr(interned("is_worth_a_warning"))(step->certain_peak_bytes, limit_bytes)
          .cast<bool>()) {
    keeper_.attr(interned("warn_of_miss"))(describe_step(ledger->device, *step));
  }
}

void BudgetLane::release_cache() {
  keeper_.attr(interned("release_cache"))();
}

void BudgetLane::note_stream() {
  if (!ledger->device.is_cpu()) {
    const c10::Stream stream = current_stream(ledger->device);
    if (std::find(streams_.begin(), streams_.end(), stream) == streams_.end()) {
      streams_.push_back(stream);
    }
  }
}

void BudgetLane::note_save(Record* record, size_t nbytes) {
  Lane::note_save(record, nbytes);
  if (compat::backward_pass_id() < 0) {
    planner_.note_save(nbytes);
  }
  if (record != nullptr) {
    note_stream();
    Lineage::note_save(*record);
    Lineage::link(*record, !planner_.expects_to_fit());
  }
}

void BudgetLane::note_region(const std::shared_ptr<Region>& region) {
  open_step();
  planner_.note_region();
  journal->note_region();
  if (planner_.drops_regions_at_once()) {
    return region->drop();
  }
  regions_.emplace(region->number, region);
  planner_.offer(region->number);
}

void BudgetLane::note_op(OpCall& call) {
  const bool is_forward = compat::backward_pass_id() < 0;
  if (is_forward) {
    open_step();
  }
  const double seconds = costs_.stop(call);
  planner_.note_op(seconds);
  note_stream();
  if (call.op && recomputes_ && compat::kHasWriteBarrier && planner_.records_ops()) {
    record_op(
        call,
        {small_bytes_,
         frees_before_ == WriteWatch::frees(),
         !planner_.expects_to_fit(),
         seconds,
         draw_counts_});
  }
  // An opaque call does not show its results.
  const size_t nbytes = dense_bytes(call.op ? call.outputs : c10::ArrayRef(call.inputs));
  decide({is_forward ? Phase::kForward : Phase::kBackward, call.kind(), nbytes});
  costs_.start();
}

void BudgetLane::advance(const std::shared_ptr<Prefetcher>& prefetcher, size_t place) {
  prefetcher_ = prefetcher;
  prefetcher->advance_to(place, planner_.expected_nodes());
  planner_.note_backward_at(prefetcher->forward_seconds(), compat::gradient_sizes(ledger->device));
}

void BudgetLane::on_arrival(const plan::Site& site, const plan::Peak& peak) {
  planner_.arrive(site, level(), peak);
}

void BudgetLane::on_departure(const plan::Level& now) {
  planner_.depart(now);
}

void BudgetLane::balance(Phase phase, const Records& wanted) {
  if (!step_is_open_ && phase != Phase::kBackward && ledger->idle().empty()) {
    return;
  }
  if (ledger->device.is_cpu()) {
    outbox_.finish_done();
  }
  plan::Sizes wanted_sizes;
  size_t working_bytes = 0;
  for (const auto& record : with_sources(wanted)) {
    if (record->state() == State::kDropped) {
      working_bytes =
          std::max(working_bytes, record->rebuilder()->working_bytes() - record->nbytes);
    }
    if (record->state() == State::kDropped || record->state() == State::kAway) {
      wanted_sizes.push_back(record->nbytes);
    }
  }
  make_moves(wanted_sizes, working_bytes);
  if (ledger->device.is_cpu() && planner_.limit_bytes() > 0) {
    // The arena's free pages are resident too.
    const size_t room =
        planner_.limit_bytes() - std::min(planner_.limit_bytes(), gauge_.used_bytes());
    if (arena::stats().cached_bytes > room) {
      arena::trim(room);
    }
  }
}

void BudgetLane::make_moves(const plan::Sizes& wanted, size_t working_bytes) {
  for (;;) {
    offer_units(/*all=*/false);
    const size_t expected_nodes = planner_.expected_nodes();
    const plan::Move move = planner_.next_move(level(), *this, wanted, working_bytes);
    const auto prefetcher =
        planner_.expected_nodes() < expected_nodes ? prefetcher_.lock() : nullptr;
    if (move.kind != plan::Move::Kind::kDone) {
      make(move);
    } else if (!prefetcher) {
      break;
    }
    if (prefetcher) {
      prefetcher->advance_to(0, planner_.expected_nodes());
    }
  }
  if (!tier && planner_.is_stuck()) {
    Journal::note_stuck(*ledger);
  }
}

size_t BudgetLane::spare_bytes() {
  open_step();
  decide({Phase::kForward, uint64_t(this)});
  make_moves({}, planner_.bytes_to_make_spare());
  depart();
  return planner_.spare_bytes(level());
}

bool BudgetLane::admits(const Prefetcher& prefetcher, const Prefetcher::Request& request) {
  if (ledger->device.is_cpu() && request.arriving_count >= tier->window.count) {
    return false;
  }
  plan::Fetch fetch{
      request.nbytes,
      ledger->bytes(State::kAway),
      request.arriving_bytes,
      0,
      request.seconds_ahead,
      request.is_expected};
  while (planner_.is_time_for(fetch)) {
    const auto rise_bytes = prefetcher.rise_before(request.place, plan::kLookaheadUses);
    if (!rise_bytes) {
      break;
    }
    fetch.rise_bytes = *rise_bytes;
    offer_units(/*all=*/false);
    const plan::Move move = planner_.before_fetch(level(), *this, fetch);
    if (move.kind == plan::Move::Kind::kDone || move.kind == plan::Move::Kind::kFetch) {
      return move.kind == plan::Move::Kind::kFetch;
    }
    make(move);
  }
  return false;
}

void BudgetLane::offer_region_of(plan::UnitId unit) {
  const Record* record = regions_.empty() ? nullptr : ledger->evictable_record(unit);
  if (const auto region = record ? kept_region_of(*record) : nullptr) {
    planner_.offer(region->number);
  }
}

void BudgetLane::offer_units(bool all) {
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

std::shared_ptr<Unit> BudgetLane::unit_numbered(plan::UnitId unit) const {
  if (Record* record = ledger->evictable_record(unit)) {
    return record->need.is_expected() ? nullptr
                                      : std::make_shared<Replay>(record->shared_from_this());
  }
  const auto region = regions_.find(unit);
  return region == regions_.end() ? nullptr : region->second.lock();
}

std::optional<plan::Quote> BudgetLane::quote(plan::UnitId unit) {
  const auto found = unit_numbered(unit);
  auto quote = found ? found->quote() : std::nullopt;
  if (const Record* record = quote ? ledger->evictable_record(unit) : nullptr) {
    const auto region = kept_region_of(*record);
    quote->region_bytes = region ? region->nbytes() : 0;
  }
  return quote;
}

size_t BudgetLane::widest_gradient_bytes() {
  return compat::widest_gradient_bytes(
      ledger->device, plan::kNodesBetweenReads, [&](const compat::NodeKey& node) {
        return ledger->saves().count(node) == 0;
      });
}

std::vector<plan::Segment> BudgetLane::segments() {
  // A block that moves loses what `record_stream` has said of it.
  if (streams_.size() != 1 || streams_[0] != current_stream(ledger->device)) {
    return {};
  }
  return segments_of(*ledger, keeper_.attr(interned("segments"))());
}

void BudgetLane::make(const plan::Move& move) {
  costs_.note_disturbance();
  if (move.kind == plan::Move::Kind::kReleaseCache) {
    return release_cache();
  }
  if (move.kind == plan::Move::Kind::kClear) {
    release_cache();  // Or the records would split the segments that are whole.
    return gauge_.unseen([&] { clear_stretch(*ledger, move.stretch); });
  }
  if (move.kind == plan::Move::Kind::kFinishOldestCopy) {
    return outbox_.finish_oldest();
  }
  if (move.kind == plan::Move::Kind::kCopy) {
    const auto record = ledger->idle().at(move.unit)->shared_from_this();
    const Window window{SIZE_MAX, ledger->device.is_cpu() ? tier->window.count : SIZE_MAX};
    outbox_.make_room(window, record->nbytes, /*wait=*/true);
    return send_away(*record, move.due_seconds);
  }
  // Plain autograd would have kept the memory from its stream's next allocation, while others use
  // it.
  for (const c10::Stream& waiter : streams_) {
    for (const c10::Stream& other : streams_) {
      wait_for_stream(waiter, other);
    }
  }
  if (const auto unit = unit_numbered(move.unit); unit && unit->quote()) {
    offer_region_of(move.unit);
    unit->drop();
  }
}

}  // namespace tse::offload
