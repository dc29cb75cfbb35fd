// Finds the things that everybody else has let go of.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <deque>
#include <memory>

namespace tse::offload {

// torch has no callback for a falling use count, so this polls, in constant time for each scan.
// Most activations are let go within a few saves, and the young are checked at every scan. The
// rest, such as buffers and caches, may be many and stay for good, so they take turns.
template <typename T>
class Watchlist {
 public:
  using Found = c10::SmallVector<std::shared_ptr<T>, 4>;

  void add(const std::shared_ptr<T>& item) {
    young_.push_back(item);
    if (young_.size() > kMaxYoung) {
      old_.push_back(std::move(young_.front()));
      young_.pop_front();
    }
  }

  // Removes and returns the items for which `is_ready` holds. It must not touch the watchlist.
  template <typename Predicate>
  Found take(size_t extra_old, Predicate is_ready) {
    Found found;
    const auto scan = [&](std::deque<std::weak_ptr<T>>& items, size_t count) {
      for (; count > 0; --count, items.pop_front()) {
        if (auto item = items.front().lock(); item && is_ready(*item)) {
          found.push_back(std::move(item));
        } else if (item) {
          items.push_back(std::move(items.front()));
        }
      }
    };
    scan(young_, young_.size());
    scan(old_, std::min(old_.size(), kOldPerScan + std::min(extra_old, old_.size())));
    return found;
  }

 private:
  static constexpr size_t kMaxYoung = 16;
  static constexpr size_t kOldPerScan = 2;

  std::deque<std::weak_ptr<T>> young_, old_;
};

}  // namespace tse::offload
