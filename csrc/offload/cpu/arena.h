// A CPU allocator for large blocks that keeps its pages. Users know it as the block pool.
//
// Offloading frees activations in the middle of the heap. malloc keeps those pages, and small
// allocations then split the holes, so the process does not shrink; giving them back instead faults
// every page in again at every step. The arena maps large blocks outside the heap, and reuses their
// pages for blocks of any size. Its blocks are page-aligned, so direct I/O needs no copy.
//
// Live and cached bytes together never exceed the high-water mark of live bytes by more than a
// slack: 4 MiB, or a 128th of the mark if that is more. The cache is given back three seconds after
// the last lease ends, or after as long a time in which a lease was held and nothing was allocated.
//
// Every function may be called from any thread, and none needs the GIL.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tse::arena {

// The arena serves while anyone holds a lease. After that it serves only as long as it has cached
// pages, so that an optimizer step uses them rather than adding to them. It stays out of the way if
// the user has installed a CPU allocator, and where there is no mmap.
//
// It serves blocks of the usual size and more. A lease that will free smaller ones lowers that
// bound.
constexpr size_t kUsualBlockBytes = 128 << 10;
void acquire(size_t min_bytes = kUsualBlockBytes);
void release();

struct Stats {
  bool serving;         // A lease is held, and the arena is the CPU allocator.
  size_t live_bytes;    // Handed out, in whole pages, whether or not they have been written.
  size_t cached_bytes;  // Free and resident: trimming them lowers the resident size by as much.
  int64_t failures;     // Of allocations, so far.
};
Stats stats();

// The highest live_bytes since the last call.
size_t take_peak_live_bytes();

// Gives back the cached pages beyond `keep_cached_bytes`, now, and up to 2 MiB more if that keeps a
// huge page whole. It also lowers the high-water mark to the live bytes plus `keep_cached_bytes`,
// so the arena grows past that only as far as its live bytes do.
void trim(size_t keep_cached_bytes);

}  // namespace tse::arena
