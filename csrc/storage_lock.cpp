#include "storage_lock.h"

#include <pthread.h>
#include <pybind11/pybind11.h>

#include <optional>

namespace tse {

std::atomic<std::thread::id> StorageLock::holder_ = [] {
  // The thread that held the lock is not there in a forked child.
  pthread_atfork(nullptr, nullptr, [] { holder_ = std::thread::id(); });
  return std::thread::id();
}();

bool StorageLock::wait_unless_held_by_this_thread() {
  if (holder_ == std::this_thread::get_id()) {
    return false;
  }
  const bool has_gil = PyGILState_Check();
  do {
    // The GIL is taken back before each try, so that the holder never has to wait for it here.
    std::optional<pybind11::gil_scoped_release> without_gil;
    if (has_gil) {
      without_gil.emplace();
    }
    std::this_thread::yield();
  } while (!try_lock());
  return true;
}

}  // namespace tse
