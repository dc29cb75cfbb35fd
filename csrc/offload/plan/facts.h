// What the planner is told, and what it answers. Nothing in this folder knows a tensor or a device.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace tse::plan {

inline size_t less_by(size_t nbytes, size_t less) {
  return nbytes - std::min(nbytes, less);
}

inline size_t share_of(size_t nbytes, double share) {
  return size_t(std::min(double(nbytes) * share, 0x1p62));
}

// `kBetween` runs from the end of a block to the next block or the backward pass.
enum class Phase { kForward, kBetween, kBackward };

// How much may be in flight in one direction.
struct Window {
  size_t nbytes = SIZE_MAX;
  size_t count = SIZE_MAX;

  // Whether that many transfers, of that many bytes in all, fit. A single one always does.
  bool admits(size_t transfers, size_t total_bytes) const {
    return transfers <= 1 || (transfers <= count && total_bytes <= nbytes);
  }
};

// All that the planner knows of the kind of device. constants.h has an accelerator's and the CPU's.
struct Traits {
  double copy_cost_share;  // The share of a copy's time that compute loses, even if nothing waits.
  double usable_share;     // The share of the capacity beyond which a step is likely to fail.
  double holes;        // For how many of the largest tensor the allocator may yet find no place.
  size_t noise_bytes;  // How far the memory in use moves unseen.
  bool offloads = true;
  Window window{};
};

struct StepStart {
  std::optional<size_t> limit_bytes;  // As the user stated it. 0 asks for the least memory.
  size_t capacity_bytes = SIZE_MAX;   // The most that the process could have on the device.
  size_t base_bytes = 0;              // In use, less what earlier graphs have saved.
  // The managed weights among those bytes. Nothing unless the step is to stream.
  std::optional<size_t> streamed_bytes{};
};

struct CopyOut {
  size_t nbytes;
  double due_seconds;  // As the planner gave it when the copy began.
};

// The managed weights, with an optimizer's state.
struct Weights {
  struct One {
    size_t nbytes;
    size_t uses_ahead;  // Of other weights, before its own next use.
    bool is_in_this_pass;
    bool is_clean;  // Its home has the same bytes, so it is free to drop.
  };

  size_t resident_bytes = 0, away_bytes = 0, largest_bytes = 0;
  size_t leaving_bytes = 0;  // A part of the resident ones.
  std::optional<CopyOut> oldest_copy{};
  std::optional<One> first_away{}, last_here{};  // By their next use.
};

// The memory at one moment.
struct Usage {
  size_t used_bytes = 0;
  size_t stranded_bytes = 0;  // Free, but of no use to the allocator for a large tensor.
  size_t resident_bytes = 0;  // Of records.
  size_t leaving_bytes = 0;   // Still in memory, as their copies are not finished.
  int64_t freed_bytes = 0;    // How much more plain autograd would have in memory.
  std::optional<CopyOut> oldest_copy{};
  size_t copy_count = 0;
  Weights weights{};
};

// The most that was in use over some time. An accelerator's allocator may give only bounds on it.
struct Peak {
  size_t nbytes = 0;         // It may be too high, but never too low.
  size_t certain_bytes = 0;  // Never too high.
  size_t loose_bytes = 0;    // What it would have been had nothing been freed meanwhile.
  size_t likely_bytes = 0;   // A guess between the first two, for the report.
};

// A place in the program at which the planner can act: an op, a save, a read, or the use of a
// weight.
struct DecisionPoint {
  Phase phase = Phase::kForward;
  uint64_t name = 0;        // The same for the same op or node, whatever the batch.
  size_t nbytes = 0;        // Of the activation there, or 0.
  size_t result_bytes = 0;  // What the coming op or node will make, as far as its shapes say.
};

// What a read is about to bring back, and how much more it needs while it does.
struct Demand {
  size_t nbytes = 0, working_bytes = 0;
};

// A unit is what is evicted as one: a record, or all the records of a checkpointed region. Units
// are numbered in the order that they were made.
using UnitId = int64_t;

// Dropped records that have to be rebuilt together, because each is computed from the one before.
struct Chain {
  size_t nbytes = 0, length = 0;
};

// What evicting a unit would take, as things stand.
struct EvictionCost {
  enum class Kind {
    kRecord,
    kReturned,  // It has left before, and is back or on its way because it is needed.
    kRegion,
    kOpenRegion,  // Its first run is not over, so its price is not known yet.
  };

  Kind kind = Kind::kRecord;
  size_t nbytes = 0;                        // What it would free.
  std::optional<double> rebuild_seconds{};  // Nothing if it cannot be computed again.
  size_t refetched_bytes = 0;               // What would have to be copied back once more.
  Chain chain{}, dependents{};              // With it at their end, and those that start from it.
  bool must_wait = false;                   // Somebody else holds it, or a source of it, for now.
  size_t region_bytes = 0;                  // Of the region that would take it along.
  bool is_arriving = false;
  bool must_pin = false;     // A copy of it would need more pinned memory than there is.
  size_t rebuild_bytes = 0;  // The most that rebuilding it needs at once, with its sources.
};

// The one question that the planner asks.
class Units {
 public:
  virtual ~Units() = default;
  // Nothing if the unit is gone, or cannot be evicted now. It is offered again when it can.
  virtual std::optional<EvictionCost> eviction_cost(UnitId unit) const = 0;
};

// The next use, in the schedule, of something that is away.
struct Fetch {
  size_t nbytes = 0;
  size_t away_bytes = 0;                          // It, and all that is to come back after it.
  size_t arriving_bytes = 0, arriving_count = 0;  // Prefetched before it, and not yet read.
  double seconds_ahead = 0;                       // In the forward pass's time.
  bool is_expected = false;                       // See `Planner::expected_nodes`.
  size_t rise_bytes = 0;  // The most that other records will add to the resident ones before then.
};

}  // namespace tse::plan
