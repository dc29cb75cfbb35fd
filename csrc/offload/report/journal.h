// The facts of one device's training step, for `report()`. Nothing is decided by them.
#pragma once

#include <unordered_map>

#include "offload/memory/meter.h"
#include "wait_timer.h"

namespace tse::offload {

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
  size_t saved_bytes = 0;   // Saved activations in memory, at its start.
  int64_t freed_bytes = 0;  // How much more plain autograd would have had in memory.
  int64_t held_bytes = 0;   // Tensors at its end that are unsaved, or that others hold too.
};

// Its lists have a bound, so a step that never ends cannot fill the memory. Its totals are exact.
struct StepFacts {
  Usage usage;
  // The least memory that was not saved activations. A step is first noticed at a save, and by then
  // a compiled model has run its whole forward pass, so `Usage::base_bytes` can be far too high.
  size_t state_bytes = 0;
  Interval peak;
  std::string peak_op;
  std::array<size_t, 3> bytes_by_fate{};
  size_t count = 0, small_count = 0, small_bytes = 0;
  size_t failed_write_bytes = 0;  // They count as offloaded here, though they stayed.
  std::vector<std::shared_ptr<SavedStorage>> storages;  // All of them, or else the largest.
  std::vector<Interval> timeline;                       // Neighbours are merged if need be.
  bool uses_checkpointing = false;
  double disk_seconds = 0, replay_seconds = 0;
  std::shared_ptr<WaitTimer> waits;  // Null unless copies run on a stream of their own.
};

// A saved storage's link to the journal. Its saves and its record own it, and it owns no tensor.
class Ticket {
 public:
  Ticket(std::shared_ptr<Journal> journal, size_t nbytes)
      : journal_(std::move(journal)), nbytes_(nbytes) {}
  ~Ticket();

  void note_reason(Reason reason);
  void note_departure(Fate fate);

 private:
  friend class Journal;
  // Null unless it belongs to the step that is under way.
  SavedStorage* entry() const;
  void count_as(size_t* total);

  const std::shared_ptr<Journal> journal_;
  const size_t nbytes_;
  const void* key_ = nullptr;  // Its address in `Journal::unrecorded_`.
  size_t* total_ = nullptr;    // The journal's total that has its bytes, if one does.
  int64_t step_ = -1;
  std::shared_ptr<SavedStorage> entry_;
};

// Writes down what a lane tells it. See Note [The GIL is the lock].
class Journal : public std::enable_shared_from_this<Journal> {
 public:
  // Where a lane's records are.
  struct Holdings {
    size_t resident_bytes, shared_bytes, leaving_bytes;
    int64_t freed_bytes;
  };

  // Adds a replay's time to the step: by the clock on the CPU, and elsewhere as it was estimated.
  class Replay {
   public:
    Replay(Journal& journal, double estimated_seconds);
    void finish();

   private:
    Journal& journal_;
    const double estimated_seconds_, began_seconds_, lost_seconds_;
  };

  Journal(c10::Device device, Stats stats) : device_(device), stats_(std::move(stats)) {}

  void begin_step(size_t base_bytes, std::shared_ptr<WaitTimer> waits);
  void end_step(Meter& meter);

  // `record` is null for a tensor that stays for `reason` with no record.
  std::shared_ptr<Ticket> note_save(
      const at::Tensor& tensor, size_t nbytes, Record* record, Reason reason);
  void note_read(const Ticket* ticket, bool reader_is_trusted);
  // Names the op that has just returned. The name must stay valid until this is called with null.
  void note_op(const char* name) {
    op_ = name;
  }
  // At a decision point, before and after the lane acts.
  void arrive(Meter& meter, Phase phase, const Holdings& holdings);
  void depart(const Holdings& holdings);

  std::shared_ptr<WaitTimer> waits() const {
    return is_open_ ? step_->waits : nullptr;
  }

  std::shared_ptr<const StepFacts> last_step;

 private:
  friend class Ticket;
  std::shared_ptr<Ticket> ticket_for(const at::Tensor& tensor, size_t nbytes, Record* record);
  void add_entry(Ticket& ticket, const at::Tensor& tensor, Reason reason);
  void end_interval(Meter& meter);

  const c10::Device device_;
  const Stats stats_;
  std::shared_ptr<StepFacts> step_;
  int64_t step_number_ = 0;
  bool is_open_ = false;
  double began_seconds_ = 0, disk_seconds_before_ = 0;
  int64_t failed_bytes_before_ = 0;

  Interval interval_;
  const char* op_ = nullptr;
  const char* node_ = nullptr;  // It made what was last saved, or is reading in backward.
  size_t intervals_ = 0, intervals_per_point_ = 1;

  // Saves that stay with no record. Each holds its storage, so no other can appear at its address.
  std::unordered_map<const void*, std::weak_ptr<Ticket>> unrecorded_;
  size_t unrecorded_bytes_ = 0;
  // Records that autograd did not see made, and that others have always held: inputs, buffers, and
  // the aliases of weights that compiled code saves. They are state, and not activations.
  size_t outside_bytes_ = 0;
};

}  // namespace tse::offload
