// The running totals, which live in the Python object that users read and may reset.
#pragma once

#include <array>

#include "offload/base/python_calls.h"

namespace tse::offload {

// Why saved bytes stayed. `Reason` in offload/stats.py has the same names.
enum class Reason {
  kParameter,
  kInUse,
  kNewest,
  kFits,
  kSmall,
  kPaused,
  kUnsupported,
  kNotOwned,
  kNoTier,
  kCannotLeave
};

enum class Total { kOffloaded, kRestored, kRecomputed };

class Stats {
 public:
  explicit Stats(py::object totals) : totals_(std::move(totals)) {}

  static py::handle name_of(Reason reason) {
    static const auto names = lasting(
        "parameter",
        "in use",
        "newest",
        "fits",
        "small",
        "paused",
        "unsupported",
        "not owned",
        "disk not enabled",
        "not recomputable");
    return names[size_t(reason)];
  }

  void add(Total total, size_t nbytes) const {
    static const auto names = lasting("bytes_offloaded", "bytes_restored", "bytes_recomputed");
    const py::handle name = names[size_t(total)];
    totals_.attr(name) = py::getattr(totals_, name) + py::object(py::int_(nbytes));
  }

  void add_kept(Reason reason, int64_t nbytes) const {
    static const auto names = lasting("bytes_kept");
    const py::object kept = totals_.attr(names[0]);
    const py::handle key = name_of(reason);
    PyObject* before = PyDict_GetItem(kept.ptr(), key.ptr());
    nbytes += before == nullptr ? 0 : py::handle(before).cast<int64_t>();
    if (nbytes != 0) {
      PyDict_SetItem(kept.ptr(), key.ptr(), py::int_(nbytes).ptr());
    } else if (before != nullptr) {
      PyDict_DelItem(kept.ptr(), key.ptr());
    }
  }

  double stall_seconds() const {
    static const auto names = lasting("stall_seconds");
    const py::error_scope keeps_the_current_exception;
    const double seconds = PyFloat_AsDouble(py::getattr(totals_, names[0], py::float_(0.0)).ptr());
    PyErr_Clear();  // The user may have put anything there, and a destructor may be asking.
    return seconds;
  }

  int64_t failed_write_bytes() const {
    return totals_.attr(interned("bytes_kept"))
        .attr(interned("get"))("write failed", 0)
        .cast<int64_t>();
  }

 private:
  // For the names that every save needs, which are made once and never freed.
  template <typename... Names>
  static std::array<py::handle, sizeof...(Names)> lasting(Names... names) {
    return {interned(names).release()...};
  }

  py::object totals_;
};

}  // namespace tse::offload
