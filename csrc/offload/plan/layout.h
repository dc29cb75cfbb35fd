// Finds records that would open a hole if they moved to another place on the device.
//
// Note [Compaction]
// ~~~~~~~~~~~~~~~~~
// One small record in a large segment strands the rest of it. Nobody else has the address of a
// record that is ours alone, so it can move, and a copy within the device is a hundred times faster
// than one to the host and back. The allocator's snapshot shows where everything lies. That is slow
// to take, so this is only for when a trial has failed. See Note [Trial allocations].
#pragma once

#include "facts.h"

namespace tse::plan {

// The stretch that frees the most if its records move out, among those that would then be a whole
// segment or hold `wanted_bytes`. Its records must have places in the rest of the card.
std::optional<Stretch> stretch_to_clear(
    const std::vector<Segment>& segments, size_t unreserved_bytes, size_t wanted_bytes);

}  // namespace tse::plan
