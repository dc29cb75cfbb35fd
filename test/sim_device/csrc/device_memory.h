// The memory of one device: its pools, its limits, what happens when it runs out, and statistics.
#pragma once

#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <unordered_map>
#include <utility>

#include "blocks.h"
#include "pool.h"

namespace sim {

// What tests can set, for both devices alike.
struct Card {
  int64_t capacity_bytes = int64_t{80} << 30;
  int64_t others_bytes = 0;  // held by other processes
  int64_t allocator_scale = 1;
  bool has_expandable_segments = true;

  bool expands() const {
    return has_expandable_segments &&
           c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
  }
};

class DeviceMemory {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;

  double fraction = 1;              // of the capacity, which this process may reserve
  int64_t library_bytes = 0;        // held by this process outside the allocator
  int64_t peak_reserved_bytes = 0;  // a counter of our own, which resetting torch's leaves alone

  DeviceMemory(const Card& card, Timeline& timeline, Driver& driver, const Graphs& graphs)
      : card_(card), timeline_(timeline), driver_(driver), graphs_(graphs) {
    stats_.max_split_size = -1;  // no limit
  }

  const Stats& stats() const {
    return stats_;
  }

  int64_t reserved_bytes() const {
    return stats_.reserved_bytes[kAll].current;
  }

  // What the driver could still give. Cached memory is not free, and the fraction plays no part.
  size_t free_bytes() const {
    return std::max<int64_t>(spare_bytes(), 0);
  }

  Block* find(const void* address) {
    return blocks_.find(address);
  }

  // Calls `visit(pool, range, state)` for each block, free ones too. The states have CUDA's names.
  template <typename Visit>
  void for_each_block(Visit visit) const {
    for (const auto& [data, piece] : pieces_) {
      visit(*piece.pool, piece.range, "active_allocated");
    }
    for (const auto& [seconds, piece] : awaited_) {
      visit(*piece.pool, piece.range, "active_pending_free");
    }
    for (const auto& [key, pool] : pools_) {
      for (const auto& [begin, bytes] : pool.free_ranges().by_begin()) {
        visit(pool, Range{begin, bytes}, "inactive");
      }
    }
  }

  Block& allocate(size_t requested_bytes, StreamIndex stream) {
    reclaim_until(timeline_.now_seconds());
    if (spare_bytes() < 0) {  // A test has made the card smaller than what is reserved.
      ++driver_.totals.refusals;
      release_cached();
      if (spare_bytes() < 0) {
        fail(requested_bytes);
      }
    }
    const SizeRules rules{static_cast<size_t>(card_.allocator_scale)};
    const size_t bytes = round_up(requested_bytes, rules.unit_bytes());
    const PoolKey key{stream, rules.is_small(bytes), rules.scale, graphs_.capturing_on(stream)};
    Pool& pool = pools_.try_emplace(key, key).first->second;
    std::optional<Range> range;
    counting(pool, [&] { range = pool.take_cached(bytes, card_.expands()); });
    if (!range) {
      range = take_new(pool, rules, bytes);
    }
    if (!range) {
      // As on CUDA, the retry only asks the driver again. It does not look in the cache.
      ++driver_.totals.refusals;
      release_cached();
      ++stats_.num_alloc_retries;
      range = take_new(pool, rules, bytes);
    }
    if (!range) {
      fail(requested_bytes);
    }

    char* data = pool.data_of(*range);
    const Piece piece{&pool, *range, requested_bytes};
    pieces_.emplace(data, piece);
    count_allocated(piece, +1);
    count_active(piece, +1);
    return blocks_.add(data, range->bytes, stream, timeline_);
  }

  void free(const Block& block, Reports& reports) {
    const Piece piece = pieces_.extract(block.data).mapped();
    count_allocated(piece, -1);
    if (const auto idle_seconds = blocks_.remove(block, timeline_, reports)) {
      awaited_.emplace(*idle_seconds, piece);
    } else {
      give_back(piece);
    }
  }

  // The host waits for the recorded streams, and for the work that may use what it releases.
  void release_cached() {
    if (graphs_.is_capturing()) {
      return;  // It may not wait, so a request that does not fit just fails.
    }
    ++stats_.num_sync_all_streams;
    timeline_.host_idle_until(awaited_.empty() ? 0 : awaited_.rbegin()->first);
    reclaim_until(timeline_.now_seconds());
    for (auto& entry : pools_) {
      Pool& pool = entry.second;
      if (!graphs_.alive.contains(pool.key.graph)) {
        counting(pool, [&] { pool.release_free(); });
      }
    }
  }

  void reset_peaks() {
    for_each_stat(&c10::CachingAllocator::Stat::reset_peak);
  }

  void reset_totals() {
    for_each_stat(&c10::CachingAllocator::Stat::reset_accumulated);
    stats_.num_alloc_retries = stats_.num_ooms = stats_.num_sync_all_streams = 0;
    stats_.num_device_alloc = stats_.num_device_free = 0;
  }

