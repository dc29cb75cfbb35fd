#include "gauge.h"

#include <cstdio>

#include "offload/cpu/arena.h"
#include "offload/plan/constants.h"
#include "offload/torch/raw_tensors.h"

#ifdef __linux__
#include <fcntl.h>
#include <unistd.h>
#endif

namespace tse::offload {
namespace {

constexpr double kSecondsBetweenLooks = 1e-3;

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
  read();
  take_peak();
}

void Gauge::read() {
  const Peak since = device_.is_cpu() ? read_process() : read_accelerator();
  peak_ = {
      std::max(peak_.nbytes, since.nbytes),
      std::max(peak_.certain_bytes, since.certain_bytes),
      std::max(peak_.loose_bytes, since.loose_bytes),
      std::max(peak_.likely_bytes, since.likely_bytes)};
}

void Gauge::unseen(c10::function_ref<void()> work) {
  read();
  work();
  const auto before = std::exchange(counts_, read_counts());
  unseen_failures_ += counts_.failures - before.failures;
}

bool Gauge::try_allocating(const plan::Sizes& sizes) {
  bool fits = true;
  unseen([&] {
    try {
      std::vector<c10::Storage> storages;
      for (const size_t nbytes : sizes) {
        storages.push_back(allocate_storage(device_, nbytes));
      }
    } catch (const c10::OutOfMemoryError&) {
      fits = false;
    }
  });
  return fits;
}

Gauge::Peak Gauge::read_process() {
  // Asking the system takes longer than a small op, and what is outside the arena changes slowly.
  const auto pool = arena::stats();
  if (const double now = now_seconds(); now >= next_look_seconds_) {
    next_look_seconds_ = now + kSecondsBetweenLooks;
    // A new tensor's pages are not resident until they are written, so a look can come out low.
    const int64_t outside = resident_bytes().value_or(0) - pool.live_bytes - pool.cached_bytes;
    outside_arena_bytes_ = std::max(pool.serving ? outside_arena_bytes_ : 0, outside);
  }
  const size_t peak =
      std::max(arena::take_peak_live_bytes(), pool.live_bytes) + outside_arena_bytes_;
  counts_.failures = pool.failures;
  used_bytes_ = pool.live_bytes + outside_arena_bytes_;
  return {peak, peak, 0, peak};
}

compat::AllocatorCounts Gauge::read_counts() {
  if (is_blind_) {
    return {};
  }
  try {
    if (const auto counts = compat::allocator_counts(device_)) {
      return *counts;
    }
    // Asking Python takes longer than all else that is done for a save.
    const double now = now_seconds();
    if (!essential_ && now < next_look_seconds_) {
      return counts_;
    }
    next_look_seconds_ = now + 5 * kSecondsBetweenLooks;
    const auto [current, peak, total, stranded, awaited, failures, allocations] =
        read_allocator_().cast<std::array<int64_t, 7>>();
    return {current, peak, total, stranded, awaited, failures, allocations};
  } catch (const c10::Error&) {
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) {
      throw;
    }
  }
  TORCH_CHECK(
      !essential_,
      "MemoryBudget cannot measure the memory of ",
      device_,
      ", because its allocator keeps no statistics. Use ActivationOffloader there.");
  is_blind_ = true;
  return {};
}

Gauge::Peak Gauge::read_accelerator() {
  const auto counts = read_counts();
  const auto before = std::exchange(counts_, counts);
  used_bytes_ = size_t(counts.current_bytes);
  const int64_t loose = before.current_bytes + counts.total_bytes - before.total_bytes;
  if (counts.peak_bytes > before.peak_bytes) {
    const auto exact = size_t(counts.peak_bytes);
    return {exact, exact, size_t(loose), exact};
  }
  const auto most = size_t(std::max(std::min(loose, counts.peak_bytes), counts.current_bytes));
  using plan::kAllocationsOfANode;
  const int64_t count = std::max(counts.allocations - before.allocations, kAllocationsOfANode);
  const size_t ends = std::min(size_t(std::max(before.current_bytes, counts.current_bytes)), most);
  return {most, used_bytes_, size_t(loose), ends + (most - ends) * kAllocationsOfANode / count};
}

}  // namespace tse::offload
