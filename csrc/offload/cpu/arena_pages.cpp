#include "arena_pages.h"

#if __has_include(<sys/mman.h>)

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace tse::arena::pages {

size_t page_bytes() {
  static const size_t bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

Span map(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return data == MAP_FAILED ? Span{} : Span{reinterpret_cast<uintptr_t>(data), bytes};
}

Span map_chunks(size_t bytes) {
  const Span padded = map(bytes + kChunkBytes);
  if (!padded) {
    return {};
  }
  const Span span{round_up(padded.begin, kChunkBytes), bytes};
  if (span.begin != padded.begin) {
    munmap(padded.data(), span.begin - padded.begin);
  }
  munmap(span.data() + bytes, padded.end() - span.end());
#ifdef MADV_HUGEPAGE
  // A huge page is what one page of page table maps. Larger pages make it far too large to move.
  const bool is_chunk = page_bytes() / sizeof(uint64_t) * page_bytes() == kChunkBytes;
  madvise(span.data(), bytes, is_chunk ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  return span;
}

void unmap(Span span) {
  if (!span) {
    return;
  }
  unpoison(span);
  munmap(span.data(), span.bytes);
}

void split_chunk([[maybe_unused]] uintptr_t chunk) {
#ifdef MADV_COLD
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  char* data = reinterpret_cast<char*>(chunk);
  // Advice about a part of a huge page splits it.
  madvise(data, page_bytes(), MADV_COLD);
  // Recent kernels then drop the pages that hold only zeros, but the arena counts them as resident.
  madvise(data, kChunkBytes, kPopulateWrite);
#endif
}

void populate(Span span) {
  volatile char* data = span.data();
  for (size_t offset = 0; offset < span.bytes; offset += page_bytes()) {
    data[offset] = 1;  // Not zero, which Linux may take for a page that is unused.
  }
}

size_t resident_bytes(Span span) {
#ifdef __linux__
  std::array<unsigned char, 4096> flags;
#else
  std::array<char, 4096> flags;
#endif
  const size_t step_bytes = flags.size() * page_bytes();
  size_t count = 0;
  for (size_t offset = 0; offset < span.bytes; offset += step_bytes) {
    const size_t bytes = std::min(step_bytes, span.bytes - offset);
    if (mincore(span.data() + offset, bytes, flags.data()) == 0) {
      count += std::count_if(
          flags.begin(), flags.begin() + bytes / page_bytes(), [](int flag) { return flag & 1; });
    }
  }
  return count * page_bytes();
}

bool move_chunk([[maybe_unused]] uintptr_t from, [[maybe_unused]] uintptr_t to) {
#ifdef __linux__
  // One chunk at a time, as most kernels refuse a range that spans two mappings.
  const Span source{from, kChunkBytes}, target{to, kChunkBytes};
  unpoison(source);
  const int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
  return mremap(source.data(), kChunkBytes, kChunkBytes, flags, target.data()) != MAP_FAILED;
#else
  return false;
#endif
}

void poison([[maybe_unused]] Span span) {
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(span.data(), span.bytes);
#endif
}

void unpoison([[maybe_unused]] Span span) {
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(span.data(), span.bytes);
#endif
}

}  // namespace tse::arena::pages

#endif
