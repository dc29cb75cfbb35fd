// `MemoryBudget` on one device.
#pragma once

#include "mover.h"
#include "offload/observe/costs.h"
#include "offload/plan/planner.h"
#include "offload/rebuild/program.h"
#include "offload/rebuild/region.h"
#include "weight_mover.h"

namespace tse::offload {

// Tells the planner what happens, and makes the moves that it gives. It chooses nothing itself.
class BudgetMover final : public Mover, private plan::Units {
 public:
  BudgetMover(Parts parts, const PySetup& setup);

  void begin_block() override;
  void note_save(Record* record, size_t nbytes) override;
  void note_op(OpCall& call) override;
  void advance(const std::shared_ptr<Schedule>& schedule, size_t place) override;
  void after_rebuild(Schedule& schedule, const Records& sources) override;
  bool needs_schedule() const override {
    return !is_at_rest_;
  }
  void end_pass() override;
  double forward_seconds() const override {
    return planner_.forward_seconds();
  }
  // A region has made its first save on this device.
  void note_region(const std::shared_ptr<Region>& region);
  void note_region_end(const Region& region) {
    planner_.offer(region.number);
    if (!region.is_nested()) {
      weights_.note_region_end();
    }
  }
  // As an outermost block begins, with all the weights that are on this device.
  void manage(std::vector<std::shared_ptr<Weight>> weights);
  // Just before a call of a block, or of the backward pass that follows it.
  void note_use(const WeightUse& use, bool is_backward);
  bool is_in_a_step() const {
    return step_is_open_;
  }

 private:
  std::optional<Terms> on_step_begun() override;
  bool on_arrival(const plan::DecisionPoint& point, const Journal::Reading& now) override;
  void balance(Phase phase, const Records& wanted) override;
  plan::Weights weight_facts() const override {
    return weights_.facts();
  }
  void on_departure(const plan::Usage& usage) override {
    planner_.depart(usage);
  }
  void on_step_ended(const plan::Peak& peak) override;
  bool admits(const Schedule& schedule, size_t place, plan::Fetch fetch) override;

  std::optional<plan::EvictionCost> eviction_cost(plan::UnitId unit) const override;
  // Null if there is no such unit, or it cannot be evicted now.
  std::shared_ptr<Unit> unit_numbered(plan::UnitId unit) const;
  // Its price falls when one of its records is let go of, or is dropped.
  void offer_region_of(plan::UnitId unit);
  void offer_units(bool all);
  void make(const plan::Move& move);
  void drop(plan::UnitId number);
  void note_stream();
  void watch_weights_if_needed();
  void fetch_for_use(Weight& weight, size_t other_bytes);
  void prefetch_weights();

  const PyLimit limit_;
  const bool recomputes_;
  const size_t min_bytes_;
  plan::Planner planner_;
  WeightMover weights_;
  size_t wanted_weight_bytes_ = 0, rebuild_bytes_ = 0;  // At the current decision point.
  bool is_at_rest_ = false;  // There is ample room, and nothing has left.
  Costs costs_;
  DrawCounts draw_counts_;
  std::map<plan::UnitId, std::weak_ptr<Region>> regions_;
  std::weak_ptr<Schedule> schedule_;  // Of the running backward pass.
  const int64_t frees_before_ = WriteWatch::frees();
  int64_t failures_before_step_ = 0;
  c10::SmallVector<c10::Stream, 2> streams_;  // Those that the live graphs were made on.
};

}  // namespace tse::offload
