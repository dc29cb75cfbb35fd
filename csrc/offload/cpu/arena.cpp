#include "arena.h"

#if __has_include(<sys/mman.h>)

#include <c10/core/CPUAllocator.h>
#include <c10/util/llvmMathExtras.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "arena_cache.h"

namespace tse::arena {
namespace {

using Clock = std::chrono::steady_clock;

// Rounding up to whole pages wastes at most a fifth of a block of this size.
constexpr size_t kLeastBlockBytes = 16 << 10;
constexpr size_t kMinSlackBytes = 4 << 20;
constexpr auto kIdleTime = std::chrono::seconds(3);
// Each block, cached run and moved chunk may be a mapping of its own. These keep the first two to a
// quarter of Linux's default limit (vm.max_map_count), and the third to an eighth.
constexpr size_t kMaxBlocksAndRuns = 16384;
constexpr uint64_t kMaxMovableBytes = uint64_t{8192} * kChunkBytes;

size_t excess(size_t value, size_t limit) {
  return value - std::min(value, limit);
}

// Note [Dense and lazy blocks]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A dense block is resident from the start, on huge pages where there are any, and its pages are
// cached when it is freed. That is why cached bytes are resident bytes. But a program may allocate
// far more than it writes, and malloc charges it only for what it writes. So the arena grows
// through lazy blocks: plain mappings, which are measured and unmapped when they are freed. New
// pages go into a dense block only if the last lazy block of about its size was written in full,
// and only until the dense blocks add up to what such lazy blocks did. Training repeats itself, so
// its blocks are all dense by the second or third step.
enum class Usage : uint8_t { kUnknown, kSparse, kFull };

struct Allocation {
  size_t bytes;
  bool dense;
};

// Note [The arena stays installed]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// oneDNN frees memory through the raw_deleter of whichever CPU allocator is installed at that
// moment, not of the one that allocated it. So the arena is never uninstalled, and its one deleter
// takes torch's blocks as well as its own. When it is not serving, it passes every call on.
//
// One mutex guards everything but the atomics. Whenever it is free, the cache is within
// cache_limit(), and a cache that is not empty has a thread that will give it back.
class Arena final : public c10::Allocator {
 public:
  static Arena& instance() {
    static auto* arena = new Arena;  // Never destroyed: tensors outlive static destructors.
    return *arena;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const bool ours = bytes >= min_block_bytes_ && bytes <= PTRDIFF_MAX;
    if (void* data = ours ? take(round_up(bytes, pages::page_bytes())) : nullptr) {
      c10::profiledCPUMemoryReporter().New(data, bytes);
      return {data, data, &deallocate, c10::Device(c10::kCPU)};
    }
    try {
      return c10::GetDefaultCPUAllocator()->allocate(bytes);
    } catch (const c10::Error&) {
      ++failures_;
      // Under a limit on the process's memory, the cache may be what is in the way.
      if (stats().cached_bytes == 0) {
        throw;
      }
      trim(0);
      return c10::GetDefaultCPUAllocator()->allocate(bytes);
    }
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return &deallocate;
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

  void acquire(size_t min_bytes) {
    const bool is_first = leases_++ == 0;
    min_block_bytes_ = std::max(
        kLeastBlockBytes,
        std::min(min_bytes, is_first ? kUsualBlockBytes : min_block_bytes_.load()));
    if (is_first) {
      const std::lock_guard<std::mutex> lock(mutex_);
      if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
        c10::SetCPUAllocator(this);
      }
      postpone_idleness();
    }
  }

  void release() {
    if (--leases_ == 0) {
      postpone_idleness();
    }
  }

  Stats stats() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return {leases_ > 0 && c10::GetCPUAllocator() == this, live_bytes_, cache_.bytes(), failures_};
  }

  size_t take_peak_live_bytes() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return std::exchange(peak_live_bytes_, live_bytes_);
  }

  void trim(size_t keep_cached_bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    trim_locked(keep_cached_bytes);
  }

 private:
  Arena() {
    // A child must not inherit the mutex from a thread that it does not have, nor a cache that no
    // thread will give back. The parent would have to copy those pages at its next write, too.
    pthread_atfork(
        [] {
          instance().mutex_.lock();
          instance().cache_.shrink(0);
        },
        [] { instance().mutex_.unlock(); },
        [] {
          instance().watched_ = false;
          instance().mutex_.unlock();
        });
  }

  static void deallocate(void* data) {
    const bool may_be_ours = reinterpret_cast<uintptr_t>(data) % pages::page_bytes() == 0;
    if (!may_be_ours || !instance().give_back(data)) {
      c10::GetDefaultCPUAllocator()->raw_deallocate(data);
    }
  }

