// All that the engine asks of this package's Python code, with its types. No other file names an
// attribute of one of those objects. Any of these calls may let other threads in, and may throw.
#pragma once

#include <array>
#include <optional>

#include "offload/plan/facts.h"
#include "python_calls.h"

namespace tse::offload {

using plan::Window;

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

// An OffloadStats of offload/stats.py: the running totals, which users read and may reset.
class Stats {
 public:
  explicit Stats(py::object totals) : totals_(std::move(totals)) {}

  static py::handle name_of(Reason reason);
  void add(Total total, size_t nbytes) const;
  void add_kept(Reason reason, int64_t nbytes) const;
  double stall_seconds() const;
  int64_t failed_write_bytes() const;

 private:
  py::object totals_;
};

// Pieces of host memory that count as one run of bytes, and what keeps them alive.
struct HostBytes {
  std::shared_ptr<void> owner;
  std::vector<std::pair<char*, size_t>> pieces;
};

// These three are the Job, the Spill and the Disk of offload/_disk/. Unless `wait_for_device` is
// None, the I/O thread calls it before it touches the memory.
struct PyRead {
  explicit operator bool() const {
    return bool(job);
  }
  bool has_succeeded() const;

  py::object job;  // Dropping it stops the read.
};

struct PySpill {
  bool is_done() const;
  void finish() const;
  PyRead start_read(HostBytes target, const py::object& wait_for_device) const;
  void finish_read(const PyRead& read) const;

  py::object spill;
};

struct PyDisk {
  PySpill write(HostBytes source, const py::object& wait_for_device) const;
  double seconds_per_byte() const;  // 0 until something has been written.

  py::object disk;
};

// A DeviceLimit of offload/_limits.py.
struct PyLimit {
  // The stated limit, and the most that the process could have on the device.
  std::pair<std::optional<size_t>, size_t> begin_step(size_t used_bytes) const;
  bool is_worth_a_warning(size_t peak_bytes, size_t limit_bytes) const;
  void warn_of_miss(const py::dict& step) const;

  py::object limit;
};

struct AllocatorCounts {
  int64_t current_bytes;
  int64_t peak_bytes;      // Since the user last reset it.
  int64_t total_bytes;     // All allocations added up.
  int64_t reserved_bytes;  // With what is cached.
  int64_t stranded_bytes;  // Free, in segments that are partly in use.
  int64_t failures;
  int64_t allocations;  // So far.
};

// An EngineSetup of offload/_setup.py, which explains each name.
class PySetup {
 public:
  explicit PySetup(py::object setup);

  void begin_block() const;
  bool serves(c10::Device device) const;
  PyLimit limit_on(c10::Device device) const;
  AllocatorCounts allocator_counts(c10::Device device) const;
  PyDisk cpu_disk() const;
  PyDisk overflow_disk() const;
  size_t host_limit_bytes() const;
  size_t data_bytes(const at::Tensor& tensor) const;

  const Stats stats;
  const size_t min_bytes, keep_bytes;
  const Window disk_window, accelerator_window;
  const bool is_budget, offloads, recomputes, pins, uses_streams, has_block_pool, is_cpu_only;

 private:
  const py::object setup_;
};

// The inner tensors that a traceable wrapper stores and that may leave. None for other tensors.
std::vector<at::Tensor> movable_parts(const at::Tensor& tensor);

}  // namespace tse::offload
