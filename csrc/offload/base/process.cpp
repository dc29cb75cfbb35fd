#include "process.h"

#include <chrono>

#if __has_include(<pthread.h>)
#include <pthread.h>
#endif

namespace tse::offload {
namespace {

int forks_so_far() {
  static int forks = 0;
#if __has_include(<pthread.h>)
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
#endif
  return forks;
}

thread_local int own_ops_depth = 0;

c10::impl::LocalDispatchKeySet plain_dispatch() {
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = c10::default_included_set;
  keys.excluded_ = c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                   c10::autocast_dispatch_keyset | c10::python_ks;
  return keys;
}

}  // namespace

Birthplace::Birthplace() : forks_(forks_so_far()) {}

bool Birthplace::is_inherited() const {
  return forks_ != forks_so_far();
}

OwnOps::OwnOps() : keys_(plain_dispatch()) {
  ++own_ops_depth;
}

OwnOps::~OwnOps() {
  --own_ops_depth;
}

bool OwnOps::are_running() {
  return own_ops_depth > 0;
}

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace tse::offload
