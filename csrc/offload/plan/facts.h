// What the planner is told, and what it answers. Nothing in this folder knows a tensor or a device.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

namespace tse::plan {

inline size_t less_by(size_t nbytes, size_t less) {
  return nbytes - std::min(nbytes, less);
}

// Of several tensors, in bytes.
using Sizes = std::vector<size_t>;

inline size_t total_of(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), size_t(0));
}

inline size_t largest_of(const Sizes& sizes) {
  return sizes.empty() ? 0 : *std::max_element(sizes.begin(), sizes.end());
}

// `kBetween` runs from the end of a block to the next block or the backward pass.
enum class Phase { kForward, kBetween, kBackward };

// What never changes for one budget on one device.
struct Traits {
  bool offloads = true;
  // An accelerator's copies are free while it computes. The CPU's share its cores, and a process
  // that takes all of the machine's memory is killed rather than told.
  bool is_accelerator = true;
  size_t window_bytes = SIZE_MAX;  // How much may be in flight each way, on the CPU.
};

// What is known as a step begins.
struct Start {
  std::optional<size_t> limit_bytes;  // As the user stated it. 0 asks for the least memory.
  size_t capacity_bytes = SIZE_MAX;   // The most that the process could have on the device.
  size_t base_bytes = 0;              // In use, less what earlier graphs have saved.
  bool follows_first_update = false;  // Of the optimizer, before which the cache is released.
};

// The memory at one moment.
struct Level {
  size_t used_bytes = 0;
  size_t stranded_bytes = 0;  // Free, but in segments that the allocator cannot give back.
  size_t resident_bytes = 0;  // Of records.
  size_t leaving_bytes = 0;   // Still in memory, as their copies are not finished.
  int64_t freed_bytes = 0;    // How much more plain autograd would have in memory.

  struct Copy {
    size_t nbytes;
    double due_seconds;  // As the planner gave it when the copy began.
  };
  std::optional<Copy> oldest_copy{};
  size_t awaited_bytes = 0;  // Freed, but another stream still uses them. They may end up stranded.
};

// The most that was in use over some time. An accelerator's allocator may give only bounds on it.
struct Peak {
  size_t nbytes = 0;         // It may be too high, but never too low.
  size_t certain_bytes = 0;  // Never too high.
  size_t loose_bytes = 0;    // What it would have been had nothing been freed meanwhile.
  size_t likely_bytes = 0;   // A guess between the first two, for the report.
};

// A place in the program at which the planner can act: the end of an op, a save or a read.
struct Site {
  Phase phase = Phase::kForward;
  uint64_t name = 0;  // The same for the same op or node, whatever the batch.
  size_t nbytes = 0;  // Of the activation there, or 0.
};

// A unit is what is evicted as one: a record, or all the records of a checkpointed region. Units
// are numbered in the order that they were made.
using UnitId = int64_t;

// Dropped records that have to be rebuilt together, because each is computed from the one before.
struct Chain {
  size_t nbytes = 0;
  size_t length = 0;
};

// What evicting a unit would take, as things stand.
struct Quote {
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
};

// A piece of one of the allocator's segments.
struct Block {
  enum class Use { kFree, kMovable, kPinned };

  uintptr_t address;
  size_t nbytes;
  Use use;
};
using Segment = std::vector<Block>;  // By address.

// Neighbouring blocks of one segment.
struct Stretch {
  uintptr_t address = 0;
  size_t nbytes = 0;

  bool contains(uintptr_t other) const {
    return other >= address && other - address < nbytes;
  }
};

// What the planner may ask.
class Device {
 public:
  virtual ~Device() = default;
  // Nothing if the unit is gone, or cannot be evicted now. It is offered again when it can.
  virtual std::optional<Quote> quote(UnitId unit) = 0;
  // See Note [Trial allocations].
  virtual bool can_allocate(const Sizes& sizes) = 0;
  // The largest that the running node takes, or that it or a node before the next read makes.
  virtual size_t widest_gradient_bytes() = 0;
  // None if no record can move. See Note [Compaction].
  virtual std::vector<Segment> segments() = 0;
};

// A record that is away, and that the running backward pass will read.
struct Fetch {
  size_t nbytes = 0;
  size_t away_bytes = 0;      // It, and all that is still to come back after it.
  size_t arriving_bytes = 0;  // Prefetched before it, and not yet read.
  size_t rise_bytes = 0;  // The most that other records will add to the resident ones before then.
  double seconds_ahead = 0;  // How long the forward pass took from its save to the current node's.
  bool is_expected = false;  // See `Planner::expected_nodes`.
};

struct Move {
  enum class Kind { kDone, kDrop, kCopy, kFinishOldestCopy, kFetch, kReleaseCache, kClear };

  Kind kind = Kind::kDone;
  UnitId unit = 0;
  double due_seconds = 0;  // When a copy should be over.
  Stretch stretch{};       // What is to be cleared of records.
};

}  // namespace tse::plan
