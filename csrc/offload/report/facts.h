// The facts of one device's training step, for `report()`.
#pragma once

#include <map>

#include "offload/base/python_side.h"
#include "offload/plan/facts.h"
#include "wait_timer.h"

namespace tse::offload {

using plan::Phase;

enum class Fate { kKept, kOffloaded, kRecomputed };

// A storage that the forward pass saved, however many times. Names are those of autograd's nodes.
struct SavedStorage {
  size_t number;  // Storages are numbered in the order that the step first saved them.
  size_t nbytes;
  c10::DimVector shape;
  c10::ScalarType dtype;
  Reason reason;      // Why it stayed, for as long as it did.
  const char* maker;  // Null if autograd did not see it made.
  const char* reader = nullptr;
  uint64_t reader_number = 0;
  Fate fate = Fate::kKept;
  size_t let_go_at = SIZE_MAX;  // How many had been saved when all others had let go of it.
};

// The time from one decision point to the next.
struct Interval {
  double end_seconds = 0;
  Phase phase = Phase::kForward;
  size_t number = 0;  // Of the storage that was last saved or read.
  size_t peak_bytes = 0;
  size_t saved_bytes = 0;     // Saved activations in memory, at its start.
  int64_t freed_bytes = 0;    // How much more plain autograd would have had in memory.
  int64_t held_bytes = 0;     // Tensors at its end that are unsaved, or that others hold too.
  size_t weight_bytes = 0;    // Managed weights in memory.
  int64_t needed_bytes = 0;   // The tensors at its peak that could not have been out of memory.
  int64_t chunk_bytes = 0;    // The part of those that a chunked loss made during it.
  size_t gradient_bytes = 0;  // The part that is new gradients of parameters, or shares of them.
};

// Regions that ran again for one reason.
struct SecondRuns {
  size_t count = 0;
  std::string op;  // The first that gave cause, where that is known.
};

// What a budget's step had to work with.
struct Terms {
  size_t limit_bytes, capacity_bytes;
  bool may_offload, may_recompute;
};

// Its lists have a bound, so a step that never ends cannot fill the memory. Its totals are exact.
struct StepFacts {
  // The peak is `peak.peak_bytes`, or lies between this and that.
  size_t certain_peak_bytes = 0;
  // What it would have been if nothing had left memory, and if all that can had.
  size_t plain_peak_bytes = 0, least_peak_bytes = 0;
  size_t stranded_bytes = 0;   // When the allocator held the most that it could not give back.
  std::optional<Terms> terms;  // An offloader has none.
  int64_t number = 0;          // The first step is 1.
  // The least memory that was neither saved activations nor managed weights. A step is first
  // noticed at a save, and by then a compiled model has run its whole forward pass, so the memory
  // then can be far too high.
  size_t state_bytes = 0;
  // The tensors among that, and the most that was ever neither a tensor nor a managed weight.
  int64_t state_tensor_bytes = INT64_MAX, other_bytes = INT64_MIN;
  // The parameters' gradients that the step began with, and those that it made.
  size_t old_gradient_bytes = 0, new_gradient_bytes = 0;
  Interval peak;
  std::string peak_op;
  std::array<size_t, 3> bytes_by_fate{};
  size_t count = 0, small_count = 0, small_bytes = 0;
  size_t failed_write_bytes = 0;  // They count as offloaded here, though they stayed.
  std::vector<std::shared_ptr<SavedStorage>> storages;  // All of them, or else the largest.
  std::vector<Interval> timeline;                       // Neighbours are merged if need be.
  bool uses_checkpointing = false;
  size_t regions = 0, refused_regions = 0;  // The second were not kept from their start.
  std::map<int, SecondRuns> second_runs;    // By `Doubt::Cause`.
  // The shape of the largest save that may grow as the square of the length, like attention's mask.
  c10::DimVector square_shape;
  double chunk_growth = 0;  // How many times larger the loss's chunks can get. 0 if it has none.
  bool chunks_mlp = false;
  double disk_seconds = 0, replay_seconds = 0;
  double forward_seconds = 0;  // Only a budget times its ops.
  // For activations and for weights. They are null unless copies run on a stream of their own.
  std::shared_ptr<WaitTimer> waits, weight_waits;
  size_t managed_bytes = 0, largest_weight_bytes = 0;
  size_t fetched_weight_bytes = 0, sent_weight_bytes = 0;
  double weight_seconds = 0;  // The CPU's, by the clock.
};

// The fields of `DeviceStep` in offload/_facts.py.
py::dict describe_step(c10::Device device, const StepFacts& step);

}  // namespace tse::offload
