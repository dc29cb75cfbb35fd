// One device's part of an engine.
#pragma once

#include "offload/report/journal.h"
#include "offload/tiers/outbox.h"

namespace tse::offload {

struct OpCall;

// Moves one device's records. A subclass chooses which, and when.
class Lane {
 public:
  // How far ahead of a backward pass the prefetcher works, in saves.
  struct Reach {
    size_t expected_saves;  // Resident records this near are not to leave.
    size_t prefetched_saves;
    Window window;
  };

  // The tier is null if nothing is to be offloaded.
  Lane(std::shared_ptr<Ledger> records, std::shared_ptr<Tier> place, Gauge gauge)
      : ledger(std::move(records)), tier(std::move(place)), meter_(std::move(gauge)) {}
  virtual ~Lane() = default;

  void begin_block();
  virtual void note_save(Record* record, size_t nbytes);
  virtual void note_op(OpCall& /*call*/) {}
  // A decision point: measures memory, and lets the subclass act. `wanted` is a record that is
  // about to be loaded. `scans` is how many more long-lived storages to look at than usual.
  void decide(Phase phase, const std::shared_ptr<Record>& wanted = nullptr, size_t scans = 0);
  // Measures again after a load or a prefetch, so that its memory does not count as a jump.
  void note_loaded();
  void end_pass();
  // Returns when all that may leave has left.
  void synchronize();

  virtual Reach reach() const = 0;
  // Whether a prefetch may take this much memory. If it is urgent, others may have to leave for it.
  virtual bool admit(size_t /*nbytes*/, bool /*urgent*/) {
    return true;
  }

  const std::shared_ptr<Ledger> ledger;
  const std::shared_ptr<Tier> tier;

 protected:
  virtual void on_block() {}
  virtual void on_step_begun() {}
  virtual void balance(Phase phase, const std::shared_ptr<Record>& wanted) = 0;
  virtual void on_step_ended() {}

  // Begins a step unless one is under way.
  void open_step();
  // Starts an idle record's departure, unless another thread has taken it meanwhile.
  void send_away(Record& record, double due_seconds = 0);
  // The bytes of records that count as away, but whose storages are still in memory.
  size_t leaving_bytes() const;
  // How much less is in memory than plain autograd would have.
  int64_t freed_bytes() const;
  Journal::Holdings holdings() const;

  Meter meter_;
  Outbox outbox_;
  bool step_is_open_ = false;
};

// `ActivationOffloader`: all but the newest `keep_bytes` leave as soon as they may, oldest first.
class OffloadLane final : public Lane {
 public:
  OffloadLane(
      std::shared_ptr<Ledger> records, std::shared_ptr<Tier> place, Gauge gauge, size_t keep)
      : Lane(std::move(records), std::move(place), std::move(gauge)), keep_bytes_(keep) {}

  Reach reach() const override {
    return {SIZE_MAX / 2, SIZE_MAX / 2, tier->window};
  }

 private:
  void on_block() override;
  void balance(Phase phase, const std::shared_ptr<Record>& wanted) override;

  const size_t keep_bytes_;
};

}  // namespace tse::offload
