#include "storage_lock.h"

#include <c10/macros/Macros.h>
#include <pthread.h>
#include <pybind11/pybind11.h>

#include <optional>

namespace tse {
namespace {

std::recursive_mutex& storage_op_mutex() {
  static std::recursive_mutex* mutex = [] {
    // A forked child gets a new mutex, because the thread that held the old one is not there.
    pthread_atfork(nullptr, nullptr, [] { mutex = new std::recursive_mutex; });
    return new std::recursive_mutex;
  }();
  return *mutex;
}

}  // namespace

StorageLock::StorageLock() : lock_(storage_op_mutex(), std::try_to_lock) {
  if (C10_UNLIKELY(!lock_.owns_lock())) {
    std::optional<pybind11::gil_scoped_release> without_gil;
    if (PyGILState_Check()) {
      without_gil.emplace();
    }
    lock_.lock();
  }
}

}  // namespace tse
