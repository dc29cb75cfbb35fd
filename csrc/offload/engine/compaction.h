// Moves records within one accelerator. See Note [Compaction].
#pragma once

#include "offload/core/ledger.h"
#include "offload/plan/facts.h"

namespace tse::offload {

// `snapshot` is a result of `allocator_segments` in offload/_machine.py.
std::vector<plan::Segment> segments_of(const Ledger& ledger, py::handle snapshot);

// Moves the stretch's records out of it, as far as there is room for them. All of them must have
// been saved on the current stream.
void clear_stretch(const Ledger& ledger, const plan::Stretch& stretch);

}  // namespace tse::offload
