#include "region_runs.h"

#include "budget_mover.h"
#include "offload/torch/hooks.h"
#include "offload/torch/nodes.h"
#include "open_blocks.h"

namespace tse::offload {
namespace {

// Those whose first run this thread is in, outermost first.
thread_local std::vector<std::weak_ptr<Region>> running_regions;

}  // namespace

std::shared_ptr<RegionRuns> RegionRuns::for_this_thread() {
  const auto engine = std::static_pointer_cast<Engine>(innermost_listener());
  const bool is_ours = engine && engine->recomputes() && compat::backward_pass_id() < 0 &&
                       listener_gets_saves() && !innermost_block(engine.get()).paused &&
                       !compat::saved_tensors_hooks_are_deferred() &&
                       !compat::fake_mode_is_active() && !compat::graph_is_being_recorded();
  return is_ours ? std::make_shared<RegionRuns>(engine) : nullptr;
}

RegionRuns::RegionRuns(std::shared_ptr<Engine> engine)
    : engine_(std::move(engine)),
      region_(
          std::make_shared<Region>(
              running_regions.empty() ? nullptr : running_regions.back().lock())) {}

void RegionRuns::enter_first_run() {
  running_regions.push_back(region_);
  start_observing(engine_, region_->audit);
}

std::shared_ptr<Region::Save> RegionRuns::save(const at::Tensor& tensor) {
  const auto mover = std::static_pointer_cast<BudgetMover>(engine_->movers.of(tensor.device()));
  if (mover && mover != mover_.lock() && compat::backward_pass_id() < 0) {
    mover_ = mover;
    region_->belong_to(mover->ledger);
    mover->note_region(region_);
  }
  if (!mover && !tensor.is_cpu()) {  // Nobody could drop it later.
    region_->drop();
  }
  const Region::Origin origin{compat::newest_node(), mover ? mover->forward_seconds() : 0};
  std::shared_ptr<SavedTensor> kept;
  if (region_->is_kept()) {
    kept = engine_->pack(tensor, Engine::InRegion{origin.node, origin.forward_seconds, false});
  } else if (mover && !is_parameter(tensor)) {
    rethrow_observer_error();
    mover->note_save(nullptr, is_plain_dense(tensor) ? tensor.nbytes() : 0);
    mover->journal->note_shape(tensor);
    mover->journal->note_forgone(region_->forgo(tensor));
  }
  auto save = region_->add(tensor, origin, std::move(kept));
  engine_->decide_after(tensor);
  return save;
}

void RegionRuns::exit_first_run() {
  stop_observing(engine_.get(), region_->audit.get());
  // It is the last, unless an exception has left others open.
  const auto is_it = [&](const auto& each) { return each.lock() == region_; };
  if (const auto found = std::find_if(running_regions.rbegin(), running_regions.rend(), is_it);
      found != running_regions.rend()) {
    running_regions.erase(std::next(found).base());
  }
  while (!running_regions.empty() && running_regions.back().expired()) {
    running_regions.pop_back();
  }
}

void RegionRuns::close(bool may_stay) {
  if (!may_stay) {
    region_->audit->doubt();
  }
  region_->close();
  if (const auto mover = std::static_pointer_cast<BudgetMover>(mover_.lock())) {
    mover->note_region_end(*region_);
  }
}

std::optional<at::Tensor> RegionRuns::read(const Region::Save& save) {
  const auto kept = save.region->read(save, Engine::reader_is_trusted());
  return kept ? std::optional(Engine::unpack(static_cast<const Packed&>(*kept))) : std::nullopt;
}

void RegionRuns::prepare_second_run() {
  saves_again_ = 0;
  if (const auto mover = mover_.lock()) {
    mover->decide({Phase::kBackward, /*name=*/1});
    mover->journal->note_second_run(int(region_->doubt().cause), region_->doubt().op);
  }
  second_run_ = region_->begin_second_run();
}

void RegionRuns::enter_second_run() {
  start_observing(engine_);
  begin_tracking();
}

std::unique_ptr<Packed> RegionRuns::save_again(const at::Tensor& tensor) {
  const auto [node, forward_seconds] = region_->origin(saves_again_++);
  auto packed = engine_->pack(tensor, Engine::InRegion{node, forward_seconds, true});
  engine_->decide_after(tensor, saves_again_ == region_->saves());
  return packed;
}

void RegionRuns::exit_second_run() {
  stop_observing(engine_.get());
  second_run_ = nullptr;
  region_->end_second_run();
  end_tracking();
}

}  // namespace tse::offload
