// Writes down what happens on one device, for the stats and the report. It decides nothing.
#pragma once

#include <unordered_map>

#include "facts.h"
#include "offload/core/backward_pass.h"
#include "offload/core/ledger.h"
#include "offload/observe/gauge.h"
#include "ticket.h"

namespace tse::offload {

// See Note [The GIL is the lock].
class Journal final : public Listener, public std::enable_shared_from_this<Journal> {
 public:
  // The memory at one moment, and the peak since the last.
  struct Reading {
    plan::Usage usage;
    Gauge::Peak peak;
    size_t tensor_bytes;     // It stays the same when a managed weight moves.
    size_t shared_bytes;     // Of the records that others hold too.
    size_t evictable_bytes;  // What could be out of memory by now.
  };

  // `idle_reason` is why a record that is free to leave stays.
  Journal(c10::Device device, Stats stats, Reason idle_reason)
      : device_(device), stats_(std::move(stats)), idle_reason_(idle_reason) {}

  // `waits` is null unless copies run on a stream of their own.
  void begin_step(
      const Reading& reading, std::optional<Terms> terms, std::shared_ptr<WaitTimer> waits);
  void end_step(const Reading& reading, double forward_seconds);

  // Counts a save of the record in the stats of the manager that first saved it.
  static void count_save(Record& record);
  // `record` is null for a tensor that stays for `reason` with no record.
  std::shared_ptr<Ticket> note_save(
      const at::Tensor& tensor, size_t nbytes, Record* record, Reason reason);
  // A save of a region that keeps nothing.
  void note_forgone(size_t nbytes);
  // Of every save, with or without a ticket.
  void note_shape(const at::Tensor& tensor);
  void note_region(bool is_kept);
  void note_second_run(int cause, const std::string& op);
  void note_gradients(const std::vector<GradientShare>& shares);
  // A chunked loss begins, whose chunks could grow so many times with the batch. It sums the
  // head's gradient in `sum_bytes`.
  void note_chunked_loss(double growth, size_t sum_bytes);
  void note_chunked_mlp();
  void note_weight_trip(size_t nbytes, bool is_outward);
  std::unique_ptr<Span> time_wait_for_weight(size_t nbytes);
  // Memory is over the limit, and none of the idle records can leave.
  static void note_stuck(const Ledger& ledger);
  void note_read(const Ticket* ticket, bool reader_is_trusted);
  // Names the op that has just returned. The name must stay valid until this is called with null.
  void note_op(const char* name) {
    op_ = name;
  }
  // At a decision point, before and after the mover acts.
  void arrive(Phase phase, const Reading& reading);
  void depart(const Reading& reading);

  void on_copy_out(size_t nbytes) override {
    stats_.add(Total::kOffloaded, nbytes);
  }
  void on_copy_back(size_t nbytes) override {
    stats_.add(Total::kRestored, nbytes);
  }
  void on_rebuilt(size_t nbytes) override {
    stats_.add(Total::kRecomputed, nbytes);
  }
  std::unique_ptr<Span> time_wait(size_t copy_bytes) override;
  std::unique_ptr<Span> time_rebuild(double estimated_seconds) override;

  // Null before a step has ended.
  const std::shared_ptr<const StepFacts>& last_step() const {
    return last_step_;
  }
  const std::shared_ptr<const StepFacts>& fullest_step() const {
    return fullest_step_;
  }

 private:
  friend class Ticket;
  class Notes;

  std::shared_ptr<Ticket> ticket_for(
      const at::Tensor& tensor, size_t nbytes, Record* record, Reason reason);
  size_t unrecorded_bytes() const {
    return small_bytes_ + other_unrecorded_bytes_;
  }
  void add_entry(Ticket& ticket, const at::Tensor& tensor, Reason reason);
  void note_state(const Reading& reading);
  size_t take_gradient_bytes();
  void note_peak(const Reading& reading);
  void end_interval();

  const c10::Device device_;
  const Stats stats_;
  const Reason idle_reason_;
  std::shared_ptr<StepFacts> step_;
  std::shared_ptr<const StepFacts> last_step_, fullest_step_;
  int64_t step_number_ = 0;
  bool is_open_ = false;
  double began_seconds_ = 0, disk_seconds_before_ = 0;
  int64_t failed_bytes_before_ = 0;

  Interval interval_;
  size_t evictable_bytes_ = 0, tensor_bytes_ = 0;  // At its start.
  size_t read_bytes_ = 0;  // Of what backward has read during it, if that had stayed.
  // While a chunked loss runs, forward or backward: how many storages were saved before it.
  std::optional<size_t> loss_after_;
  size_t loss_sum_bytes_ = 0;
  std::vector<GradientShare> coming_gradients_;  // The next is last.
  const char* op_ = nullptr;
  const char* node_ = nullptr;  // It made what was last saved, or is reading in backward.
  size_t intervals_ = 0, intervals_per_point_ = 1;

  // Saves that stay with no record. Each holds its storage, so no other can appear at its address.
  std::unordered_map<const void*, std::weak_ptr<Ticket>> unrecorded_;
  size_t small_bytes_ = 0, other_unrecorded_bytes_ = 0;
  // Records that autograd did not see made, and that others have always held: inputs, buffers, and
  // the aliases of weights that compiled code saves. They are state, and not activations.
  size_t outside_bytes_ = 0;
};

}  // namespace tse::offload