  // Returns null if the block is to come from torch's allocator.
  void* take(size_t bytes) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (leases_ > 0) {
      postpone_idleness();
    } else if (cache_.bytes() == 0) {
      return nullptr;
    }
    if (blocks_.size() + cache_.run_count() >= kMaxBlocksAndRuns) {
      return nullptr;
    }
    const bool dense = should_be_dense(bytes);
    auto placed = place(bytes, dense);
    if (!placed.block) {
      cache_.shrink(0);
      if (placed = place(bytes, dense); !placed.block) {
        return nullptr;
      }
    }
    blocks_.emplace(placed.block.data(), Allocation{bytes, dense});
    live_bytes_ += bytes;
    dense_bytes_ += dense ? bytes : 0;
    peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_);
    high_water_bytes_ = std::max(high_water_bytes_, live_bytes_);
    settle_cache();
    lock.unlock();
    pages::populate(placed.fresh);
    return placed.block.data();
  }

  // See Note [Dense and lazy blocks].
  bool should_be_dense(size_t bytes) {
    const Usage usage = usage_of(bytes);
    if (usage == Usage::kSparse) {
      return false;
    }
    return bytes <= cache_.bytes() ||
           (usage == Usage::kFull && dense_bytes_ + bytes <= proven_bytes_ + slack_bytes());
  }

  Cache::Assembled place(size_t bytes, bool dense) {
    if (!dense) {
      return {pages::map(bytes), {}};
    }
    if (const Span block = cache_.take(bytes)) {
      return {block, {}};
    }
    // Half of the slack is left for the gaps that open up between blocks.
    const size_t limit_bytes = excess(room_bytes(), bytes) + slack_bytes() / 2;
    return cache_.assemble(bytes, limit_bytes, dense_bytes_ + cache_.bytes() <= kMaxMovableBytes);
  }

  // Returns false if the block is not the arena's.
  bool give_back(void* data) {
    std::unique_lock<std::mutex> lock(mutex_);
    const auto entry = blocks_.extract(data);
    if (entry.empty()) {
      return false;
    }
    const Span block{reinterpret_cast<uintptr_t>(data), entry.mapped().bytes};
    c10::profiledCPUMemoryReporter().Delete(data);
    if (entry.mapped().dense) {
      live_bytes_ -= block.bytes;
      dense_bytes_ -= block.bytes;
      cache_.add(block);
      settle_cache();
      return true;
    }
    lock.unlock();
    const bool full = pages::resident_bytes(block) >= block.bytes - block.bytes / 8;
    pages::unmap(block);
    lock.lock();
    live_bytes_ -= block.bytes;
    usage_of(block.bytes) = full ? Usage::kFull : Usage::kSparse;
    if (full) {
      proven_bytes_ += std::min(block.bytes, excess(high_water_bytes_, proven_bytes_));
    }
    return true;
  }

  // Sizes are told apart in steps of a quarter of a power of two.
  Usage& usage_of(size_t bytes) {
    const size_t exponent = c10::llvm::Log2_64(bytes);
    return usage_[4 * exponent + (bytes >> (exponent - 2)) % 4];
  }

  size_t slack_bytes() const {
    return std::max(kMinSlackBytes, high_water_bytes_ / 128);
  }

  // How much could be cached without making the process larger than it has been. The high-water
  // mark alone would not say, as it includes the unwritten pages of lazy blocks.
  size_t room_bytes() const {
    return std::min(high_water_bytes_ - live_bytes_, excess(proven_bytes_, dense_bytes_));
  }

  size_t cache_limit() const {
    return room_bytes() + slack_bytes();
  }

  void trim_locked(size_t keep_cached_bytes) {
    cache_.shrink(keep_cached_bytes);
    high_water_bytes_ = live_bytes_ + std::min(high_water_bytes_ - live_bytes_, keep_cached_bytes);
    if (keep_cached_bytes == 0) {  // What runs next should not pay for the last program's habits.
      std::replace(usage_.begin(), usage_.end(), Usage::kSparse, Usage::kUnknown);
    }
  }

  void postpone_idleness() {
    idle_at_ = Clock::now() + kIdleTime;
  }

  // Restores the class's invariants after a change.
  void settle_cache() {
    cache_.shrink(cache_limit());
    if (cache_.bytes() == 0 || watched_) {
      return;
    }
    if (Clock::now() < idle_at_.load()) {
      try {
        std::thread(&Arena::give_back_when_idle, this).detach();
        watched_ = true;
        return;
      } catch (const std::exception&) {
        // The process can have no more threads, so the arena does without a cache.
      }
    }
    trim_locked(0);
  }

  void give_back_when_idle() {
    while (Clock::now() < idle_at_.load()) {
      std::this_thread::sleep_until(idle_at_.load());
    }
    const std::lock_guard<std::mutex> lock(mutex_);
    trim_locked(0);
    watched_ = false;
  }

  std::atomic<int64_t> leases_{0}, failures_{0};
  std::atomic<size_t> min_block_bytes_{kUsualBlockBytes};
  std::atomic<Clock::time_point> idle_at_{Clock::time_point()};

  std::mutex mutex_;
  Cache cache_;
  bool watched_ = false;  // Whether a thread is in give_back_when_idle.
  std::unordered_map<void*, Allocation> blocks_;
  size_t live_bytes_ = 0;
  size_t dense_bytes_ = 0;  // The part of live_bytes_ that is in dense blocks.
  size_t peak_live_bytes_ = 0;
  size_t high_water_bytes_ = 0;  // Never below live_bytes_.
  size_t proven_bytes_ = 0;      // How much the program has been seen to write.
  std::array<Usage, 4 * 64> usage_{};
};

}  // namespace

void acquire(size_t min_bytes) {
  Arena::instance().acquire(min_bytes);
}

void release() {
  Arena::instance().release();
}

Stats stats() {
  return Arena::instance().stats();
}

size_t take_peak_live_bytes() {
  return Arena::instance().take_peak_live_bytes();
}

void trim(size_t keep_cached_bytes) {
  Arena::instance().trim(keep_cached_bytes);
}

}  // namespace tse::arena

#else

namespace tse::arena {

void acquire(size_t /*min_bytes*/) {}
void release() {}
Stats stats() {
  return {false, 0, 0, 0};
}
size_t take_peak_live_bytes() {
  return 0;
}
void trim(size_t /*keep_cached_bytes*/) {}

}  // namespace tse::arena

#endif
