// One device's part of an engine.
#pragma once

#include "offload/core/outbox.h"
#include "offload/core/schedule.h"
#include "offload/report/journal.h"

namespace tse::offload {

struct OpCall;

// Measures and moves one device's records. A subclass says which, and when.
class Mover {
 public:
  struct Parts {
    std::shared_ptr<Journal> journal;
    std::shared_ptr<Ledger> ledger;
    std::shared_ptr<Tier> tier;  // Null if nothing is to be offloaded.
    Gauge gauge;
  };

  explicit Mover(Parts parts);
  virtual ~Mover() = default;

  virtual void begin_block();
  // `record` is null for a tensor that stays.
  virtual void note_save(Record* record, size_t nbytes);
  virtual void note_op(OpCall& /*call*/) {}
  // Looks at the memory between two decision points, which tightens the bound on the peak.
  void sample() {
    gauge_.read();
  }
  // The peak since the last call, in or between steps. It takes nothing from a step's own peaks.
  plan::Peak take_outer_peak() {
    return gauge_.take_outer_peak();
  }
  // A decision point: measures memory, and lets the subclass act. `wanted` are about to be loaded.
  // `scans` is how many more long-lived storages to look at than usual.
  void decide(const plan::DecisionPoint& point, const Records& wanted = {}, size_t scans = 0);
  // These come before and after a read in a backward pass, which is at this place in its order.
  virtual void advance(const std::shared_ptr<Schedule>& schedule, size_t place) = 0;
  virtual void after_rebuild(Schedule& /*schedule*/, const Records& /*sources*/) {}
  void prefetch(Schedule& schedule);
  // Until then, those need not be called.
  virtual bool needs_schedule() const {
    return true;
  }
  virtual void end_pass();
  // Returns when all that may leave has left.
  void synchronize();

  // How far the forward pass has come, for a subclass that keeps a clock.
  virtual double forward_seconds() const {
    return 0;
  }

  const std::shared_ptr<Journal> journal;
  const std::shared_ptr<Ledger> ledger;
  const std::shared_ptr<Tier> tier;

 protected:
  virtual std::optional<Terms> on_step_begun() {
    return std::nullopt;
  }
  // The reading's peak is the most that was in use since the mover last acted.
  // Returns whether `balance` may have anything to do.
  virtual bool on_arrival(const plan::DecisionPoint& /*point*/, const Journal::Reading& /*now*/) {
    return true;
  }
  virtual void balance(Phase phase, const Records& wanted) = 0;
  virtual plan::Weights weight_facts() const {
    return {};
  }
  virtual void on_departure(const plan::Usage& /*usage*/) {}
  virtual void on_step_ended(const plan::Peak& /*peak*/) {}
  // Whether to start the prefetch for the use at this place.
  virtual bool admits(const Schedule& schedule, size_t place, plan::Fetch fetch) = 0;

  // Begins a step unless one is under way.
  void open_step();
  // Starts to copy an idle record out, unless another thread has taken it meanwhile.
  void send_away(Record& record, double due_seconds = 0);
  // It reads the gauge again if the mover has freed or loaded anything since the last time.
  plan::Usage usage();
  // The mover has finished acting.
  void depart() {
    depart(take_reading());
  }

  Gauge gauge_;
  Outbox outbox_;
  bool step_is_open_ = false;

 private:
  Journal::Reading take_reading();
  void depart(const Journal::Reading& reading);
  // The bytes of records that count as away, but whose storages are still in memory.
  size_t leaving_bytes() const;

  std::pair<int64_t, size_t> moved_at_reading_;  // The freed bytes, and the resident weights.
};

}  // namespace tse::offload
