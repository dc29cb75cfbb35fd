// `MemoryBudget` on one device.
#pragma once

#include "lane.h"
#include "offload/observe/costs.h"
#include "offload/plan/planner.h"
#include "offload/rebuild/program.h"
#include "offload/rebuild/region.h"

namespace tse::offload {

// Tells the planner what happens, and makes the moves that it gives. It chooses nothing itself.
class BudgetLane final : public Lane, private plan::Device {
 public:
  // `keeper` is a DeviceLimit of offload/_limits.py.
  BudgetLane(Parts parts, py::object keeper, bool recomputes, size_t min_bytes);

  void begin_block() override;
  void note_save(Record* record, size_t nbytes) override;
  void note_op(OpCall& call) override;
  void advance(const std::shared_ptr<Prefetcher>& prefetcher, size_t place) override;
  double forward_seconds() const override {
    return planner_.forward_seconds();
  }
  // A region has made its first save on this device.
  void note_region(const std::shared_ptr<Region>& region);
  void note_region_end(const Region& region) {
    planner_.note_region_end();
    planner_.offer(region.number);
  }
  // See `spare_bytes` in offload/_room.py.
  size_t spare_bytes();

 private:
  std::optional<Terms> on_step_begun() override;
  void on_arrival(const plan::Site& site, const plan::Peak& peak) override;
  void balance(Phase phase, const Records& wanted) override;
  void on_departure(const plan::Level& level) override;
  void on_step_ended(const plan::Peak& peak) override;
  bool admits(const Prefetcher& prefetcher, const Prefetcher::Request& request) override;

  std::optional<plan::Quote> quote(plan::UnitId unit) override;
  bool can_allocate(const plan::Sizes& sizes) override {
    return gauge_.try_allocating(sizes);
  }
  size_t widest_gradient_bytes() override;
  std::vector<plan::Segment> segments() override;
  // Null if there is no such unit, or it cannot be evicted now.
  std::shared_ptr<Unit> unit_numbered(plan::UnitId unit) const;
  // Its price falls when one of its records is let go of, or is dropped.
  void offer_region_of(plan::UnitId unit);
  void offer_units(bool all);
  void make_moves(const plan::Sizes& wanted, size_t working_bytes);
  void make(const plan::Move& move);
  void note_stream();
  void release_cache();

  const py::object keeper_;
  const bool recomputes_;
  const size_t small_bytes_;
  plan::Planner planner_;
  Costs costs_;
  DrawCounts draw_counts_;
  std::map<plan::UnitId, std::weak_ptr<Region>> regions_;
  std::weak_ptr<Prefetcher> prefetcher_;  // Of the running backward pass.
  const int64_t frees_before_ = WriteWatch::frees();
  int64_t failures_before_step_ = 0;
  c10::SmallVector<c10::Stream, 2> streams_;  // Those that the live graphs were made on.
};

}  // namespace tse::offload
