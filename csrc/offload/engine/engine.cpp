#include "engine.h"

#include <c10/util/ScopeExit.h>

#include "budget_mover.h"
#include "offload/cpu/arena.h"
#include "offload/torch/originals.h"
#include "offload/torch/stream_watch.h"
#include "open_blocks.h"

namespace tse::offload {

Engine::Engine(std::shared_ptr<const PySetup> setup) : movers(setup), setup_(std::move(setup)) {
  wrap_readers_of_saved_tensors();
}

std::shared_ptr<void> Engine::lease_arena() {
  // Where there is an accelerator, a budget's model is on the CPU only once it has saved there.
  const bool serves_cpu = !setup_->is_budget || setup_->is_cpu_only || movers.existing(c10::kCPU);
  if (!setup_->has_block_pool || !serves_cpu) {
    return nullptr;
  }
  arena::acquire(setup_->min_bytes);
  return {nullptr, [](void*) { arena::release(); }};
}

void Engine::manage(std::vector<std::shared_ptr<Weight>> weights) {
  for (const auto& weight : weights) {
    weight->listener = weak_from_this();
  }
  std::swap(weights_, weights);
}

void Engine::hand_out_weights() {
  if (!setup_->is_budget) {
    return;
  }
  std::unordered_map<c10::Device, std::vector<std::shared_ptr<Weight>>> by_device;
  for (const auto& weight : weights_) {
    by_device[weight->device].push_back(weight);
  }
  for (const auto& [device, weights] : by_device) {
    movers.of(device);
  }
  for (const auto& mover : movers.all()) {
    static_cast<BudgetMover&>(*mover).manage(std::move(by_device[mover->ledger->device]));
  }
}

void Engine::on_use(const WeightUse& use) {
  const auto mover = std::static_pointer_cast<BudgetMover>(movers.existing(use.weights[0]->device));
  // Autograd's threads are in no block. A pass that has read no save of ours may be one that the
  // forward pass runs, as a chunked loss does.
  const bool is_in_a_pass = compat::backward_pass_id() >= 0;
  const bool is_backward = is_in_a_pass && !passes_.empty();
  if (mover && (is_in_a_pass ? is_backward || mover->is_in_a_step() : is_entered())) {
    mover->note_use(use, is_backward);
  }
}

void Engine::enter() {
  auto lease = lease_arena();
  if (innermost_block(this).engine == nullptr) {
    close_failed_passes();
    HeldTensor::collect();
    for (const auto& mover : movers.all()) {
      mover->begin_block();
    }
    setup_->begin_block();
    hand_out_weights();
  }
  open_block({this, false, saves_, std::move(lease), watch_streams()});
  ++open_blocks_;
  if (setup_->is_budget) {
    start_observing(shared_from_this());
    begin_tracking();
  }
}

size_t Engine::exit() {
  const OpenBlock block = close_block(this, /*paused=*/false);
  --open_blocks_;
  if (setup_->is_budget) {
    stop_observing(this);
  }
  return saves_ - block.first_save;
}

void Engine::after_exit(size_t saves_in_block) {
  if (setup_->is_budget) {
    // What the block's last ops saved can be dropped only if it is ours by now.
    const auto ends_tracking = c10::make_scope_exit(end_tracking);
    HeldTensor::collect();
  }
  rethrow_observer_error();
  for (const auto& mover : movers.all()) {
    mover->decide({Phase::kBetween}, {}, saves_in_block);
  }
}

bool Engine::is_entered() const {
  return innermost_block(this).engine != nullptr;
}

void Engine::pause() {
  open_block({this, true, saves_, innermost_block(this).arena_lease, watch_streams()});
}

void Engine::resume() {
  close_block(this, /*paused=*/true);
}

void Engine::synchronize() {
  close_failed_passes();
  for (const auto& mover : movers.all()) {
    mover->synchronize();
  }
}

std::shared_ptr<Engine::Pass> Engine::current_pass() {
  const int id = compat::backward_pass_id();
  if (id < 0) {
    return nullptr;
  }
  if (birthplace_.is_inherited()) {  // See Note [Interrupts and forks].
    birthplace_ = {};
    std::exchange(passes_, {});
  }
  if (passes_.count(id) == 0) {
    close_failed_passes();
    auto pass = std::make_shared<Pass>();
    for (const auto& mover : movers.all()) {
      mover->journal->note_gradients(gradient_shares(mover->ledger->device));
    }
    passes_.emplace(id, std::move(pass));
    at_end_of_pass([engine = weak_from_this(), id](bool succeeded) {
      if (const auto alive = engine.lock()) {
        alive->end_pass(id, succeeded);
      }
    });
  }
  return passes_.at(id);
}

void Engine::end_pass(int id, bool succeeded) {
  const auto entry = passes_.extract(id);
  if (!entry) {
    return;
  }
  for (const auto& [mover, schedule] : entry.mapped()->schedules) {
    schedule->finish();
  }
  // A pass inside another, as reentrant checkpointing runs, does not end the step.
  if (succeeded && passes_.empty()) {
    for (const auto& mover : movers.all()) {
      mover->end_pass();
    }
  }
}

std::shared_ptr<Schedule> Engine::Pass::schedule_of(const Mover& mover) {
  for (const auto& [each, schedule] : schedules) {
    if (each == &mover) {
      return schedule;
    }
  }
  if (!mover.needs_schedule()) {
    return nullptr;
  }
  if (order.empty()) {
    order = backward_order();
  }
  return schedules.emplace_back(&mover, std::make_shared<Schedule>(mover.ledger, order)).second;
}

void Engine::on_inner_op(c10::Device device) {
  if (const auto mover = movers.existing(device)) {
    mover->sample();
  }
}

void Engine::on_op(OpCall& call) {
  // The first ops come before any save, and what is rebuilt from their results needs their recipes.
  const bool starts_mover = call.device.is_cpu() == setup_->is_cpu_only && call.makes_history();
  if (const auto mover = starts_mover ? movers.of(call.device) : movers.existing(call.device)) {
    Journal& journal = *mover->journal;
    journal.note_op(call.name);
    const auto forgets_the_name = c10::make_scope_exit([&] { journal.note_op(nullptr); });
    mover->note_op(call);
  }
}

}  // namespace tse::offload
