// `ActivationOffloader` on one device.
#pragma once

#include "mover.h"

namespace tse::offload {

// All but the newest `keep_bytes` leave as soon as they may, oldest first.
class OffloadMover final : public Mover {
 public:
  OffloadMover(Parts parts, size_t keep_bytes) : Mover(std::move(parts)), keep_bytes_(keep_bytes) {}

  void begin_block() override {
    Mover::begin_block();
    balance(Phase::kForward, {});  // What the last block left should not add to this one's peak.
  }

  void advance(const std::shared_ptr<Schedule>& schedule, size_t place) override {
    schedule->advance_to(place, SIZE_MAX);
  }

 private:
  void balance(Phase phase, const Records& /*wanted*/) override {
    ledger->forget_evictable();
    // A backward pass has its prefetches in flight already.
    const Window window = phase == Phase::kBackward ? Window{tier->window.nbytes, 1} : tier->window;
    // What does not fit the window at the end of a block is the first that backward will need.
    const bool wait = phase != Phase::kBetween;
    while (ledger->bytes(State::kIdle) > keep_bytes_) {
      const auto oldest = ledger->idle().begin()->second->shared_from_this();
      if (oldest->is_claimed() || !outbox_.make_room(window, oldest->nbytes, wait)) {
        return;
      }
      if (!oldest->copy() && !oldest->rebuilder()) {
        send_away(*oldest);
      } else if (oldest->state() == State::kIdle && !oldest->is_claimed()) {
        oldest->release();
      }
    }
  }

  bool admits(const Schedule& /*schedule*/, size_t /*place*/, plan::Fetch fetch) override {
    return tier->window.admits(fetch.arriving_count + 1, fetch.arriving_bytes + fetch.nbytes);
  }

  const size_t keep_bytes_;
};

}  // namespace tse::offload
