#include "arena.h"

#if __has_include(<sys/mman.h>)

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace tse::arena {
namespace {

constexpr size_t kMinBlockBytes = 128 << 10;
constexpr size_t kMaxCachedBytes = 32 << 20;
// A quarter of Linux's default limit on a process's mappings (vm.max_map_count).
constexpr size_t kMaxLiveBlocks = 16384;

struct Block {
  void* data;
  size_t bytes;
};

size_t page_bytes() {
  static const size_t bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

size_t round_up(size_t value, size_t unit) {
  return (value + unit - 1) / unit * unit;
}

// Fresh memory, on huge pages where the system has them. They spare a block most of its page
// faults, and make direct I/O several times cheaper: the device gets a few segments rather than one
// for each page. Most blocks are smaller than a huge page, so they are cut from shared regions.
class Mapper {
 public:
  // Returns null on failure.
  void* map(size_t bytes) {
    if (bytes > kRegionBytes / 2) {
      return map_aligned(bytes);
    }
    if (bytes > spare_bytes_) {
      drop_spare();
      if ((spare_ = map_aligned(kRegionBytes)) == nullptr) {
        return nullptr;
      }
      spare_bytes_ = kRegionBytes;
    }
    spare_bytes_ -= bytes;
    return std::exchange(spare_, spare_ + bytes);
  }

  static void unmap(void* data, size_t bytes) {
#ifdef MADV_COLD
    // Linux frees part of a huge page only once it is split, which it puts off until memory is
    // short. Advice about a part of one splits it now.
    for (char* edge : {static_cast<char*>(data), static_cast<char*>(data) + bytes}) {
      if (reinterpret_cast<uintptr_t>(edge) % kHugePageBytes != 0) {
        madvise(edge == data ? edge : edge - page_bytes(), page_bytes(), MADV_COLD);
      }
    }
#endif
    munmap(data, bytes);
  }

  void drop_spare() {
    if (spare_bytes_ != 0) {
      unmap(spare_, std::exchange(spare_bytes_, 0));
    }
  }

 private:
  static constexpr size_t kHugePageBytes = 2 << 20;
  static constexpr size_t kRegionBytes = 16 << 20;

  static char* map_aligned(size_t bytes) {
    void* mapped = mmap(
        nullptr,
        bytes + kHugePageBytes,
        PROT_READ | PROT_WRITE,
        MAP_PRIVATE | MAP_ANONYMOUS,
        -1,
        0);
    if (mapped == MAP_FAILED) {
      return nullptr;
    }
    const auto address = reinterpret_cast<uintptr_t>(mapped);
    const size_t lead = round_up(address, kHugePageBytes) - address;
    char* data = static_cast<char*>(mapped) + lead;
    if (lead != 0) {
      munmap(mapped, lead);
    }
    munmap(data + bytes, kHugePageBytes - lead);
#ifdef MADV_HUGEPAGE
    madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return data;
  }

  char* spare_ = nullptr;  // The rest of the current region.
  size_t spare_bytes_ = 0;
};

// Note [The pool stays installed]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// oneDNN frees memory through the raw_deleter of whichever CPU allocator is installed at that
// moment, not of the one that allocated it. So the pool is never uninstalled, and its one deleter
// takes torch's blocks as well as its own. When it is not serving, it passes every call on.
class BlockPool final : public c10::Allocator {
 public:
  static BlockPool& instance() {
    static auto* pool = new BlockPool;  // Never destroyed: tensors outlive static destructors.
    return *pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const bool ours = bytes >= kMinBlockBytes && bytes <= PTRDIFF_MAX && users_ > 0;
    void* data = ours ? take(round_up(bytes, page_bytes())) : nullptr;
    if (data == nullptr) {
      return c10::GetDefaultCPUAllocator()->allocate(bytes);
    }
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, &deallocate, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return &deallocate;
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

  void add_user() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
      c10::SetCPUAllocator(this);
    }
    ++users_;
  }

  void remove_user() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (--users_ == 0) {
      shrink_cache(0);
      mapper_.drop_spare();
    }
  }

  Stats stats() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return {users_ > 0 && c10::GetCPUAllocator() == this, live_bytes_, cached_bytes_};
  }

  size_t take_peak_live_bytes() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return std::exchange(peak_live_bytes_, live_bytes_);
  }

  void trim(size_t keep_cached_bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    shrink_cache(keep_cached_bytes);
  }

 private:
  BlockPool() {
    // A child must not inherit the mutex from a thread that it does not have.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static void deallocate(void* data) {
    const bool may_be_ours = reinterpret_cast<uintptr_t>(data) % page_bytes() == 0;
    if (!may_be_ours || !instance().give_back(data)) {
      c10::GetDefaultCPUAllocator()->raw_deallocate(data);
    }
  }

  void* take(size_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (live_.size() >= kMaxLiveBlocks) {
      return nullptr;
    }
    // The newest block of the size is the likeliest to be in the processor's cache.
    const auto cached = std::find_if(
        cache_.rbegin(), cache_.rend(), [&](const Block& block) { return block.bytes == bytes; });
    void* data = nullptr;
    if (cached != cache_.rend()) {
      data = cached->data;
      cached_bytes_ -= bytes;
      cache_.erase(std::next(cached).base());
    } else {
      // A block too large to cache is likely to set the process's peak. Don't add to that.
      if (bytes > kMaxCachedBytes) {
        shrink_cache(0);
      }
      data = mapper_.map(bytes);
    }
    if (data != nullptr) {
      live_.emplace(data, bytes);
      live_bytes_ += bytes;
      peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_);
    }
    return data;
  }

  // Returns false if the block is not the pool's.
  bool give_back(void* data) {
    std::unique_lock<std::mutex> lock(mutex_);
    const auto entry = live_.extract(data);
    if (entry.empty()) {
      return false;
    }
    const size_t bytes = entry.mapped();
    live_bytes_ -= bytes;
    c10::profiledCPUMemoryReporter().Delete(data);
    if (users_ > 0 && bytes <= kMaxCachedBytes) {
      shrink_cache(kMaxCachedBytes - bytes);
      cache_.push_back({data, bytes});
      cached_bytes_ += bytes;
    } else {
      lock.unlock();
      Mapper::unmap(data, bytes);
    }
    return true;
  }

  void shrink_cache(size_t limit_bytes) {
    auto block = cache_.begin();
    for (; cached_bytes_ > limit_bytes; ++block) {
      Mapper::unmap(block->data, block->bytes);
      cached_bytes_ -= block->bytes;
    }
    cache_.erase(cache_.begin(), block);
  }

  std::mutex mutex_;
  std::atomic<int> users_{0};
  Mapper mapper_;
  std::unordered_map<void*, size_t> live_;
  std::vector<Block> cache_;  // Oldest first.
  size_t cached_bytes_ = 0;
  size_t live_bytes_ = 0;
  size_t peak_live_bytes_ = 0;
};

}  // namespace

void acquire() {
  BlockPool::instance().add_user();
}

void release() {
  BlockPool::instance().remove_user();
}

Stats stats() {
  return BlockPool::instance().stats();
}

size_t take_peak_live_bytes() {
  return BlockPool::instance().take_peak_live_bytes();
}

void trim(size_t keep_cached_bytes) {
  BlockPool::instance().trim(keep_cached_bytes);
}

}  // namespace tse::arena

#else

namespace tse::arena {

void acquire() {}
void release() {}
Stats stats() {
  return {false, 0, 0};
}
size_t take_peak_live_bytes() {
  return 0;
}
void trim(size_t /*keep_cached_bytes*/) {}

}  // namespace tse::arena

#endif
