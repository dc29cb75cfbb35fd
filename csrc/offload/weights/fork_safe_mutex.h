#pragma once

#include <mutex>

#if __has_include(<pthread.h>)
#include <pthread.h>
#endif

namespace tse::offload {

// The process's one mutex for `Guarded`. It is never destroyed, and a forked child finds it free.
template <typename Guarded>
std::mutex& fork_safe_mutex() {
  static auto* mutex = [] {
#if __has_include(<pthread.h>)
    const auto unlock = [] { fork_safe_mutex<Guarded>().unlock(); };
    pthread_atfork([] { fork_safe_mutex<Guarded>().lock(); }, unlock, unlock);
#endif
    return new std::mutex;
  }();
  return *mutex;
}

}  // namespace tse::offload
