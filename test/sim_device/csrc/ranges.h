// A set of byte ranges, in which neighbours merge.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>

namespace sim {

struct Range {
  uint64_t begin;
  size_t bytes;

  uint64_t end() const {
    return begin + bytes;
  }
};

class Ranges {
 public:
  // Each range's length by its start, and the same pairs the other way round.
  const std::map<uint64_t, size_t>& by_begin() const {
    return by_begin_;
  }

  const std::set<std::pair<size_t, uint64_t>>& by_bytes() const {
    return by_bytes_;
  }

  // These two give 0 where there is no such range.
  size_t bytes_starting_at(uint64_t place) const {
    const auto found = by_begin_.find(place);
    return found == by_begin_.end() ? 0 : found->second;
  }

  size_t bytes_ending_at(uint64_t place) const {
    auto found = by_begin_.lower_bound(place);
    if (found == by_begin_.begin()) {
      return 0;
    }
    --found;
    return found->first + found->second == place ? found->second : 0;
  }

  // Returns the range that it has become a part of.
  Range add(Range range) {
    const size_t before = bytes_ending_at(range.begin);
    const size_t after = bytes_starting_at(range.end());
    erase({range.begin - before, before});
    erase({range.end(), after});
    const Range merged{range.begin - before, before + range.bytes + after};
    insert(merged);
    return merged;
  }

  // `part` must lie within one range.
  void remove(Range part) {
    const auto [begin, bytes] = *std::prev(by_begin_.upper_bound(part.begin));
    erase({begin, bytes});
    insert({begin, part.begin - begin});
    insert({part.end(), begin + bytes - part.end()});
  }

 private:
  void insert(Range range) {
    if (range.bytes > 0) {
      by_begin_.emplace(range.begin, range.bytes);
      by_bytes_.emplace(range.bytes, range.begin);
    }
  }

  void erase(Range range) {
    if (range.bytes > 0) {
      by_begin_.erase(range.begin);
      by_bytes_.erase({range.bytes, range.begin});
    }
  }

  std::map<uint64_t, size_t> by_begin_;
  std::set<std::pair<size_t, uint64_t>> by_bytes_;
};

}  // namespace sim