 private:
  using StatArray = c10::CachingAllocator::StatArray;
  using StatType = c10::CachingAllocator::StatType;
  static constexpr auto kAll = static_cast<size_t>(StatType::AGGREGATE);

  // Where a block lies.
  struct Piece {
    Pool* pool;
    Range range;
    size_t requested_bytes;
  };

  int64_t spare_bytes() const {
    const int64_t held_bytes = card_.others_bytes + library_bytes;
    return std::max<int64_t>(card_.capacity_bytes - held_bytes, 0) - reserved_bytes();
  }

  std::optional<Range> take_new(Pool& pool, SizeRules rules, size_t bytes) {
    // CUDA checks the fraction against a fixed segment, even where it would map fewer pages.
    const double wanted = static_cast<double>(reserved_bytes() + rules.segment_bytes_for(bytes));
    if (fraction < 1 && wanted > fraction * static_cast<double>(card_.capacity_bytes)) {
      return std::nullopt;
    }
    std::optional<Range> range;
    counting(pool, [&] {
      range = pool.take_new(bytes, card_.expands(), free_bytes(), card_.capacity_bytes);
    });
    return range;
  }

  [[noreturn]] void fail(size_t requested_bytes) {
    ++stats_.num_ooms;
    const int64_t allocated_bytes = stats_.allocated_bytes[kAll].current;
    C10_THROW_ERROR(
        OutOfMemoryError,
        c10::str(
            "the simulated device is out of memory: a request for ",
            requested_bytes,
            " bytes does not fit. Of its ",
            card_.capacity_bytes,
            " bytes, ",
            allocated_bytes,
            " are allocated, ",
            reserved_bytes() - allocated_bytes,
            " are reserved but not allocated, libraries hold ",
            library_bytes,
            ", and other processes hold ",
            card_.others_bytes,
            ". This process may reserve a fraction of ",
            fraction));
  }

  void reclaim_until(double seconds) {
    while (!awaited_.empty() && awaited_.begin()->first <= seconds) {
      give_back(awaited_.extract(awaited_.begin()).mapped());
    }
  }

  void give_back(const Piece& piece) {
    counting(*piece.pool, [&] { piece.pool->give_back(piece.range); });
    count_active(piece, -1);
  }

  // Counts what `change` does to the pool, and pays the driver for it.
  template <typename Change>
  void counting(Pool& pool, Change change) {
    const Pool::Totals before = pool.totals();
    change();
    const Pool::Totals& now = pool.totals();
    count(stats_.reserved_bytes, pool, now.reserved_bytes - before.reserved_bytes);
    count(stats_.segment, pool, now.segments - before.segments);
    count(stats_.inactive_split, pool, now.stranded_ranges - before.stranded_ranges);
    count(stats_.inactive_split_bytes, pool, now.stranded_bytes - before.stranded_bytes);
    peak_reserved_bytes = std::max(peak_reserved_bytes, reserved_bytes());
    const DriverCalls calls = pool.take_calls();
    stats_.num_device_alloc += calls.segments_reserved + calls.maps;
    stats_.num_device_free += calls.segments_released + calls.unmaps;
    driver_.call(calls, pool.key.stream);
  }

  void count_allocated(const Piece& piece, int64_t sign) {
    count(stats_.allocation, *piece.pool, sign);
    count(stats_.allocated_bytes, *piece.pool, sign * static_cast<int64_t>(piece.range.bytes));
  }

  // A block is active until it is back in its pool, which may be after it was freed.
  void count_active(const Piece& piece, int64_t sign) {
    count(stats_.active, *piece.pool, sign);
    count(stats_.active_bytes, *piece.pool, sign * static_cast<int64_t>(piece.range.bytes));
    count(stats_.requested_bytes, *piece.pool, sign * static_cast<int64_t>(piece.requested_bytes));
  }

  static void count(StatArray& stats, const Pool& pool, int64_t change) {
    const StatType kind = pool.key.is_small ? StatType::SMALL_POOL : StatType::LARGE_POOL;
    for (const size_t index : {kAll, static_cast<size_t>(kind)}) {
      change > 0 ? stats[index].increase(change) : stats[index].decrease(-change);
    }
  }

  void for_each_stat(void (c10::CachingAllocator::Stat::*method)()) {
    for (StatArray* stats :
         {&stats_.allocation,
          &stats_.allocated_bytes,
          &stats_.active,
          &stats_.active_bytes,
          &stats_.requested_bytes,
          &stats_.segment,
          &stats_.reserved_bytes,
          &stats_.inactive_split,
          &stats_.inactive_split_bytes}) {
      for (auto& stat : *stats) {
        (stat.*method)();
      }
    }
  }

  const Card& card_;
  Timeline& timeline_;
  Driver& driver_;
  const Graphs& graphs_;
  Stats stats_;
  Blocks blocks_;
  std::map<PoolKey, Pool> pools_;
  std::unordered_map<const char*, Piece> pieces_;  // of the blocks that are alive
  std::multimap<double, Piece> awaited_;           // freed, by when their recorded streams are done
};

}  // namespace sim
