#include "mover.h"

#include "offload/core/held_tensor.h"
#include "offload/torch/nodes.h"

namespace tse::offload {

Mover::Mover(Parts parts)
    : journal(std::move(parts.journal)),
      ledger(std::move(parts.ledger)),
      tier(std::move(parts.tier)),
      gauge_(std::move(parts.gauge)),
      outbox_(journal) {}

void Mover::begin_block() {
  if (ledger->is_empty()) {
    step_is_open_ = false;  // The last forward pass was dropped with no backward.
  }
  if (tier) {
    tier->begin_block();
  }
  ledger->collect();
}

void Mover::open_step() {
  if (step_is_open_) {
    return;
  }
  gauge_.restart();
  const auto terms = on_step_begun();
  auto waits = tier && tier->has_copy_stream()
                   ? std::make_shared<WaitTimer>(ledger->device, tier->seconds_per_byte())
                   : nullptr;
  journal->begin_step(take_reading(), terms, std::move(waits));
  step_is_open_ = true;
}

void Mover::note_save(Record* record, size_t /*nbytes*/) {
  if (compat::backward_pass_id() < 0) {
    open_step();
  }
  if (tier && record != nullptr) {
    tier->note_save();
  }
}

void Mover::decide(const plan::DecisionPoint& point, const Records& wanted, size_t scans) {
  HeldTensor::collect(scans);
  ledger->collect(scans);
  moved_at_reading_.first = INT64_MIN;
  auto reading = take_reading();
  journal->arrive(point.phase, reading);
  if (on_arrival(point, reading)) {
    balance(point.phase, wanted);
    return depart();
  }
  reading.peak = gauge_.take_peak();
  for (const auto& record : wanted) {
    reading.evictable_bytes -= record->state() == State::kIdle ? record->nbytes : 0;
  }
  depart(reading);
}

void Mover::prefetch(Schedule& schedule) {
  schedule.prefetch(
      [&](size_t place, const plan::Fetch& fetch) { return admits(schedule, place, fetch); },
      tier ? tier->staging_window() : std::nullopt);
  depart();  // What has been loaded and prefetched is no rise.
}

void Mover::depart(const Journal::Reading& reading) {
  journal->depart(reading);
  on_departure(reading.usage);
}

void Mover::end_pass() {
  gauge_.read();
  const auto reading = take_reading();
  step_is_open_ = false;
  journal->end_step(reading, forward_seconds());
  HeldTensor::collect();
  ledger->collect();
  on_step_ended(reading.peak);
}

void Mover::synchronize() {
  // A record that was read on its way out is ours alone again only when its copy is finished.
  outbox_.drain();
  HeldTensor::collect(SIZE_MAX);
  ledger->collect(SIZE_MAX);
  gauge_.read();
  balance(Phase::kForward, {});
  outbox_.drain();
  if (tier) {
    tier->drain();
  }
  depart();
}

void Mover::send_away(Record& record, double due_seconds) {
  if (const auto copy = record.leave_for(*tier)) {
    outbox_.add(copy, record.nbytes, due_seconds, record.weak_from_this());
  }
}

size_t Mover::leaving_bytes() const {
  if (outbox_.nbytes() == 0 || compat::backward_pass_id() < 0) {
    return outbox_.nbytes();
  }
  // Backward takes back a storage that is still on its way out, which is then resident again.
  size_t nbytes = 0;
  for (const auto& entry : outbox_.entries()) {
    const auto record = entry.record.lock();
    nbytes += record && record->state() == State::kAway ? entry.nbytes : 0;
  }
  return nbytes;
}

plan::Usage Mover::usage() {
  outbox_.forget_empty();
  const size_t leaving = leaving_bytes();
  const int64_t freed = ledger->freed_bytes() - int64_t(leaving);
  const plan::Weights weights = weight_facts();
  if (const std::pair moved(freed, weights.resident_bytes);
      std::exchange(moved_at_reading_, moved) != moved) {
    gauge_.read();
  }
  plan::Usage now{
      gauge_.used_bytes(), gauge_.stranded_bytes(), ledger->resident_bytes(), leaving, freed};
  now.weights = weights;
  now.copy_count = outbox_.entries().size();
  if (const auto* oldest = outbox_.oldest()) {
    now.oldest_copy = {oldest->nbytes, oldest->due_seconds};
  }
  return now;
}

Journal::Reading Mover::take_reading() {
  const plan::Usage now = usage();
  const size_t evictable = now.resident_bytes + now.leaving_bytes - ledger->bytes(State::kShared) -
                           ledger->bytes(State::kFixed);
  // The CPU's gauge counts a tensor whether or not its pages are in memory.
  const size_t tensor_bytes = plan::less_by(
      gauge_.tensor_bytes(), ledger->device.is_cpu() ? 0 : now.weights.resident_bytes);
  return {now, gauge_.take_peak(), tensor_bytes, ledger->bytes(State::kShared), evictable};
}

}  // namespace tse::offload
