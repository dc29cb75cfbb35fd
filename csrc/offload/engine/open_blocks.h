// The blocks and pauses that the calling thread is inside.
#pragma once

#include <memory>

namespace tse::offload {

class Engine;

// One `with` block that a thread is inside. It holds nothing of Python's, as the thread may end
// without leaving it.
struct OpenBlock {
  const Engine* engine;
  bool paused;
  size_t first_save;
  std::shared_ptr<void> arena_lease, stream_watch;
};

void open_block(OpenBlock block);
// Pauses inside a block end with it, as an interrupt may have left one open.
OpenBlock close_block(const Engine* engine, bool paused);
// Its engine is null if this thread is in no block. That happens on autograd's device threads,
// which inherit the hooks of a block that they never entered.
OpenBlock innermost_block(const Engine* engine);

}  // namespace tse::offload
