// `MemoryBudget` on one device: carries out the plan of offload/_policy.py, and holds the limit.
#pragma once

#include "lane.h"
#include "offload/rebuild/costs.h"
#include "offload/rebuild/program.h"

namespace tse::offload {

// Note [Holding the limit]
// ~~~~~~~~~~~~~~~~~~~~~~~~
// The plan only makes a step fast, and the limit holds even if the plan is poor. At each decision
// point the lane measures the memory in use, and adds the largest jump that it has seen in that
// phase. It then frees storages until the sum fits, each in the way that costs the least time for
// each byte.
//
// Dropping a storage is instant, so that is left until the memory is needed. Offloading is free
// only while compute hides it, and time in which the link was idle cannot be used later. So the
// lane offloads as many bytes as the plan says from the start of a pass, beginning with those that
// would be dearest to recompute.
//
// If no earlier step was as large as this one, its jumps are unknown. It then runs lean, which
// means that all that may leave does so at once.
class BudgetLane final : public Lane {
 public:
  // `planner` is a DevicePlanner of offload/_budget.py.
  BudgetLane(
      std::shared_ptr<Ledger> records,
      std::shared_ptr<Tier> place,
      Gauge gauge,
      py::object planner,
      size_t min_bytes);

  void note_save(Record* record, size_t nbytes) override;
  void note_op(OpCall& call) override;
  Reach reach() const override;
  bool admit(size_t nbytes, bool urgent) override;

 private:
  // `Plan` in offload/_policy.py explains each field.
  struct Plan {
    size_t limit_bytes = 0;
    bool lean = true;
    bool fits = false;
    std::array<size_t, kPhases> jump_bytes{};
    size_t offload_bytes = 0;
    bool record_weights = false;
    size_t chain_bytes = 0;
    size_t prefetch_bytes = 0;
  };
  // What a step did, for the planner.
  struct Tally {
    size_t offloaded_bytes = 0;
    size_t cheap_bytes = 0;
    size_t largest_bytes = 0;
    size_t largest_away_bytes = 0;
    size_t longest_chain_bytes = 0;
    double op_seconds = 0;
  };
  struct Candidate {
    std::shared_ptr<Record> record;
    std::optional<Draft> draft;  // None if the record can come back as it is.
    double seconds_per_byte;
  };

  void on_step_begun() override;
  void balance(Phase phase, const std::shared_ptr<Record>& wanted) override;
  void on_step_ended() override;

  void replan();
  size_t reserve_bytes(Phase phase) const;
  bool is_over(size_t extra_bytes);

  std::optional<Candidate> appraise(const std::shared_ptr<Record>& record);
  void rank_new_records();
  std::optional<Candidate> cheapest_to_drop();
  std::shared_ptr<Record> dearest_to_drop() const;
  void drop(Candidate candidate);
  void offload(Record& record);

  void run_lean(Phase phase);
  void offload_early();
  // Frees the next storage, if one can be freed. Without `may_stall`, only by dropping.
  bool free_one(bool may_stall);
  void finish_hidden_departures();

  const py::object planner_;
  const bool recomputes_;
  const size_t small_bytes_;
  Costs costs_;
  Plan plan_;
  Tally tally_;
  double link_seconds_per_byte_ = 0;

  // The running total of saved bytes at each save, in this step and in the last. Comparing the two
  // predicts how large this step will be.
  std::vector<size_t> growth_, last_growth_;
  size_t planned_saved_bytes_ = 0;

  // An accelerator's host runs ahead of it, so these estimate its time: when the ops so far will
  // have run, and when the copies so far will have.
  double compute_seconds_ = 0, link_seconds_ = 0, longest_op_seconds_ = 0;

  const int64_t frees_before_ = WriteWatch::frees();
  // Replays run on the stream of their ops. If saves come from several, nothing is dropped.
  std::optional<c10::Stream> stream_;
  bool has_one_stream_ = true;
};

}  // namespace tse::offload
