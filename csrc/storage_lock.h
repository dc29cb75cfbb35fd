#pragma once

#include <mutex>

namespace tse {

// Note [One storage op at a time]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A swap that raced with another op on the same tensor could free a storage twice, so each front
// end holds this lock for the length of a call. The GIL cannot serve as that lock: a dispatcher op
// may run on a C++ thread whose creator holds the GIL while it waits for the answer.
//
// The lock's holder may need Python, to ask a subclass for its sizes or to free a storage's Python
// object. A thread therefore never waits for the lock with the GIL held, and may lock it twice.
class StorageLock {
 public:
  StorageLock();

 private:
  std::unique_lock<std::recursive_mutex> lock_;
};

}  // namespace tse
