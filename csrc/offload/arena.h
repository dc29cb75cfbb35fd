// A CPU allocator for large blocks, which serves while an offloader is at work.
//
// Offloading frees activations in the middle of the heap. malloc keeps those pages, and small
// allocations then split the holes, so the process does not shrink; trimming the heap instead
// faults every page in again. The pool maps large blocks outside the heap, reuses a few by size and
// gives the rest straight back. Its blocks are page-aligned, so direct I/O needs no copy.
#pragma once

#include <cstddef>

namespace tse::arena {

// The pool serves from the first acquire until the matching last release, which empties its cache.
// It stays out of the way if the user has installed a CPU allocator, and where there is no mmap.
void acquire();
void release();

struct Stats {
  bool serving;
  size_t live_bytes;
  size_t cached_bytes;
};
Stats stats();

// The highest live_bytes since the last call.
size_t take_peak_live_bytes();

// Gives back the cached pages beyond `keep_cached_bytes`, now.
void trim(size_t keep_cached_bytes);

}  // namespace tse::arena
