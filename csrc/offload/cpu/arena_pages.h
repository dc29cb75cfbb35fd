// The system calls behind the arena. Every address and size is a multiple of the page size.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tse::arena {

// Pages are moved in aligned chunks of this size, so that the usual huge page stays whole. Nothing
// but speed depends on the system having huge pages of this size, or any.
constexpr size_t kChunkBytes = 2 << 20;

constexpr size_t round_down(size_t value, size_t unit) {
  return value / unit * unit;
}

constexpr size_t round_up(size_t value, size_t unit) {
  return round_down(value + unit - 1, unit);
}

struct Span {
  uintptr_t begin = 0;
  size_t bytes = 0;

  uintptr_t end() const {
    return begin + bytes;
  }
  char* data() const {
    return reinterpret_cast<char*>(begin);
  }
  explicit operator bool() const {
    return bytes != 0;
  }
};

namespace pages {

size_t page_bytes();

// Both return an empty span on failure. `map_chunks` aligns to a chunk and asks for huge pages,
// which make direct I/O several times cheaper: the device gets a few segments, not one a page.
Span map(size_t bytes);
Span map_chunks(size_t bytes);
void unmap(Span span);

// Turns a chunk's huge page into small ones, with the same contents. Without this, unmapping a part
// of it lowers the resident size, but Linux frees nothing until memory is short.
void split_chunk(uintptr_t chunk);

// Makes every page resident. The contents are lost.
void populate(Span span);
size_t resident_bytes(Span span);

#ifdef __linux__
constexpr bool kCanMove = true;
#else
constexpr bool kCanMove = false;
#endif

// Gives a chunk's pages a new address without copying them, and unmaps the old one. After a failure
// `from` is as it was, but `to` may have been unmapped, and so may belong to another thread.
bool move_chunk(uintptr_t from, uintptr_t to);

// Tell AddressSanitizer, in a build that has it, which pages are free.
void poison(Span span);
void unpoison(Span span);

}  // namespace pages
}  // namespace tse::arena
