#include "weight_mover.h"

namespace tse::offload {

using Place = Weight::Place;

void WeightMover::begin_forward() {
  finish_copies();
  for (const auto& weight : std::vector(managed_)) {
    if (weight->place() == Place::kAtHome || weight->place() == Place::kArriving) {
      weight->drop();  // Others may have read its pages in, or it was fetched in vain.
    }
  }
  arrival_seconds_.clear();
  schedule_.begin_forward(managed_);
}

void WeightMover::watch() {
  if (!is_empty() && !is_watching()) {
    use_watch_ = watch_weight_uses();
    watch_addresses();
  }
}

void WeightMover::watch_addresses() {
  for (const auto& weight : managed_) {
    watch_address_of(*weight);
  }
}

plan::Weights WeightMover::facts() const {
  plan::Weights facts;
  facts.away_bytes = schedule_.bytes(Place::kAtHome);
  facts.resident_bytes = schedule_.total_bytes() - facts.away_bytes;
  facts.leaving_bytes = schedule_.bytes(Place::kLeaving);
  facts.largest_bytes = schedule_.largest_used_bytes();
  if (!leaving_.empty()) {
    facts.oldest_copy = {leaving_.front().weight->nbytes, leaving_.front().due_seconds};
  }
  if (!is_watching()) {
    return facts;
  }
  const auto describe = [](const WeightSchedule::Next& next) -> std::optional<plan::Weights::One> {
    if (!next.weight) {
      return std::nullopt;
    }
    const bool is_clean = next.weight->place() != Place::kOnDevice;
    return {{next.weight->nbytes, next.uses_ahead, next.is_in_this_pass, is_clean}};
  };
  facts.first_away = describe(schedule_.first_away());
  facts.last_here = describe(schedule_.last_here());
  return facts;
}

size_t WeightMover::note_use(const WeightUse& use, bool is_backward) {
  if (std::exchange(is_in_backward_, is_backward) != is_backward) {
    watch_addresses();  // Code between the passes may have taken some.
  }
  size_t away_bytes = 0;
  for (const auto& weight : use.weights) {
    schedule_.note_use(*weight, is_backward);
    if (weight->place() == Place::kLeaving) {
      weight->prefetch();  // This calls the departure off.
    }
    schedule_.note_move(*weight, /*stays=*/!use.has_an_end);
    away_bytes += can_fetch(*weight) ? weight->nbytes : 0;
  }
  return away_bytes;
}

bool WeightMover::can_fetch(const Weight& weight) const {
  return weight.place() == Place::kAtHome && schedule_.may_move(weight);
}

double WeightMover::take_up(Weight& weight) {
  const auto arrival = arrival_seconds_.extract(&weight);
  const auto wait = arrival ? journal_->time_wait_for_weight(weight.nbytes) : nullptr;
  weight.prepare_use();
  schedule_.note_move(weight);
  return arrival ? arrival.mapped() : 0;
}

void WeightMover::fetch(Weight& weight, double due_seconds) {
  try {
    weight.prefetch();
  } catch (const c10::OutOfMemoryError&) {
    // It is right where it lies, too.
  }
  const bool has_started = weight.place() != Place::kAtHome;
  schedule_.note_move(weight, /*stays=*/!has_started);
  if (has_started) {
    arrival_seconds_[&weight] = due_seconds;
    journal_->note_weight_trip(weight.nbytes, /*is_outward=*/false);
  }
}

void WeightMover::evict_last(double due_seconds) {
  const auto weight = schedule_.last_here().weight;
  if (!weight) {
    return;
  }
  has_evicted_ |= weight->kind == Weight::Kind::kWeight;
  arrival_seconds_.erase(weight.get());
  if (weight->place() != Place::kOnDevice) {
    weight->drop();
  } else if (auto departure = weight->start_leaving(); weight->place() != Place::kOnDevice) {
    journal_->note_weight_trip(weight->nbytes, /*is_outward=*/true);
    if (weight->place() == Place::kLeaving) {
      leaving_.push_back({weight, std::move(departure), due_seconds});
    }
  }
  const Place place = weight->place();
  schedule_.note_move(*weight, /*stays=*/place != Place::kAtHome && place != Place::kLeaving);
}

void WeightMover::finish_oldest_copy() {
  if (!leaving_.empty()) {
    const Leaving oldest = std::move(leaving_.front());
    leaving_.pop_front();
    const auto wait = journal_->time_wait_for_weight(oldest.weight->nbytes);
    oldest.departure->finish();
    schedule_.note_move(*oldest.weight);
  }
}

void WeightMover::finish_copies() {
  while (!leaving_.empty()) {
    finish_oldest_copy();
  }
}

}  // namespace tse::offload
