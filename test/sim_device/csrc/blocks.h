// The allocations that are alive, as the race detector follows them.
#pragma once

#include <map>

#include "race_detector.h"

namespace sim {

// One allocation. Its log starts empty, whatever lay at its address before or lies beside it: see
// Note [A block belongs to its stream].
struct Block {
  char* data;
  size_t bytes;
  std::optional<StreamIndex> owner;  // none for pinned memory
  AccessLog log;
  StreamSet recorded_streams;
};

class Blocks {
 public:
  Block& add(char* data, size_t bytes, std::optional<StreamIndex> owner, const Timeline& timeline) {
    const AccessLog log(owner, owner ? timeline.tail(*owner) : timeline.host());
    return blocks_.emplace(data, Block{data, bytes, owner, log, {}}).first->second;
  }

  // The block that holds `address`, if any.
  Block* find(const void* address) {
    const auto* byte = static_cast<const char*>(address);
    const auto nearest = blocks_.lower_bound(byte);
    const bool holds = nearest != blocks_.end() && byte < nearest->first + nearest->second.bytes;
    return holds ? &nearest->second : nullptr;
  }

  // If other streams are recorded on the block, returns when their queued work will have finished.
  std::optional<double> remove(const Block& block, const Timeline& timeline, Reports& reports) {
    block.log.check_free(timeline, block.recorded_streams, reports);
    std::optional<double> idle_seconds;
    for (StreamIndex stream = 0; stream < kStreams; ++stream) {
      if (block.recorded_streams[stream] && stream != block.owner) {
        idle_seconds = std::max(idle_seconds.value_or(0), timeline.tail(stream).seconds);
      }
    }
    blocks_.erase(block.data);
    return idle_seconds;
  }

 private:
  std::map<const char*, Block, std::greater<>> blocks_;  // from the highest address down
};

}  // namespace sim
