// The caching behind both allocators.
#pragma once

#include <c10/core/Allocator.h>

#include <cstdlib>
#include <limits>
#include <map>
#include <memory>
#include <utility>

#include "race_detector.h"

namespace sim {

struct Block {
  std::unique_ptr<char, decltype(&std::free)> data;
  size_t bytes;
  std::optional<StreamIndex> owner;  // none for pinned memory
  std::optional<AccessLog> log;      // none while the block is cached
  StreamSet recorded_streams;
  double reusable_at_seconds = 0;
};

// The memory of one device, or the pinned memory. A freed block serves a later request of the same
// size and stream, once the streams recorded on it have finished what they had queued at the free.
class BlockCache {
 public:
  c10::CachingAllocator::Stat allocations;
  c10::CachingAllocator::Stat allocated_bytes;
  c10::CachingAllocator::Stat reserved_bytes;
  int64_t retries = 0;
  int64_t failures = 0;

  explicit BlockCache(size_t alignment_bytes) : alignment_bytes_(alignment_bytes) {}

  Block& allocate(
      size_t bytes,
      std::optional<StreamIndex> owner,
      Timeline& timeline,
      int64_t capacity_bytes = std::numeric_limits<int64_t>::max()) {
    if (reserved_bytes.current > capacity_bytes) {  // the capacity has been lowered
      make_room(0, capacity_bytes, timeline);
    }
    Block* block = take_cached(bytes, owner, timeline.now_seconds());
    if (!block) {
      make_room(bytes, capacity_bytes, timeline);
      block = reserve(bytes, owner);
    }
    block->log.emplace(owner, owner ? timeline.tail(*owner) : timeline.host());
    allocations.increase(1);
    allocated_bytes.increase(bytes);
    return *block;
  }

  void free(Block& block, const Timeline& timeline, Reports& reports) {
    block.log->check_free(timeline, block.recorded_streams, reports);
    block.log.reset();
    for (StreamIndex stream = 0; stream < kStreams; ++stream) {
      if (block.recorded_streams[stream] && stream != block.owner) {
        block.reusable_at_seconds =
            std::max(block.reusable_at_seconds, timeline.tail(stream).seconds);
      }
    }
    block.recorded_streams.reset();
    cached_.emplace(Pool{block.owner, block.bytes}, &block);
    allocations.decrease(1);
    allocated_bytes.decrease(block.bytes);
  }

  // The allocated block that holds `address`, if any.
  Block* find(const void* address) {
    const auto* byte = static_cast<const char*>(address);
    const auto nearest = blocks_.lower_bound(byte);
    if (nearest == blocks_.end()) {
      return nullptr;
    }
    auto& [start, block] = *nearest;
    return block.log && byte < start + block.bytes ? &block : nullptr;
  }

  void release_cached(double reusable_by_seconds = std::numeric_limits<double>::infinity()) {
    std::erase_if(cached_, [&](const auto& entry) {
      const Block& block = *entry.second;
      if (block.reusable_at_seconds > reusable_by_seconds) {
        return false;
      }
      reserved_bytes.decrease(block.bytes);
      blocks_.erase(block.data.get());
      return true;
    });
  }

  void reset_peaks() {
    for (auto* stat : {&allocations, &allocated_bytes, &reserved_bytes}) {
      stat->reset_peak();
    }
  }

  void reset_totals() {
    retries = failures = 0;
    for (auto* stat : {&allocations, &allocated_bytes, &reserved_bytes}) {
      stat->reset_accumulated();
    }
  }

 private:
  using Pool = std::pair<std::optional<StreamIndex>, size_t>;

  Block* take_cached(size_t bytes, std::optional<StreamIndex> owner, double now_seconds) {
    for (auto [it, end] = cached_.equal_range({owner, bytes}); it != end; ++it) {
      if (it->second->reusable_at_seconds <= now_seconds) {
        return cached_.extract(it).mapped();
      }
    }
    return nullptr;
  }

  // Idle blocks go at no cost, since CUDA's allocator would have split and merged them. Blocks
  // that a recorded stream still uses make the host wait, as they do there.
  void make_room(size_t bytes, int64_t capacity_bytes, Timeline& timeline) {
    const auto fits = [&] {
      return std::cmp_less_equal(reserved_bytes.current + bytes, capacity_bytes);
    };
    if (!fits()) {
      release_cached(timeline.now_seconds());
    }
    if (!fits()) {
      ++retries;
      Moment idle;  // It holds a time only: nobody may rely on a retry to order their streams.
      for (const auto& [pool, block] : cached_) {
        idle.seconds = std::max(idle.seconds, block->reusable_at_seconds);
      }
      timeline.host_wait(idle);
      release_cached();
    }
    failures += !fits();
    TORCH_CHECK_WITH(
        OutOfMemoryError,
        fits(),
        "the simulated device is out of memory: ",
        allocated_bytes.current,
        " of its ",
        capacity_bytes,
        " bytes are allocated, and the request does not fit");
  }

  Block* reserve(size_t bytes, std::optional<StreamIndex> owner) {
    void* memory = nullptr;
    TORCH_CHECK_WITH(
        OutOfMemoryError,
        posix_memalign(&memory, alignment_bytes_, bytes) == 0,
        "the simulated device is out of memory: tried to allocate ",
        bytes,
        " bytes");
    reserved_bytes.increase(bytes);
    auto* data = static_cast<char*>(memory);
    return &blocks_.emplace(data, Block{{data, &std::free}, bytes, owner}).first->second;
  }

  size_t alignment_bytes_;
  std::map<const char*, Block, std::greater<>> blocks_;  // from the highest address down
  std::multimap<Pool, Block*> cached_;
};

}  // namespace sim
