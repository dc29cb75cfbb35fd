// What the pack hook returns. Autograd owns this, and this owns all else.
#pragma once

#include "offload/core/saved_tensor.h"
#include "offload/report/journal.h"

namespace tse::offload {

class Engine;

struct Packed : SavedTensor {
  using SavedTensor::SavedTensor;

  static py::object to_python(std::unique_ptr<Packed> packed);
  static const Packed& from_python(py::handle object);

  bool gives_original = !is_result;  // See Note [Original tensors].
  bool checks_version = true;
  c10::SmallVector<std::shared_ptr<Ticket>, 1> tickets;
  plan::DecisionPoint point;
  std::shared_ptr<Engine> engine;  // Null for a tensor that was kept with no engine's knowledge.
  std::shared_ptr<void> arena_lease, stream_watch;
};

}  // namespace tse::offload
