#include "open_blocks.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <vector>

namespace tse::offload {
namespace {

thread_local std::vector<OpenBlock> open_blocks;

}  // namespace

void open_block(OpenBlock block) {
  open_blocks.push_back(std::move(block));
}

OpenBlock innermost_block(const Engine* engine) {
  for (auto block = open_blocks.rbegin(); block != open_blocks.rend(); ++block) {
    if (block->engine == engine) {
      return *block;
    }
  }
  return {nullptr, false, 0, nullptr};
}

OpenBlock close_block(const Engine* engine, bool paused) {
  const auto last = std::find_if(open_blocks.rbegin(), open_blocks.rend(), [&](const auto& block) {
    return block.engine == engine && block.paused == paused;
  });
  TORCH_CHECK(last != open_blocks.rend(), "this thread is not inside the block that it is leaving");
  const auto first = std::next(last).base();
  OpenBlock closed = *first;
  open_blocks.erase(
      std::remove_if(
          first,
          open_blocks.end(),
          [&](const auto& block) {
            return &block == &*first || (!paused && block.engine == engine);
          }),
      open_blocks.end());
  return closed;
}

}  // namespace tse::offload
