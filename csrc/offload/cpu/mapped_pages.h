// How much of the CPU's managed weights is out of the process's resident memory.
#pragma once

#include <cstddef>

namespace tse::offload {

// The absent bytes and the resident size add up to the same whatever moves. The GIL guards these.
struct MappedPages {
  static inline size_t absent_bytes = 0;
  static inline size_t arriving_bytes = 0;  // The part of them that is about to be used.
};

}  // namespace tse::offload
