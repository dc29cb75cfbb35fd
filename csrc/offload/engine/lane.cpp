#include "lane.h"

#include "offload/core/saved_tensor.h"

namespace tse::offload {

void Lane::begin_block() {
  if (ledger->resident_bytes() + ledger->absent_bytes() == 0) {
    step_is_open_ = false;  // The last forward pass was dropped with no backward.
  }
  if (tier) {
    tier->begin_block();
  }
  ledger->collect();
  on_block();
}

void Lane::open_step() {
  if (!std::exchange(step_is_open_, true)) {
    meter_.begin_step();
    outbox_.timer = tier && tier->has_copy_stream()
                        ? std::make_shared<WaitTimer>(ledger->device, tier->seconds_per_byte())
                        : nullptr;
    ledger->journal->begin_step(meter_.usage.base_bytes, outbox_.timer);
    on_step_begun();
  }
}

void Lane::note_save(Record* record, size_t nbytes) {
  if (compat::backward_pass_id() < 0) {
    open_step();
    meter_.usage.saved_bytes += nbytes;
  }
  if (tier && record != nullptr) {
    tier->note_save();
  }
}

void Lane::decide(Phase phase, const std::shared_ptr<Record>& wanted, size_t scans) {
  HeldTensor::collect(scans);
  ledger->collect(scans);
  outbox_.forget_empty();
  meter_.arrive(phase, freed_bytes());
  ledger->journal->arrive(meter_, phase, holdings());
  balance(phase, wanted);
  note_loaded();
}

void Lane::note_loaded() {
  outbox_.forget_empty();
  meter_.depart(freed_bytes());
  ledger->journal->depart(holdings());
}

void Lane::end_pass() {
  meter_.end_pass();
  ledger->journal->end_step(meter_);
  outbox_.timer = nullptr;
  HeldTensor::collect();
  ledger->collect();
  step_is_open_ = false;
  on_step_ended();
}

void Lane::synchronize() {
  // A record that was read on its way out is ours alone again only when its copy is finished.
  outbox_.drain();
  HeldTensor::collect(SIZE_MAX);
  ledger->collect(SIZE_MAX);
  if (step_is_open_ || ledger->bytes(State::kIdle) > 0) {
    balance(Phase::kForward, nullptr);
  }
  outbox_.drain();
  if (tier) {
    tier->drain();
  }
  note_loaded();
}

void Lane::send_away(Record& record, double due_seconds) {
  if (record.state != State::kIdle || record.is_claimed) {
    return;
  }
  const Claim claim(record);
  // Other threads must not wait for this one, as they would if it stayed first among the idle.
  ledger->set_state(record, State::kExpected);
  try {
    if (!record.can_come_back()) {
      const ProfilerRange range("torch_storage_ext::offload");
      record.copy = tier->store(record.storage);
      outbox_.add(record.copy, record.nbytes, due_seconds, record.weak_from_this());
    }
  } catch (...) {
    ledger->set_state(record, State::kIdle);
    throw;
  }
  record.release();
}

size_t Lane::leaving_bytes() const {
  if (outbox_.nbytes() == 0 || compat::backward_pass_id() < 0) {
    return outbox_.nbytes();
  }
  // Backward takes back a storage that is still on its way out, which is then resident again.
  size_t nbytes = 0;
  for (const auto& entry : outbox_.entries()) {
    const auto record = entry.record.lock();
    nbytes += record && record->state == State::kAway ? entry.nbytes : 0;
  }
  return nbytes;
}

int64_t Lane::freed_bytes() const {
  return int64_t(ledger->absent_bytes()) - int64_t(leaving_bytes()) -
         int64_t(ledger->stand_in_bytes);
}

Journal::Holdings Lane::holdings() const {
  return {ledger->resident_bytes(), ledger->bytes(State::kShared), leaving_bytes(), freed_bytes()};
}

void OffloadLane::on_block() {
  balance(Phase::kForward, nullptr);  // What the last block left should not add to this one's peak.
}

void OffloadLane::balance(Phase phase, const std::shared_ptr<Record>& /*wanted*/) {
  // A backward pass has its prefetches in flight already.
  const Window window = phase == Phase::kBackward ? Window{tier->window.nbytes, 1} : tier->window;
  // What does not fit the window at the end of a block is the first that backward will need.
  const bool wait = phase != Phase::kBetween;
  while (ledger->bytes(State::kIdle) > keep_bytes_) {
    const auto oldest = ledger->idle_from();
    if (oldest->is_claimed || !outbox_.make_room(window, oldest->nbytes, wait)) {
      return;
    }
    send_away(*oldest);
  }
}

}  // namespace tse::offload
