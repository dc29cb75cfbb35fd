#include "meter.h"

#include <cstdio>

#include "arena.h"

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

size_t plus(size_t nbytes, int64_t change) {
  return size_t(std::max<int64_t>(int64_t(nbytes) + change, 0));
}

}  // namespace

void Gauge::restart() {
  outside_arena_bytes_ = 0;
  next_look_seconds_ = 0;
  read();
}

Gauge::Reading Gauge::read() {
  return device_.is_cpu() ? read_process() : read_accelerator();
}

Gauge::Reading Gauge::read_process() {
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
  return {pool.live_bytes + outside_arena_bytes_, peak, peak};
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
      return last_counts_;
    }
    next_look_seconds_ = now + 5 * kSecondsBetweenLooks;
    const auto [current, peak, total] = read_allocator_().cast<std::array<int64_t, 3>>();
    return {current, peak, total};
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

Gauge::Reading Gauge::read_accelerator() {
  const auto counts = read_counts();
  const auto before = std::exchange(last_counts_, counts);
  const auto current = size_t(counts.current_bytes);
  if (counts.peak_bytes > before.peak_bytes) {
    return {current, size_t(counts.peak_bytes), size_t(counts.peak_bytes)};
  }
  // The worst case is that nothing was freed until all the new allocations had been made.
  const int64_t worst = before.current_bytes + counts.total_bytes - before.total_bytes;
  return {
      current, size_t(std::max(std::min(worst, counts.peak_bytes), counts.current_bytes)), current};
}

void Meter::begin_step() {
  gauge_.restart();
  usage = {};
  recent_peak_bytes_ = 0;
  phase_ = Phase::kForward;
  read_interval();
  usage.base_bytes = used_bytes_;
}

size_t Meter::read_interval() {
  const auto reading = gauge_.read();
  used_bytes_ = reading.bytes;
  recent_peak_bytes_ = std::max(recent_peak_bytes_, reading.peak_bytes);
  usage.certain_peak_bytes = std::max(usage.certain_peak_bytes, reading.certain_peak_bytes);
  if (reading.peak_bytes > usage.peak_bytes) {
    usage.peak_bytes = reading.peak_bytes;
    usage.peak_phase = phase_;
  }
  return reading.peak_bytes;
}

void Meter::arrive(Phase phase, int64_t freed_bytes) {
  const size_t before = used_bytes_;
  const size_t peak = read_interval();
  auto& jump = usage.jump_bytes[size_t(phase_)];
  jump = std::max(jump, plus(peak, -int64_t(before)));
  usage.plain_peak_bytes = std::max(usage.plain_peak_bytes, plus(peak, freed_bytes_));
  auto& level = usage.plain_level_bytes[size_t(phase)];
  level = std::max(level, plus(used_bytes_, freed_bytes));
  phase_ = phase;
  freed_bytes_ = freed_bytes;
}

void Meter::depart(int64_t freed_bytes) {
  if (freed_bytes != freed_bytes_) {
    read_interval();
    freed_bytes_ = freed_bytes;
  }
}

void Meter::end_pass() {
  usage.plain_peak_bytes = std::max(usage.plain_peak_bytes, plus(read_interval(), freed_bytes_));
}

}  // namespace tse::offload
