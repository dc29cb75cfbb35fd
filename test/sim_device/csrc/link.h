// One direction of the link between a device and the host.
//
// Note [Sharing the link]
// Each transfer books the earliest time that no other has booked, so the link is never used twice
// over. Copies go in turn through one engine. A kernel that addresses pinned memory does not queue
// behind them: it is assumed to get half of the rate at least. The ends of the copies already
// queued are settled, so the time that it takes from them is paid by later transfers.
#pragma once

#include <algorithm>
#include <map>

namespace sim {

class Link {
 public:
  // These two take the time that a transfer needs alone, and return when it ends.
  double copy(double start_seconds, double seconds) {
    return engine_idle_seconds_ = book(std::max(start_seconds, engine_idle_seconds_), seconds);
  }

  double serve_kernel(double start_seconds, double seconds) {
    return std::min(book(start_seconds, seconds), start_seconds + 2 * seconds);
  }

  void forget_until(double seconds) {
    booked_.erase(booked_.begin(), booked_.upper_bound(seconds));
  }

 private:
  double book(double start, double seconds) {
    for (auto next = booked_.upper_bound(start); next != booked_.end(); ++next) {
      const double gap = next->second - start;
      if (gap >= seconds) {
        break;
      }
      if (gap > 0) {
        seconds -= gap;
        next->second = start;
      }
      start = next->first;
    }
    booked_.emplace(start + seconds, start);
    return start + seconds;
  }

  std::map<double, double> booked_;  // when each booking starts, by when it ends
  double engine_idle_seconds_ = 0;
};

}  // namespace sim
