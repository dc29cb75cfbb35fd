#include "gauge.h"

#include <cstdio>

#include "offload/cpu/arena.h"
#include "offload/cpu/mapped_pages.h"

#ifdef __linux__
#include <fcntl.h>
#include <unistd.h>

#include "offload/torch/backends.h"
#endif

namespace tse::offload {
namespace {

constexpr double kSecondsBetweenLooks = 1e-3;
// A node of backward makes about this many gradients before it frees anything. A longer run of
// allocations is that of several nodes, with frees between them.
constexpr int64_t kAllocationsOfANode = 3;

// Nothing where the system does not say.
std::optional<int64_t> resident_bytes() {
#ifdef __linux__
  static int descriptor = -1;
  static Birthplace opened_in;
  if (descriptor < 0 || opened_in.is_inherited()) {
    if (descriptor >= 0) {
      close(descriptor);
    }
    descriptor = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    opened_in = {};
  }
  char text[128] = {};
  long long pages = 0;
  if (pread(descriptor, text, sizeof(text) - 1, 0) > 0 && sscanf(text, "%*s %lld", &pages) == 1) {
    return pages * sysconf(_SC_PAGESIZE);
  }
#endif
  return std::nullopt;
}

}  // namespace

void Gauge::restart() {
  outside_arena_bytes_ = 0;
  next_look_seconds_ = 0;
  const size_t overhang_bytes = overhang_bytes_;
  read();
  overhang_bytes_ = overhang_bytes;
  take_peak();
}

void Gauge::read() {
  const int64_t reserved_before = counts_.reserved_bytes;
  const Peak since = device_.is_cpu() ? read_process() : read_accelerator();
  note_overhang(counts_.reserved_bytes - reserved_before, since.likely_bytes);
  for (Peak* peak : {&peak_, &outer_peak_}) {
    *peak = {
        std::max(peak->nbytes, since.nbytes),
        std::max(peak->certain_bytes, since.certain_bytes),
        std::max(peak->loose_bytes, since.loose_bytes),
        std::max(peak->likely_bytes, since.likely_bytes)};
  }
}

Gauge::Peak Gauge::take_outer_peak() {
  outside_arena_bytes_ = 0;
  next_look_seconds_ = 0;
  read();
  return std::exchange(outer_peak_, {used_bytes_, used_bytes_, 0, used_bytes_});
}

// The overhang is how much more the allocator has had to reserve than was ever in use: holes,
// partly used pages and the pools of graphs. No statistic gives it. A cache that other code has
// left may be far larger, so the overhang grows no faster than the allocator does under our eyes.
void Gauge::note_overhang(int64_t growth_bytes, size_t peak_bytes) {
  highest_bytes_ = std::max(growth_bytes < 0 ? 0 : highest_bytes_, peak_bytes);
  if (growth_bytes > 0) {
    const size_t nbytes = plan::less_by(size_t(counts_.reserved_bytes), highest_bytes_);
    overhang_bytes_ = std::clamp(nbytes, overhang_bytes_, overhang_bytes_ + size_t(growth_bytes));
  }
}

Gauge::Peak Gauge::read_process() {
  // Asking the system takes longer than a small op, and what is outside the arena changes slowly.
  const auto pool = arena::stats();
  if (const double now = now_seconds(); now >= next_look_seconds_) {
    next_look_seconds_ = now + kSecondsBetweenLooks;
    // A new tensor's pages are not resident until they are written, so a look can come out low.
    const int64_t outside = resident_bytes().value_or(0) + int64_t(MappedPages::absent_bytes) -
                            int64_t(pool.live_bytes + pool.cached_bytes);
    outside_arena_bytes_ = std::max(pool.serving ? outside_arena_bytes_ : 0, outside);
  }
  const size_t away_bytes = MappedPages::absent_bytes - MappedPages::arriving_bytes;
  const auto with = [&](size_t live_bytes) {
    return plan::less_by(live_bytes + size_t(outside_arena_bytes_), away_bytes);
  };
  // Weights move only after a reading, so the same ones were away at the peak.
  const size_t peak = with(std::max(arena::take_peak_live_bytes(), pool.live_bytes));
  counts_.failures = pool.failures;
  used_bytes_ = with(pool.live_bytes);
  tensor_bytes_ = pool.live_bytes;
  return {peak, peak, 0, peak};
}

AllocatorCounts Gauge::read_counts() {
  if (is_blind_) {
    return {};
  }
  try {
    if (const auto counts = compat::allocator_counts(device_)) {
      return *counts;
    }
    // Asking Python takes longer than all else that is done for a save.
    const double now = now_seconds();
    if (!setup_->is_budget && now < next_look_seconds_) {
      return counts_;
    }
    next_look_seconds_ = now + 5 * kSecondsBetweenLooks;
    return setup_->allocator_counts(device_);
  } catch (const c10::Error&) {
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) {
      throw;
    }
  }
  TORCH_CHECK(
      !setup_->is_budget,
      "MemoryBudget cannot measure the memory of ",
      device_,
      ", because its allocator keeps no statistics. Use ActivationOffloader there.");
  is_blind_ = true;
  return {};
}

Gauge::Peak Gauge::read_accelerator() {
  const auto counts = read_counts();
  const auto before = std::exchange(counts_, counts);
  used_bytes_ = tensor_bytes_ = size_t(counts.current_bytes);
  const int64_t loose = before.current_bytes + counts.total_bytes - before.total_bytes;
  const size_t temporary_bytes =
      plan::less_by(size_t(loose - before.current_bytes), std::exchange(result_bytes_, 0));
  if (counts.peak_bytes > before.peak_bytes) {
    const auto exact = size_t(counts.peak_bytes);
    return {exact, exact, size_t(loose), exact};
  }
  const auto most = size_t(std::max(std::min(loose, counts.peak_bytes), counts.current_bytes));
  const int64_t count = std::max(counts.allocations - before.allocations, kAllocationsOfANode);
  const size_t ends = std::min(size_t(std::max(before.current_bytes, counts.current_bytes)), most);
  const size_t above =
      std::min<size_t>((most - ends) * kAllocationsOfANode / count, temporary_bytes);
  return {most, used_bytes_, size_t(loose), ends + above};
}

}  // namespace tse::offload
