#include "weight_schedule.h"

namespace tse::offload {

using Place = Weight::Place;

void WeightSchedule::begin_forward(const std::vector<std::shared_ptr<Weight>>& weights) {
  const auto forgotten = std::exchange(slots_, {});  // Freeing a home lets other threads in.
  here_ = away_ = {};
  bytes_ = {};
  Order in_the_model;
  for (const auto& weight : weights) {
    if (weight->is_alive()) {
      slots_.emplace(weight.get(), Slot{weight});
      bytes_[size_t(Place::kAtHome)] += weight->nbytes;
      if (weight->kind == Weight::Kind::kWeight) {
        in_the_model.push_back(weight.get());
      }
    }
  }
  total_bytes_ = bytes(Place::kAtHome);
  largest_used_bytes_ = 0;
  const Order forward = has_seen_[kForwardPass] ? expected_[kForwardPass] : in_the_model;
  expect(kForwardPass, forward);
  expect(
      kBackwardPass,
      has_seen_[kBackwardPass] ? expected_[kBackwardPass]
                               : Order(forward.rbegin(), forward.rend()));
  begin_pass(kForwardPass);
}

void WeightSchedule::expect(Pass pass, const Order& order) {
  for (auto& [weight, slot] : slots_) {
    slot.uses[pass].clear();
  }
  Order living;
  for (const Weight* weight : order) {
    if (const auto found = slots_.find(weight); found != slots_.end()) {
      found->second.uses[pass].push_back(living.size());
      living.push_back(weight);
      largest_used_bytes_ = std::max(largest_used_bytes_, weight->nbytes);
    }
  }
  expected_[pass] = std::move(living);
}

WeightSchedule::Order WeightSchedule::guess_backward() const {
  Order order;
  auto stop = seen_.end();
  for (size_t count = region_ends_.size() + 1; count-- > 0;) {
    const auto start = seen_.begin() + (count > 0 ? region_ends_[count - 1] : 0);
    if (count < region_ends_.size()) {
      order.insert(order.end(), start, stop);
    }
    order.insert(order.end(), std::reverse_iterator(stop), std::reverse_iterator(start));
    stop = start;
  }
  return order;
}

void WeightSchedule::begin_pass(Pass pass) {
  if (pass == kBackwardPass && !has_seen_[pass] && !seen_.empty()) {
    expect(pass, guess_backward());
  }
  region_ends_.clear();
  if (!seen_.empty()) {
    has_seen_[pass_] = true;
    expect(pass_, std::exchange(seen_, {}));
  }
  pass_ = pass;
  cursor_ = 0;
  for (auto& [weight, slot] : slots_) {
    refresh(slot);
  }
}

void WeightSchedule::note_use(const Weight& weight, bool is_backward) {
  constexpr size_t kMaxUses = 1 << 18;  // A pass that never ends must not fill the memory.
  const auto found = slots_.find(&weight);
  if (found == slots_.end()) {
    return;
  }
  // Generation runs the model again and again inside one block.
  const bool begins_again = !is_backward && !seen_.empty() && seen_[0] == &weight &&
                            2 * cursor_ > expected_[kForwardPass].size();
  if (const Pass pass = is_backward ? kBackwardPass : kForwardPass; pass != pass_ || begins_again) {
    begin_pass(pass);
  }
  if (seen_.size() < kMaxUses) {
    seen_.push_back(&weight);
  }
  if (const auto& uses = found->second.uses[pass_]; !uses.empty()) {
    // A use that comes sooner than expected skips others, and one too many goes back.
    const auto next = std::lower_bound(uses.begin(), uses.end(), cursor_);
    const size_t before = std::exchange(cursor_, (next != uses.end() ? *next : uses.back()) + 1);
    for (size_t place = std::min(before, cursor_); place < std::max(before, cursor_); ++place) {
      refresh(slots_.at(expected_[pass_][place]));
    }
  }
}

void WeightSchedule::note_move(const Weight& weight, bool stays) {
  if (const auto found = slots_.find(&weight); found != slots_.end()) {
    found->second.may_move &= !stays;
    refresh(found->second);
  }
}

bool WeightSchedule::may_move(const Weight& weight) const {
  const auto found = slots_.find(&weight);
  return found != slots_.end() && found->second.may_move;
}

void WeightSchedule::refresh(Slot& slot) {
  const Weight& weight = *slot.weight;
  (slot.place == Place::kAtHome ? away_ : here_).erase({slot.next_use, &weight});
  bytes_[size_t(slot.place)] -= weight.nbytes;

  slot.place = weight.place();
  const auto &now = slot.uses[pass_], &later = slot.uses[1 - pass_];
  const auto next = std::lower_bound(now.begin(), now.end(), cursor_);
  const size_t end = expected_[pass_].size();
  slot.next_use = next != now.end() ? *next
                  : !later.empty()  ? end + later[0]
                  : !now.empty()    ? end + expected_[1 - pass_].size() + now[0]
                                    : kNever;

  bytes_[size_t(slot.place)] += weight.nbytes;
  if (slot.may_move && slot.place != Place::kLeaving) {
    (slot.place == Place::kAtHome ? away_ : here_).emplace(slot.next_use, &weight);
  }
}

WeightSchedule::Next WeightSchedule::next_of(const ByNextUse::value_type& entry) const {
  const auto [place, weight] = entry;
  return {slots_.at(weight).weight, place - cursor_, place < expected_[pass_].size()};
}

WeightSchedule::Next WeightSchedule::first_away() const {
  const Next next = away_.empty() ? Next{} : next_of(*away_.begin());
  return next.is_in_this_pass ? next : Next{};
}

WeightSchedule::Next WeightSchedule::last_here() const {
  const auto is_free = [](const auto& entry) { return entry.second->open_uses == 0; };
  const auto last = std::find_if(here_.rbegin(), here_.rend(), is_free);
  return last == here_.rend() ? Next{} : next_of(*last);
}

}  // namespace tse::offload
