#include "budget_lane.h"

#include <cmath>

#include "offload/base/python_calls.h"
#include "offload/base/streams.h"
#include "offload/memory/arena.h"
#include "offload/rebuild/recorder.h"

namespace tse::offload {
namespace {

constexpr int kNeverDropped = INT_MAX;
// A record waits for others to let go of its sources. If this many newer records come first, the
// user is taken to be holding one for good.
constexpr int64_t kPatienceRecords = 64;

// Prices within a fifth of each other count as one, so that the oldest of such records goes first.
int rank_of(double seconds_per_byte) {
  return int(std::floor(4 * std::log2(std::max(seconds_per_byte, 1e-30))));
}

}  // namespace

BudgetLane::BudgetLane(
    std::shared_ptr<Ledger> records,
    std::shared_ptr<Tier> place,
    Gauge gauge,
    py::object planner,
    size_t min_bytes)
    : Lane(std::move(records), std::move(place), std::move(gauge)),
      planner_(std::move(planner)),
      recomputes_(planner_.attr(interned("recompute")).cast<bool>()),
      small_bytes_(std::min<size_t>(min_bytes, 64 << 10)),
      costs_(ledger->device) {}

void BudgetLane::on_step_begun() {
  outbox_.finish_done();
  costs_.begin_step();
  link_seconds_per_byte_ = tier ? tier->seconds_per_byte() : 0;
  tally_ = {};
  growth_.clear();
  compute_seconds_ = link_seconds_ = 0;
  stream_ = current_stream(ledger->device);
  has_one_stream_ = true;
  planned_saved_bytes_ = last_growth_.empty() ? 0 : last_growth_.back();
  planner_.attr(interned("begin_step"))(meter_.usage.base_bytes);
  replan();
}

void BudgetLane::replan() {
  const py::object plan =
      planner_.attr(interned("plan"))(meter_.usage.base_bytes, planned_saved_bytes_);
  plan_ = {
      plan.attr(interned("limit_bytes")).cast<size_t>(),
      plan.attr(interned("lean")).cast<bool>(),
      plan.attr(interned("fits")).cast<bool>(),
      plan.attr(interned("jump_bytes")).cast<std::array<size_t, kPhases>>(),
      plan.attr(interned("offload_bytes")).cast<size_t>(),
      plan.attr(interned("record_weights")).cast<bool>(),
      plan.attr(interned("chain_bytes")).cast<size_t>(),
      plan.attr(interned("prefetch_bytes")).cast<size_t>()};
}

void BudgetLane::on_step_ended() {
  using namespace py::literals;
  if (growth_.empty()) {
    return;
  }
  last_growth_ = growth_;
  const Usage& usage = meter_.usage;
  const auto& facts = ledger->journal->last_step;
  planner_.attr(interned("end_step"))(
      "lean"_a = plan_.lean,
      "base_bytes"_a = usage.base_bytes,
      "saved_bytes"_a = usage.saved_bytes,
      "peak_bytes"_a = usage.peak_bytes,
      "certain_peak_bytes"_a = usage.certain_peak_bytes,
      "state_bytes"_a = facts ? facts->state_bytes : usage.base_bytes,
      "peak_phase"_a = size_t(usage.peak_phase),
      "plain_peak_bytes"_a = usage.plain_peak_bytes,
      "plain_level_bytes"_a = usage.plain_level_bytes,
      "jump_bytes"_a = usage.jump_bytes,
      "cheap_bytes"_a = tally_.cheap_bytes,
      "longest_chain_bytes"_a = tally_.longest_chain_bytes,
      "hidden_bytes"_a =
          link_seconds_per_byte_ > 0 ? size_t(tally_.op_seconds / link_seconds_per_byte_) : 0);
}

void BudgetLane::note_save(Record* record, size_t nbytes) {
  Lane::note_save(record, nbytes);
  if (compat::backward_pass_id() >= 0) {
    return;
  }
  if (record != nullptr) {
    has_one_stream_ &= current_stream(ledger->device) == stream_;
    link_value(*record);
    if (std::exchange(record->is_stand_in, false)) {  // Plain autograd holds it too, after all.
      record->ledger->stand_in_bytes -= record->nbytes;
    }
  }
  const size_t saved = meter_.usage.saved_bytes, count = growth_.size();
  growth_.push_back(saved);
  const bool has_guide = count < last_growth_.size() && last_growth_[count] > 0;
  const double predicted =
      has_guide ? double(saved) / last_growth_[count] * last_growth_.back() : saved;
  if (std::abs(predicted - planned_saved_bytes_) > 0.01 * planned_saved_bytes_ &&
      !last_growth_.empty()) {
    planned_saved_bytes_ = size_t(predicted);
    replan();
  }
}

void BudgetLane::note_op(OpCall& call) {
  open_step();
  const double seconds = costs_.stop(call);
  compute_seconds_ += seconds;
  tally_.op_seconds += seconds;
  longest_op_seconds_ = std::max(0.99 * longest_op_seconds_, seconds);
  if (call.op && compat::kHasWriteBarrier && recomputes_ && !plan_.fits && has_one_stream_) {
    record_op(call, {small_bytes_, frees_before_ == WriteWatch::frees(), seconds, *stream_});
  }
  decide(Phase::kForward);
  costs_.start();
}

Lane::Reach BudgetLane::reach() const {
  const size_t nbytes =
      tier && ledger->device.is_cpu() ? tier->window.nbytes : 3 * tally_.largest_away_bytes;
  return {8, 96, {std::min(nbytes, plan_.prefetch_bytes), 32}};
}

bool BudgetLane::admit(size_t nbytes, bool urgent) {
  if (plan_.limit_bytes == 0) {
    return true;
  }
  while (is_over(nbytes + reserve_bytes(Phase::kBackward))) {
    if (!urgent || !free_one(/*may_stall=*/false)) {
      return false;
    }
  }
  return true;
}

size_t BudgetLane::reserve_bytes(Phase phase) const {
  return plan_.fits
             ? 0
             : std::max(plan_.jump_bytes[size_t(phase)], meter_.usage.jump_bytes[size_t(phase)]);
}

bool BudgetLane::is_over(size_t extra_bytes) {
  meter_.depart(freed_bytes());
  return meter_.used_bytes() + extra_bytes > plan_.limit_bytes;
}

void BudgetLane::balance(Phase phase, const std::shared_ptr<Record>& wanted) {
  if (!step_is_open_ && phase != Phase::kBackward) {
    return;
  }
  finish_hidden_departures();
  if (plan_.lean) {
    run_lean(phase);
  } else if (phase == Phase::kForward) {
    offload_early();
  }

  size_t needed = 0, working = 0;
  if (wanted && !wanted->is_resident()) {
    for (const auto& record : with_sources({wanted})) {
      if (record->state == State::kDropped) {
        working = std::max(working, record->rebuilder->working_bytes() - record->nbytes);
      }
      needed +=
          record->state == State::kDropped || record->state == State::kAway ? record->nbytes : 0;
    }
  }
  needed += std::max(working, reserve_bytes(phase));
  // With no limit to hold, waiting for each transfer would only lose time.
  const bool may_stall = plan_.limit_bytes > 0;
  while (may_stall && is_over(needed) && free_one(may_stall)) {
  }
  if (ledger->device.is_cpu() && plan_.limit_bytes > 0) {
    // The arena's free pages are resident too.
    const size_t room = plan_.limit_bytes - std::min(plan_.limit_bytes, meter_.used_bytes());
    if (arena::stats().cached_bytes > room) {
      arena::trim(room);
    }
  }
}

void BudgetLane::finish_hidden_departures() {
  if (ledger->device.is_cpu()) {
    return outbox_.finish_done();
  }
  while (outbox_.oldest() && outbox_.oldest()->due_seconds <= compute_seconds_) {
    outbox_.finish_oldest();
  }
}

std::optional<BudgetLane::Candidate> BudgetLane::appraise(const std::shared_ptr<Record>& record) {
  if (record->can_come_back()) {
    const double again =
        record->copy ? link_seconds_per_byte_ : record->rebuilder->seconds() / record->nbytes;
    return Candidate{record, std::nullopt, again};
  }
  auto draft = has_one_stream_ ? draft_program(*record) : std::nullopt;
  if (!draft) {
    return std::nullopt;
  }
  // A chain is in memory all at once when it is rebuilt, so a long one would only move the peak.
  constexpr size_t kMaxChainLength = 32;
  const size_t chain_bytes = draft->chain.nbytes + record->dependents.nbytes;
  const size_t usual_bytes = std::max(6 * tally_.largest_bytes, ledger->bytes(State::kIdle) / 2);
  const size_t max_bytes = std::max(std::min(usual_bytes, plan_.chain_bytes), record->nbytes);
  if (chain_bytes > max_bytes ||
      draft->chain.length + record->dependents.length > kMaxChainLength) {
    return std::nullopt;
  }
  const double price =
      draft->seconds / record->nbytes * (1 + double(record->dependents.nbytes) / max_bytes);
  return Candidate{record, std::move(draft), price};
}

void BudgetLane::rank_new_records() {
  for (auto record = ledger->idle_from(); record && record->rank == Record::kUnranked;
       record = ledger->idle_from()) {
    tally_.largest_bytes = std::max(tally_.largest_bytes, record->nbytes);
    const auto candidate = appraise(record);
    ledger->set_rank(*record, candidate ? rank_of(candidate->seconds_per_byte) : kNeverDropped);
    if (candidate && candidate->draft && !candidate->draft->is_heavy &&
        compat::backward_pass_id() < 0) {
      tally_.cheap_bytes += record->nbytes;
    }
  }
}

// Ranks go out of date as other records are dropped, so each is checked before it is relied on.
std::optional<BudgetLane::Candidate> BudgetLane::cheapest_to_drop() {
  rank_new_records();
  const auto newest = Record::newest_position();
  auto record = ledger->idle_from();
  while (record && record->rank != kNeverDropped) {
    const Ledger::Key next(record->rank, record->position + 1);
    auto candidate = appraise(record);
    const bool waits =
        record->is_claimed || (candidate && candidate->draft && candidate->draft->must_wait);
    if (!candidate || (waits && newest - record->position > kPatienceRecords)) {
      ledger->set_rank(*record, kNeverDropped);
    } else if (const int rank = rank_of(candidate->seconds_per_byte); rank > record->rank) {
      ledger->set_rank(*record, rank);
    } else if (!waits) {
      return candidate;
    }
    record = ledger->idle_from(next);
  }
  return std::nullopt;
}

std::shared_ptr<Record> BudgetLane::dearest_to_drop() const {
  const auto last = ledger->last_idle();
  const auto oldest = last ? ledger->idle_from({last->rank, 0}) : nullptr;
  return oldest && !oldest->is_claimed ? oldest : nullptr;
}

void BudgetLane::drop(Candidate candidate) {
  if (!candidate.draft) {
    return send_away(*candidate.record);
  }
  const size_t chain_bytes = candidate.draft->chain.nbytes + candidate.record->dependents.nbytes;
  tally_.longest_chain_bytes = std::max(tally_.longest_chain_bytes, chain_bytes);
  offload::drop(*candidate.record, std::move(*candidate.draft));
}

void BudgetLane::offload(Record& record) {
  link_seconds_ =
      std::max(link_seconds_, compute_seconds_) + link_seconds_per_byte_ * record.nbytes;
  tally_.offloaded_bytes += record.nbytes;
  tally_.largest_away_bytes = std::max(tally_.largest_away_bytes, record.nbytes);
  send_away(record, link_seconds_);
}

void BudgetLane::run_lean(Phase phase) {
  const size_t base = meter_.usage.base_bytes;
  const size_t room = plan_.limit_bytes - std::min(plan_.limit_bytes, base);
  // A record whose source is still shared can soon be dropped, so it may wait while there is room.
  const auto has_room = [&] { return !is_over(room - room / 4); };
  while (auto candidate = cheapest_to_drop()) {
    const bool is_heavy = candidate->draft && candidate->draft->is_heavy;
    if (is_heavy && (tier || has_room())) {
      break;
    }
    drop(std::move(*candidate));
  }
  while (tier) {
    const auto record = dearest_to_drop();
    if (!record || (record->rank != kNeverDropped && has_room())) {
      break;
    }
    // What does not fit the window at the end of a block is the first that backward will need.
    if (!outbox_.make_room(tier->window, record->nbytes, /*wait=*/phase != Phase::kBetween)) {
      break;
    }
    offload(*record);
    rank_new_records();
  }
  while (plan_.limit_bytes > 0 && outbox_.oldest() && !has_room()) {
    outbox_.finish_oldest();
  }
}

void BudgetLane::offload_early() {
  while (tier && tally_.offloaded_bytes < plan_.offload_bytes) {
    rank_new_records();
    const auto record = dearest_to_drop();
    if (!record || !tier->has_room(record->nbytes)) {
      return;
    }
    if (ledger->device.is_cpu()) {
      // Writing takes the same cores and memory as compute does, so it is never free.
      if (record->rank < rank_of(link_seconds_per_byte_) ||
          !outbox_.make_room(tier->window, record->nbytes, /*wait=*/false)) {
        return;
      }
    } else if (link_seconds_ > compute_seconds_ + longest_op_seconds_) {
      return;  // The link has work until the next decision point.
    }
    offload(*record);
  }
}

bool BudgetLane::free_one(bool may_stall) {
  auto candidate = cheapest_to_drop();
  const double drop_price = candidate ? candidate->seconds_per_byte : INFINITY;
  if (const auto* oldest = outbox_.oldest(); oldest && may_stall) {
    const double stall_seconds = ledger->device.is_cpu()
                                     ? link_seconds_per_byte_ * oldest->nbytes / 2
                                     : std::max(oldest->due_seconds - compute_seconds_, 0.0);
    if (stall_seconds <= drop_price * oldest->nbytes) {
      compute_seconds_ = std::max(compute_seconds_, oldest->due_seconds);
      outbox_.finish_oldest();
      return true;
    }
  }
  const auto dearest = tier && may_stall ? dearest_to_drop() : nullptr;
  if (candidate && (!dearest || drop_price <= link_seconds_per_byte_)) {
    drop(std::move(*candidate));
  } else if (dearest) {
    offload(*dearest);
  }
  return candidate || dearest;
}

}  // namespace tse::offload
