#pragma once

#include <c10/macros/Macros.h>

#include <atomic>
#include <thread>

namespace tse {

// Note [One storage op at a time]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A swap that raced with another op on the same tensor could free a storage twice, so each front
// end holds this lock for the length of a call. The GIL cannot serve as that lock: a dispatcher op
// may run on a C++ thread whose creator holds the GIL while it waits for the answer.
//
// The lock's holder may need Python, to ask a subclass for its sizes or to free a storage's Python
// object. A thread therefore never waits for the lock with the GIL held, and may lock it twice.
//
// It is a spin lock because calls are short and rarely contend. A std::recursive_mutex is too slow
// for the target of storage_use_count in benchmarks/storage_ops.py.
class StorageLock {
 public:
  StorageLock() : is_outermost_(try_lock() || wait_unless_held_by_this_thread()) {}
  StorageLock(const StorageLock&) = delete;
  StorageLock& operator=(const StorageLock&) = delete;

  ~StorageLock() {
    if (C10_LIKELY(is_outermost_)) {
      holder_.store(std::thread::id(), std::memory_order_release);
    }
  }

 private:
  static bool try_lock() {
    std::thread::id nobody;
    return holder_.compare_exchange_strong(
        nobody, std::this_thread::get_id(), std::memory_order_acquire);
  }

  // Returns whether it took the lock.
  static bool wait_unless_held_by_this_thread();

  static std::atomic<std::thread::id> holder_;
  const bool is_outermost_;
};

}  // namespace tse
