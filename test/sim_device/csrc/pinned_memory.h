// The cache behind the pinned allocator.
#pragma once

#include <c10/core/Allocator.h>

#include "blocks.h"
#include "driver.h"
#include "host_buffer.h"

namespace sim {

// A freed block serves a later request of the same size, once its copies have ended.
class PinnedMemory {
 public:
  c10::CachingAllocator::Stat allocations;
  c10::CachingAllocator::Stat reserved_bytes;

  char* allocate(size_t bytes, const Timeline& timeline, Driver& driver) {
    char* data = take_cached(bytes, timeline.now_seconds());
    if (!data) {
      const HostBuffer buffer = host_buffer(bytes, kPageBytes);
      data = buffer.get();
      buffers_.emplace(data, buffer);
      reserved_bytes.increase(bytes);
      driver.pin(static_cast<int64_t>(bytes));
    }
    blocks_.add(data, bytes, std::nullopt, timeline);
    allocations.increase(1);
    return data;
  }

  void free(const void* address, const Timeline& timeline, Reports& reports) {
    const Block& block = *find(address);
    Cached& cached = cached_.emplace(block.bytes, Cached{block.data, 0})->second;
    cached.idle_seconds = blocks_.remove(block, timeline, reports).value_or(0);
    allocations.decrease(1);
  }

  Block* find(const void* address) {
    return blocks_.find(address);
  }

  // As in torch, a block whose copies have not ended stays in the cache.
  void release_cached(const Timeline& timeline, Driver& driver) {
    const double now_seconds = timeline.now_seconds();
    std::erase_if(cached_, [&](const auto& entry) {
      const auto& [bytes, cached] = entry;
      if (cached.idle_seconds > now_seconds) {
        return false;
      }
      reserved_bytes.decrease(bytes);
      buffers_.erase(cached.data);
      driver.unpin(static_cast<int64_t>(bytes));
      return true;
    });
  }

  void reset_peaks() {
    allocations.reset_peak();
    reserved_bytes.reset_peak();
  }

  void reset_totals() {
    allocations.reset_accumulated();
    reserved_bytes.reset_accumulated();
  }

 private:
  static constexpr size_t kPageBytes = 4096;

  struct Cached {
    char* data;
    double idle_seconds;  // when its copies end
  };

  char* take_cached(size_t bytes, double now_seconds) {
    for (auto [it, end] = cached_.equal_range(bytes); it != end; ++it) {
      if (it->second.idle_seconds <= now_seconds) {
        return cached_.extract(it).mapped().data;
      }
    }
    return nullptr;
  }

  Blocks blocks_;
  std::map<const char*, HostBuffer> buffers_;
  std::multimap<size_t, Cached> cached_;
};

}  // namespace sim
