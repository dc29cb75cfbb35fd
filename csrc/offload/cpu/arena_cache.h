#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "arena_pages.h"

namespace tse::arena {

// The arena's free pages, as runs of adjacent addresses. Every page here is resident, and no two
// runs touch. Pages that leave other than in a block are unmapped, so the arena reserves no address
// space, and counts against `ulimit -v` and RLIMIT_DATA only what it holds. Not thread-safe.
class Cache {
 public:
  size_t bytes() const {
    return bytes_;
  }
  size_t run_count() const {
    return by_address_.size();
  }

  // The pages must be resident.
  void add(Span span);

  // A block from the smallest run that is large enough, or an empty span.
  Span take(size_t bytes);

  struct Assembled {
    Span block;  // Empty on failure.
    Span fresh;  // The part of the block that is not resident yet.
  };
  // For when no run is large enough. Maps a new region, moves cached chunks into it, and cuts the
  // block from its start. The rest of the region is cached, so that small blocks share huge pages;
  // new pages are added for that only while the cache stays within `limit_bytes`.
  Assembled assemble(size_t bytes, size_t limit_bytes, bool may_move);

  // Unmaps pages until at most `limit_bytes` are left.
  void shrink(size_t limit_bytes);

 private:
  void insert_run(Span run);
  void erase_run(Span run);
  // Removes a part of one run.
  void cut(Span part);
  // Removes whole chunks, `bytes` of them if there are as many, and returns where they are.
  std::vector<uintptr_t> take_chunks(size_t bytes);

  // Unmaps pages that are in no run and no block.
  void discard(Span span);

  std::map<uintptr_t, size_t> by_address_;
  std::set<std::pair<size_t, uintptr_t>> by_size_;
  // The chunks, cached or handed out, of which no part has been unmapped.
  std::set<uintptr_t> intact_chunks_;
  size_t bytes_ = 0;
  bool can_move_ = pages::kCanMove;
};

}  // namespace tse::arena
