#include "arena_cache.h"

#if __has_include(<sys/mman.h>)

#include <algorithm>
#include <iterator>

namespace tse::arena {
namespace {

// Smaller blocks share a region of up to this size.
constexpr size_t kRegionBytes = 32 << 20;

}  // namespace

void Cache::add(Span span) {
  if (!span) {
    return;
  }
  pages::poison(span);
  if (const auto next = by_address_.find(span.end()); next != by_address_.end()) {
    span.bytes += next->second;
    erase_run({next->first, next->second});
  }
  if (const auto next = by_address_.lower_bound(span.begin); next != by_address_.begin()) {
    const Span previous{std::prev(next)->first, std::prev(next)->second};
    if (previous.end() == span.begin) {
      erase_run(previous);
      span = {previous.begin, previous.bytes + span.bytes};
    }
  }
  insert_run(span);
}

Span Cache::take(size_t bytes) {
  const auto run = by_size_.lower_bound({bytes, 0});
  if (run == by_size_.end()) {
    return {};
  }
  const Span block{run->second, bytes};
  cut(block);
  pages::unpoison(block);
  return block;
}

Cache::Assembled Cache::assemble(size_t bytes, size_t limit_bytes, bool may_move) {
  const size_t least_bytes = round_up(bytes, kChunkBytes);
  const size_t most_bytes = std::max(least_bytes, kRegionBytes);
  const auto chunks = take_chunks(may_move && can_move_ ? most_bytes : 0);
  const size_t moved_bytes = chunks.size() * kChunkBytes;
  const size_t room_bytes = limit_bytes - std::min(limit_bytes, bytes_);
  const size_t wanted_bytes = std::max(round_down(bytes + room_bytes, kChunkBytes), moved_bytes);
  const Span region = pages::map_chunks(std::clamp(wanted_bytes, least_bytes, most_bytes));
  const auto give_up = [&](size_t first_chunk) {
    for (size_t index = first_chunk; index < chunks.size(); ++index) {
      discard({chunks[index], kChunkBytes});
    }
    return Assembled{};
  };
  if (!region) {
    return give_up(0);
  }

  // The moved chunks go last, so that the new pages tend to fall in the block.
  const Span fresh{region.begin, region.bytes - moved_bytes};
  for (size_t index = 0; index < chunks.size(); ++index) {
    const Span target{fresh.end() + index * kChunkBytes, kChunkBytes};
    if (!pages::move_chunk(chunks[index], target.begin)) {
      // The target may no longer be ours to unmap. Not trying again bounds that leak.
      can_move_ = false;
      pages::unmap({region.begin, target.begin - region.begin});
      pages::unmap({target.end(), region.end() - target.end()});
      return give_up(index);
    }
    intact_chunks_.erase(chunks[index]);
  }
  for (uintptr_t chunk = region.begin; chunk != region.end(); chunk += kChunkBytes) {
    intact_chunks_.insert(chunk);
  }

  const Span block{region.begin, bytes};
  const size_t fresh_block_bytes = std::min(bytes, fresh.bytes);
  pages::populate({block.end(), fresh.bytes - fresh_block_bytes});
  add({block.end(), region.bytes - bytes});
  return {block, {block.begin, fresh_block_bytes}};
}

void Cache::shrink(size_t limit_bytes) {
  if (bytes_ <= limit_bytes) {
    return;
  }
  // Whole chunks go first, and then the largest runs, which splits the fewest huge pages.
  for (const uintptr_t chunk : take_chunks(round_up(bytes_ - limit_bytes, kChunkBytes))) {
    discard({chunk, kChunkBytes});
  }
  while (bytes_ > limit_bytes) {
    const auto [bytes, begin] = *by_size_.rbegin();
    const Span part{begin, std::min(bytes, round_up(bytes_ - limit_bytes, kChunkBytes))};
    cut(part);
    discard(part);
  }
}

void Cache::insert_run(Span run) {
  if (run) {
    by_address_.emplace(run.begin, run.bytes);
    by_size_.emplace(run.bytes, run.begin);
    bytes_ += run.bytes;
  }
}

void Cache::erase_run(Span run) {
  by_address_.erase(run.begin);
  by_size_.erase({run.bytes, run.begin});
  bytes_ -= run.bytes;
}

void Cache::cut(Span part) {
  const auto [begin, bytes] = *std::prev(by_address_.upper_bound(part.begin));
  erase_run({begin, bytes});
  insert_run({begin, part.begin - begin});
  insert_run({part.end(), begin + bytes - part.end()});
}

std::vector<uintptr_t> Cache::take_chunks(size_t bytes) {
  std::vector<Span> found;
  for (auto run = by_size_.rbegin(); run != by_size_.rend(); ++run) {
    if (bytes == 0 || run->first < kChunkBytes) {
      break;
    }
    const uintptr_t begin = round_up(run->second, kChunkBytes);
    const uintptr_t end = round_down(run->second + run->first, kChunkBytes);
    if (const size_t taken_bytes = std::min<size_t>(bytes, end - begin); taken_bytes != 0) {
      found.push_back({end - taken_bytes, taken_bytes});
      bytes -= taken_bytes;
    }
  }
  std::vector<uintptr_t> chunks;
  for (const Span& part : found) {
    cut(part);
    for (uintptr_t chunk = part.begin; chunk != part.end(); chunk += kChunkBytes) {
      chunks.push_back(chunk);
    }
  }
  return chunks;
}

void Cache::discard(Span span) {
  for (uintptr_t chunk = round_down(span.begin, kChunkBytes); chunk < span.end();
       chunk += kChunkBytes) {
    const bool is_part = chunk < span.begin || chunk + kChunkBytes > span.end();
    if (intact_chunks_.erase(chunk) != 0 && is_part) {
      pages::split_chunk(chunk);
    }
  }
  pages::unmap(span);
}

}  // namespace tse::arena

#endif
