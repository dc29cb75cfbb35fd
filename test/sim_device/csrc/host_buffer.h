// The host's memory that stands behind the simulated kinds.
#pragma once

#include <c10/util/Exception.h>
#include <sys/mman.h>

#include <cstdlib>
#include <memory>

namespace sim {

using HostBuffer = std::shared_ptr<char>;

inline void check_host_gave(bool gave, size_t bytes) {
  TORCH_CHECK_WITH(
      OutOfMemoryError, gave, "the simulated device's host is out of memory for ", bytes, " bytes");
}

inline HostBuffer host_buffer(size_t bytes, size_t alignment_bytes) {
  void* memory = nullptr;
  check_host_gave(posix_memalign(&memory, alignment_bytes, bytes) == 0, bytes);
  return {static_cast<char*>(memory), [](char* data) { std::free(data); }};
}

// It takes memory only where it is written, so it may be larger than the host has.
inline HostBuffer sparse_host_buffer(size_t bytes) {
  void* memory = mmap(
      nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  check_host_gave(memory != MAP_FAILED, bytes);
  return {static_cast<char*>(memory), [bytes](char* data) { munmap(data, bytes); }};
}

}  // namespace sim
