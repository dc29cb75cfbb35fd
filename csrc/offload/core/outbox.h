// Keeps count of the transfers that still hold their sources.
#pragma once

#include <deque>

#include "listener.h"
#include "tier.h"

namespace tse::offload {

class Record;

// The departures in flight, oldest first. Training waits for room here, which is what keeps it from
// running ahead of a slow link or disk.
class Outbox {
 public:
  struct Entry {
    std::weak_ptr<Departure> departure;
    size_t nbytes;
    double due_seconds;                  // When it should be done, for a caller that keeps a clock.
    std::weak_ptr<const Record> record;  // Whose storage the source is, if it is a record's.
  };

  explicit Outbox(std::shared_ptr<Listener> listener = nullptr) : listener_(std::move(listener)) {}

  void add(
      const std::shared_ptr<Departure>& departure,
      size_t nbytes,
      double due_seconds = 0,
      std::weak_ptr<const Record> record = {}) {
    entries_.push_back({departure, nbytes, due_seconds, std::move(record)});
    nbytes_ += nbytes;
  }

  size_t nbytes() const {
    return nbytes_;
  }

  const std::deque<Entry>& entries() const {
    return entries_;
  }

  // Null if nothing is in flight.
  const Entry* oldest() const {
    return entries_.empty() ? nullptr : &entries_.front();
  }

  // Returns whether one more departure may start. One that is larger than the whole window may
  // start alone, for a caller that can wait.
  bool make_room(Window window, size_t nbytes, bool wait) {
    if (!wait && nbytes > window.nbytes) {
      return false;
    }
    finish_done();
    while (!window.admits(entries_.size() + 1, nbytes_ + nbytes)) {
      if (!wait) {
        return false;
      }
      finish_oldest();
    }
    return true;
  }

  void finish_done() {
    while (!entries_.empty()) {
      if (auto departure = entries_.front().departure.lock(); departure && !departure->is_done()) {
        return;
      }
      finish_oldest();
    }
  }

  void drain() {
    while (!entries_.empty()) {
      finish_oldest();
    }
  }

  void finish_oldest() {
    const auto departure = entries_.empty() ? nullptr : entries_.front().departure.lock();
    if (departure) {
      const auto wait = listener_ ? listener_->time_wait(entries_.front().nbytes) : nullptr;
      departure->finish();
    }
    // Another thread may have taken the entry meanwhile. See Note [The GIL is the lock].
    if (!entries_.empty() && entries_.front().departure.lock() == departure) {
      nbytes_ -= entries_.front().nbytes;
      entries_.pop_front();
    }
  }

  // Removes the entries that no longer hold memory. Those are the oldest, once they are written,
  // and the newest, once backward has dropped them.
  void forget_empty() {
    while (!entries_.empty()) {
      if (auto oldest = entries_.front().departure.lock(); oldest && !oldest->has_let_go()) {
        break;
      }
      nbytes_ -= entries_.front().nbytes;
      entries_.pop_front();
    }
    while (!entries_.empty() && entries_.back().departure.expired()) {
      nbytes_ -= entries_.back().nbytes;
      entries_.pop_back();
    }
  }

 private:
  const std::shared_ptr<Listener> listener_;
  std::deque<Entry> entries_;
  size_t nbytes_ = 0;
};

}  // namespace tse::offload
