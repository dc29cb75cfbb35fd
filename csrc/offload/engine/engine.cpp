#include "engine.h"

#include <c10/util/ScopeExit.h>

#include "budget_lane.h"
#include "offload/base/python_calls.h"
#include "offload/base/streams.h"
#include "offload/cpu/arena.h"
#include "offload/torch/originals.h"
#include "open_blocks.h"

namespace tse::offload {
namespace {

std::shared_ptr<void> lease_arena(size_t min_bytes) {
  arena::acquire(min_bytes);
  return {nullptr, [](void*) { arena::release(); }};
}

}  // namespace

Engine::Engine(py::object setup)
    : lanes(setup),
      setup_(std::move(setup)),
      stats_(setup_.attr(interned("stats"))),
      min_bytes_(setup_.attr(interned("min_bytes")).cast<size_t>()),
      is_budget_(!setup_.attr(interned("make_limit")).is_none()),
      recomputes_(setup_.attr(interned("recompute")).cast<bool>()),
      is_cpu_only_(setup_.attr(interned("is_cpu_only")).cast<bool>()) {
  wrap_readers_of_saved_tensors();
}

void Engine::enter() {
  const bool serves_cpu =
      setup_.attr(interned("block_pool")).cast<bool>() && !(is_budget_ && lanes.has_accelerator());
  auto lease = serves_cpu ? lease_arena(min_bytes_) : nullptr;
  if (innermost_block(this).engine == nullptr) {
    close_failed_passes();
    HeldTensor::collect();
    for (const auto& lane : lanes.all()) {
      lane->begin_block();
    }
    setup_.attr(interned("begin_block"))();
  }
  open_block({this, false, saves_, std::move(lease)});
  ++open_blocks_;
  if (is_budget_) {
    start_observing(shared_from_this());
    begin_tracking();
  }
}

size_t Engine::exit() {
  const OpenBlock block = close_block(this, /*paused=*/false);
  --open_blocks_;
  if (is_budget_) {
    stop_observing(this);
  }
  return saves_ - block.first_save;
}

void Engine::after_exit(size_t saves_in_block) {
  if (is_budget_) {
    // What the block's last ops saved can be dropped only if it is ours by now.
    const auto ends_tracking = c10::make_scope_exit(end_tracking);
    HeldTensor::collect();
  }
  rethrow_observer_error();
  for (const auto& lane : lanes.all()) {
    lane->decide({Phase::kBetween}, {}, saves_in_block);
  }
}

bool Engine::is_entered() const {
  return innermost_block(this).engine != nullptr;
}

void Engine::pause() {
  open_block({this, true, saves_, innermost_block(this).arena_lease});
}

void Engine::resume() {
  close_block(this, /*paused=*/true);
}

void Engine::synchronize() {
  close_failed_passes();
  for (const auto& lane : lanes.all()) {
    lane->synchronize();
  }
}

std::optional<size_t> Engine::spare_bytes(c10::Device device) {
  const auto engine = std::static_pointer_cast<Engine>(innermost_listener());
  const auto lane =
      engine ? engine->lanes.of(
                   device.has_index() || device.is_cpu() ? device : current_stream(device).device())
             : nullptr;
  return lane ? std::optional(static_cast<BudgetLane&>(*lane).spare_bytes()) : std::nullopt;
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
    auto pass = std::make_shared<Pass>(Pass{backward_order(), {}});
    for (const auto& lane : lanes.all()) {
      pass->prefetchers.emplace_back(lane, std::make_shared<Prefetcher>(lane->ledger, pass->order));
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
  for (const auto& [lane, prefetcher] : entry.mapped()->prefetchers) {
    prefetcher->finish();
  }
  // A pass inside another, as reentrant checkpointing runs, does not end the step.
  if (succeeded && passes_.empty()) {
    for (const auto& lane : lanes.all()) {
      lane->end_pass();
    }
  }
}

std::shared_ptr<Prefetcher> Engine::Pass::prefetcher_of(const Lane& lane) const {
  for (const auto& [each, prefetcher] : prefetchers) {
    if (each.get() == &lane) {
      return prefetcher;
    }
  }
  return nullptr;
}

void Engine::on_inner_op(c10::Device device) {
  if (const auto lane = lanes.existing(device)) {
    lane->sample();
  }
}

void Engine::on_op(OpCall& call) {
  // The first ops come before any save, and what is rebuilt from their results needs their recipes.
  const bool starts_lane = call.device.is_cpu() == is_cpu_only_ && call.makes_history();
  if (const auto lane = starts_lane ? lanes.of(call.device) : lanes.existing(call.device)) {
    Journal& journal = *lane->journal;
    journal.note_op(call.name);
    const auto forgets_the_name = c10::make_scope_exit([&] { journal.note_op(nullptr); });
    lane->note_op(call);
  }
}

}  // namespace tse::offload
