// Where a block goes: segments, best fit, splitting and merging, by the rules of CUDA's caching
// allocator with its default settings.
//
// Note [Places]
// A pool numbers its bytes by itself, with each new segment after the last and a gap between them.
// So ranges never merge across segments, and a tie goes to the oldest segment on every run,
// wherever the host has put the buffers.
#pragma once

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "driver.h"
#include "graphs.h"
#include "host_buffer.h"
#include "ranges.h"

namespace sim {

inline size_t round_up(size_t bytes, size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

// CUDA's sizes, divided by `scale`, which is a power of two.
struct SizeRules {
  size_t scale;

  size_t mebibytes(size_t count) const {
    return (count << 20) / scale;
  }

  // Never under 64: a CPU kernel may round otherwise if its data is aligned otherwise.
  size_t unit_bytes() const {
    return std::max<size_t>(512 / scale, 64);
  }

  bool is_small(size_t bytes) const {
    return bytes <= mebibytes(1);
  }

  size_t segment_bytes_for(size_t bytes) const {
    if (is_small(bytes)) {
      return mebibytes(2);
    }
    return bytes < mebibytes(10) ? mebibytes(20) : round_up(bytes, mebibytes(2));
  }
};

// The requests that one pool serves.
struct PoolKey {
  StreamIndex stream;
  bool is_small;
  size_t scale;  // segments that were made at another scale serve no request at this one
  GraphId graph;

  bool operator<(const PoolKey& other) const {
    return std::tie(stream, is_small, scale, graph) <
           std::tie(other.stream, other.is_small, other.scale, other.graph);
  }
};

// The segments that serve the small requests of one stream, or its large ones. A fixed segment is
// reserved and released whole. An expandable one is a long run of addresses, whose pages are
// reserved and released one by one. They are 20 MiB, or 2 MiB for small blocks, and one that is
// partly used is stranded without counting in `inactive_split_bytes`.
//
// Note [Both kinds of segment]
// torch's option can change in a running process, and a segment keeps its kind. While the option
// is on, free blocks of both kinds serve requests, and all are split exactly. While it is off, only
// fixed segments serve. The parameter `expands` is that option.
class Pool {
 public:
  // What the statistics say of a pool. As on CUDA, expandable segments count only reserved bytes.
  struct Totals {
    int64_t reserved_bytes = 0;
    int64_t segments = 0;
    int64_t stranded_ranges = 0;  // free, in a segment that is partly in use
    int64_t stranded_bytes = 0;
  };

  const PoolKey key;

  explicit Pool(PoolKey served) : key(served), rules_{served.scale} {}

  // The calls that its changes have needed since this was last called.
  DriverCalls take_calls() {
    return std::exchange(calls_, {});
  }

  const Totals& totals() const {
    return totals_;
  }

  char* data_of(Range range) const {
    const auto& [begin, segment] = segment_at(range.begin);
    return segment.buffer.get() + (range.begin - begin);
  }

  const Ranges& free_ranges() const {
    return free_;
  }

  // See Note [Places].
  uint64_t segment_of(Range range) const {
    return segment_at(range.begin).first;
  }

  bool is_expandable(uint64_t place) const {
    return segment_at(place).second.is_expandable;
  }

  // The result is longer than `bytes` if the rest is not worth splitting off.
  std::optional<Range> take_cached(size_t bytes, bool expands) {
    return take(best_fit(bytes, expands), bytes, expands);
  }

  // The same from memory that it reserves now, unless it needs more than `available_bytes`.
  std::optional<Range> take_new(
      size_t bytes, bool expands, size_t available_bytes, size_t capacity_bytes) {
    const std::optional<Range> free = expands ? map_pages(bytes, available_bytes, capacity_bytes)
                                              : reserve_segment(bytes, available_bytes);
    return take(free, bytes, expands);
  }

  void give_back(Range range) {
    const size_t before = free_.bytes_ending_at(range.begin);
    count_stranded({range.begin - before, before}, -1);
    count_stranded({range.end(), free_.bytes_starting_at(range.end())}, -1);
    count_stranded(free_.add(range), +1);
  }

  // Releases each fixed segment, or each page, that is wholly free.
  void release_free() {
    for (const auto& [begin, bytes] : std::map(free_.by_begin())) {
      if (is_expandable(begin)) {
        unmap_pages({begin, bytes});
      } else if (is_whole_segment({begin, bytes})) {
        release({begin, bytes});
        segments_.erase(begin);
        --totals_.segments;
        ++calls_.segments_released;
      }
    }
  }

 private:
  // The most addresses that one expandable segment takes from the host.
  static constexpr size_t kMaxExpandableBytes = size_t{1} << 37;

  // At any scale. A program that looks at a tensor's alignment then sees the same on every run.
  static constexpr size_t kSegmentAlignment = 512;

  struct Segment {
    HostBuffer buffer;
    size_t bytes;
    bool is_expandable;
  };

  // A place for a block, and the pages to map so that it is all free.
  struct Extension {
    uint64_t begin;
    std::vector<Range> pages;
  };

  size_t page_bytes() const {
    return rules_.mebibytes(key.is_small ? 2 : 20);
  }

  const std::pair<const uint64_t, Segment>& segment_at(uint64_t place) const {
    return *std::prev(segments_.upper_bound(place));
  }

  std::optional<Range> best_fit(size_t bytes, bool expands) const {
    const auto& candidates = free_.by_bytes();
    auto best = candidates.lower_bound({bytes, 0});
    while (!expands && best != candidates.end() && is_expandable(best->second)) {
      ++best;
    }
    if (best == candidates.end()) {
      return std::nullopt;
    }
    // A range that could grow into unmapped pages counts as that long, so it is kept for later.
    const auto reach = [&](auto it) {
      return it->first + unmapped_.bytes_starting_at(it->second + it->first);
    };
    while (std::next(best) != candidates.end() && reach(std::next(best)) < reach(best)) {
      ++best;
    }
    return Range{best->second, best->first};
  }

  std::optional<Range> take(std::optional<Range> free, size_t bytes, bool expands) {
    if (!free) {
      return std::nullopt;
    }
    const Range rest{free->begin + bytes, free->bytes - bytes};
    const bool splits = rest.bytes > (key.is_small || expands ? 0 : rules_.mebibytes(1));
    const Range taken = splits ? Range{free->begin, bytes} : *free;
    count_stranded(*free, -1);
    free_.remove(taken);
    if (splits) {
      count_stranded(rest, +1);
    }
    return taken;
  }

  bool is_whole_segment(Range range) const {
    const auto segment = segments_.find(range.begin);
    return segment != segments_.end() && segment->second.bytes == range.bytes;
  }

  void count_stranded(Range range, int sign) {
    if (range.bytes > 0 && !is_expandable(range.begin) && !is_whole_segment(range)) {
      totals_.stranded_ranges += sign;
      totals_.stranded_bytes += sign * static_cast<int64_t>(range.bytes);
    }
  }

  // See Note [Places].
  Range add_segment(HostBuffer buffer, size_t bytes, bool expandable) {
    const Range range{round_up(last_end_ + 1, page_bytes()), bytes};
    last_end_ = range.end();
    segments_.emplace(range.begin, Segment{std::move(buffer), bytes, expandable});
    return range;
  }

  void reserve(Range range) {
    free_.add(range);
    totals_.reserved_bytes += static_cast<int64_t>(range.bytes);
  }

  void release(Range range) {
    free_.remove(range);
    totals_.reserved_bytes -= static_cast<int64_t>(range.bytes);
  }

  std::optional<Range> reserve_segment(size_t bytes, size_t available_bytes) {
    const size_t length = rules_.segment_bytes_for(bytes);
    if (length > available_bytes) {
      return std::nullopt;
    }
    const Range segment =
        add_segment(host_buffer(length, kSegmentAlignment), length, /*expandable=*/false);
    reserve(segment);
    ++totals_.segments;
    ++calls_.segments_reserved;
    return segment;
  }

  std::optional<Range> map_pages(size_t bytes, size_t available_bytes, size_t capacity_bytes) {
    std::optional<Extension> extension = lowest_extension(bytes);
    if (!extension) {
      if (round_up(bytes, page_bytes()) > available_bytes) {
        return std::nullopt;
      }
      const size_t usual = std::min(capacity_bytes + capacity_bytes / 8, kMaxExpandableBytes);
      const size_t length = round_up(std::max(usual, bytes), page_bytes());
      unmapped_.add(add_segment(sparse_host_buffer(length), length, /*expandable=*/true));
      extension = lowest_extension(bytes);
    }
    size_t needed_bytes = 0;
    for (const Range& pages : extension->pages) {
      needed_bytes += pages.bytes;
    }
    if (needed_bytes > available_bytes) {
      return std::nullopt;
    }
    for (const Range& pages : extension->pages) {
      unmapped_.remove(pages);
      reserve(pages);
      ++calls_.maps;
      calls_.pages += static_cast<int64_t>(pages.bytes / page_bytes());
    }
    return Range{extension->begin, free_.bytes_starting_at(extension->begin)};
  }

  // The first run of free and unmapped ranges that is long enough.
  std::optional<Extension> lowest_extension(size_t bytes) const {
    for (const auto& hole : unmapped_.by_begin()) {
      uint64_t place = hole.first;
      Extension extension{place - free_.bytes_ending_at(place), {}};
      const uint64_t end = extension.begin + bytes;
      while (place < end) {
        const size_t hole_bytes = unmapped_.bytes_starting_at(place);
        if (hole_bytes == 0) {
          break;  // a block is in the way, or the segment ends
        }
        extension.pages.push_back(
            {place, std::min(hole_bytes, round_up(end - place, page_bytes()))});
        place += hole_bytes;
        place += free_.bytes_starting_at(place);
      }
      if (place >= end) {
        return extension;
      }
    }
    return std::nullopt;
  }

  void unmap_pages(Range free) {
    const uint64_t begin = round_up(free.begin, page_bytes());
    const uint64_t end = free.end() / page_bytes() * page_bytes();
    if (begin >= end) {
      return;
    }
    release({begin, end - begin});
    ++calls_.unmaps;
    calls_.pages += static_cast<int64_t>((end - begin) / page_bytes());
    const Range hole = unmapped_.add({begin, end - begin});
    if (is_whole_segment(hole)) {
      unmapped_.remove(hole);
      segments_.erase(hole.begin);
    }
  }

  SizeRules rules_;
  Totals totals_;
  DriverCalls calls_;
  std::map<uint64_t, Segment> segments_;
  uint64_t last_end_ = 0;
  Ranges free_;
  Ranges unmapped_;
};

}  // namespace sim
