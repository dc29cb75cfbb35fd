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
// starts lanes of its own, leaves the device alone when it frees an inherited record, and raises if
// it is asked for bytes that only the parent can read.
#pragma once

#include <ATen/core/Tensor.h>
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

// An attribute's name. With a new string for each call, Python's cache of lookups would never hit,
// and would fill up with those strings.
inline py::object interned(const char* name) {
  return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
}

// A Python callable that is made for one use. With the pybind11 of torch 2.11, each
// py::cpp_function leaves an object behind.
using CallableBody = std::function<py::object(const py::tuple& arguments)>;
py::object make_callable(CallableBody body);

// Issues a RuntimeWarning, which the user's filters may turn into an exception.
void warn(const std::string& message);

c10::Storage allocate_storage(c10::Device device, size_t nbytes);

at::Tensor tensor_on(
    const c10::Storage& storage,
    c10::ScalarType dtype,
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    int64_t offset);

inline at::Tensor byte_tensor(const c10::Storage& storage, size_t start, size_t nbytes) {
  return tensor_on(storage, at::kByte, {int64_t(nbytes)}, {1}, int64_t(start));
}

// A new storage of `stop` bytes that has a copy of the range at the same offset.
c10::Storage clone_range(const c10::Storage& storage, size_t start, size_t stop);

}  // namespace tse::offload
