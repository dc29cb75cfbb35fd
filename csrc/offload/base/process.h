// How the engine lives in a process: threads, interrupts, forks, and the user's modes.
//
// Note [The GIL is the lock]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~
// Saved-tensor hooks are called with the GIL, and it guards all of the engine's state. Whatever may
// take long gives it up: a wait for the disk, a blocking copy, a replay. So a stall on one thread
// or device holds up no other. In return, other threads may run during any call into Python or a
// tier, and whenever a tensor or a storage is dropped. Across such a point, code holds a record by
// a shared_ptr and a `Claim`, and holds no iterator.
//
// Note [Interrupts and forks]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Ctrl-C arrives as an exception from a call into Python. A record changes state only after the
// call that moves its bytes has returned, so an interrupt can cost memory but never data.
//
// A forked child has its parent's records, but not its threads, its spill files or its devices. It
// starts movers of its own, leaves the device alone when it frees an inherited record, and raises
// if it is asked for bytes that only the parent can read.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/utils/pybind.h>

namespace tse::offload {

// Remembers which process it was made in.
class Birthplace {
 public:
  Birthplace();
  bool is_inherited() const;

 private:
  int forks_;
};

// While it lives, this thread's ops are the engine's own. Autograd, autocast, the user's modes and
// transforms, and our op observer do not see them.
class OwnOps {
 public:
  OwnOps();
  ~OwnOps();
  static bool are_running();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
};

// A named range in torch.profiler. It is nearly free when nothing is being profiled.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name) : range_(at::RecordScope::USER_SCOPE) {
    if (range_.isActive()) {
      range_.before(name);
    }
  }

 private:
  at::RecordFunction range_;
};

double now_seconds();

}  // namespace tse::offload
