// The largest of the recent values of something.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

namespace tse::plan {

// It covers between one and two spans of values, in constant space.
template <typename T, size_t kSpan>
class RecentMax {
 public:
  void add(T value) {
    if (++count_ % kSpan == 0) {
      earlier_ = std::exchange(latest_, T{});
    }
    latest_ = std::max(latest_, value);
  }
  T get() const {
    return std::max(latest_, earlier_);
  }

 private:
  T latest_{}, earlier_{};
  size_t count_ = 0;
};

}  // namespace tse::plan
