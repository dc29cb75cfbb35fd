#include "engine.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/autograd/python_variable.h>

#include "budget_lane.h"
#include "offload/base/python_calls.h"
#include "offload/base/streams.h"
#include "offload/core/backward_pass.h"
#include "offload/core/originals.h"
#include "offload/memory/arena.h"
#include "offload_lane.h"

namespace tse::offload {
namespace {

constexpr const char* kPackedName = "torch_storage_ext.saved_tensor";

// One `with` block that a thread is inside. It holds nothing of Python's, as the thread may end
// without leaving it.
struct OpenBlock {
  const Engine* engine;
  bool paused;
  size_t first_save;
  std::shared_ptr<void> arena_lease;
};

thread_local std::vector<OpenBlock> open_blocks;

// Its engine is null if this thread is in no block. That happens on autograd's device threads,
// which inherit the hooks of a block that they never entered.
OpenBlock innermost_block(const Engine* engine) {
  for (auto block = open_blocks.rbegin(); block != open_blocks.rend(); ++block) {
    if (block->engine == engine) {
      return *block;
    }
  }
  return {nullptr, false, 0, nullptr};
}

// Pauses inside the block or pause end with it, as an interrupt may have left one open.
OpenBlock close_block(const Engine* engine, bool paused) {
  const auto last = std::find_if(open_blocks.rbegin(), open_blocks.rend(), [&](const auto& block) {
    return block.engine == engine && block.paused == paused;
  });
  TORCH_CHECK(last != open_blocks.rend(), "this thread is not inside the block that it is leaving");
  const auto first = std::next(last).base();
  OpenBlock closed = *first;
  open_blocks.erase(
      std::remove_if(
          first,
          open_blocks.end(),
          [&](const auto& block) {
            return &block == &*first || (!paused && block.engine == engine);
          }),
      open_blocks.end());
  return closed;
}

std::shared_ptr<void> lease_arena() {
  arena::acquire();
  return {nullptr, [](void*) { arena::release(); }};
}

// What a custom backward saves, as reentrant checkpointing does, is needed again at once.
bool is_inside_custom_backward() {
  const auto node = torch::autograd::get_current_node();
  return node && !compat::is_built_in(*node);
}

// See Note [Handing a storage back].
bool reader_is_trusted() {
  const auto node = torch::autograd::get_current_node();
  return node && compat::is_built_in(*node) && !at::GradMode::is_enabled() &&
         compat::autograd_is_the_caller();
}

// A weight's size does not grow with the batch, but it tells one layer from another.
plan::Site site_at(const at::Tensor& tensor, Phase phase) {
  const size_t nbytes = is_plain_dense(tensor) ? tensor.nbytes() : 0;
  return is_parameter(tensor) ? plan::Site{phase, nbytes} : plan::Site{phase, 0, nbytes};
}

Window window_from(const py::object& pair) {
  const auto [nbytes, count] = pair.cast<std::pair<size_t, size_t>>();
  return {nbytes, count};
}

}  // namespace

py::object Packed::to_python(std::unique_ptr<Packed> packed) {
  const py::capsule capsule(packed.get(), kPackedName, [](PyObject* self) {
    const py::error_scope keeps_the_current_exception;
    delete &from_python(self);
  });
  packed.release();
  return capsule;
}

const Packed& Packed::from_python(py::handle object) {
  TORCH_CHECK_TYPE(PyCapsule_IsValid(object.ptr(), kPackedName), "this is not a saved tensor");
  return *static_cast<Packed*>(PyCapsule_GetPointer(object.ptr(), kPackedName));
}

Engine::Engine(py::object setup)
    : setup_(std::move(setup)),
      stats_(setup_.attr(interned("stats"))),
      min_bytes_(setup_.attr(interned("min_bytes")).cast<size_t>()),
      is_budget_(!setup_.attr(interned("make_limit")).is_none()),
      is_cpu_only_(setup_.attr(interned("is_cpu_only")).cast<bool>()) {
  wrap_readers_of_saved_tensors();
}

void Engine::enter() {
  const bool serves_cpu =
      setup_.attr(interned("block_pool")).cast<bool>() && !(is_budget_ && has_accelerator_lane());
  auto lease = serves_cpu ? lease_arena() : nullptr;
  if (innermost_block(this).engine == nullptr) {
    close_failed_passes();
    HeldTensor::collect();
    for (const auto& lane : live_lanes()) {
      lane->begin_block();
    }
    setup_.attr(interned("begin_block"))();
  }
  open_blocks.push_back({this, false, saves_, std::move(lease)});
  ++open_blocks_;
  if (is_budget_) {
    start_observing(shared_from_this());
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
  for (const auto& lane : live_lanes()) {
    lane->decide({Phase::kBetween}, {}, saves_in_block);
  }
}

bool Engine::is_entered() const {
  return innermost_block(this).engine != nullptr;
}

void Engine::pause() {
  open_blocks.push_back({this, true, saves_, innermost_block(this).arena_lease});
}

void Engine::resume() {
  close_block(this, /*paused=*/true);
}

void Engine::synchronize() {
  close_failed_passes();
  for (const auto& lane : live_lanes()) {
    lane->synchronize();
  }
}

std::optional<size_t> Engine::spare_bytes(c10::Device device) {
  const auto engine = std::static_pointer_cast<Engine>(innermost_listener());
  const auto lane =
      engine ? engine->lane_for(
                   device.has_index() || device.is_cpu() ? device : current_stream(device).device())
             : nullptr;
  return lane ? std::optional(static_cast<BudgetLane&>(*lane).spare_bytes()) : std::nullopt;
}

std::unique_ptr<Packed> Engine::pack(py::handle object) {
  rethrow_observer_error();
  const at::Tensor tensor = THPVariable_Unpack(object.ptr());
  const bool is_forward = compat::backward_pass_id() < 0 || !is_inside_custom_backward();
  const plan::Site site = site_at(tensor, is_forward ? Phase::kForward : Phase::kBackward);
  Sorted sorted;
  sort(object, tensor, sorted);
  std::unique_ptr<Packed> packed(new Packed{
      {tensor, compat::is_saved_by_its_maker(tensor), std::move(sorted.listings)},
      std::move(sorted.tickets),
      site,
      shared_from_this(),
      innermost_block(this).arena_lease});
  ++saves_;
  if (const auto lane = existing_lane(tensor.device())) {
    lane->decide(site);
  }
  return packed;
}

void Engine::sort(py::handle object, const at::Tensor& tensor, Sorted& sorted) {
  // A parameter would never leave anyway, so skip the bookkeeping. They are a third of all saves.
  const auto stays = is_parameter(tensor)           ? std::optional(Reason::kParameter)
                     : innermost_block(this).paused ? std::optional(Reason::kPaused)
                     : is_inside_custom_backward()  ? std::optional(Reason::kNewest)
                                                    : std::nullopt;
  if (is_plain_dense(tensor)) {
    return stays == Reason::kParameter ? stats_.add_kept(*stays, int64_t(tensor.nbytes()))
                                       : sort_dense(tensor, stays, sorted);
  }
  if (const auto parts = stays ? std::vector<at::Tensor>() : movable_parts(tensor);
      !parts.empty()) {
    for (const at::Tensor& part : parts) {
      sort(py::cast(part), part, sorted);
    }
    return;
  }
  const auto reason = stays.value_or(Reason::kUnsupported);
  const auto nbytes = setup_.attr(interned("data_bytes"))(object).cast<int64_t>();
  stats_.add_kept(reason, nbytes);
  if (const auto lane = reason == Reason::kParameter ? nullptr : lane_for(tensor.device())) {
    lane->note_save(nullptr, nbytes);
    sorted.tickets.push_back(lane->journal->note_save(tensor, nbytes, nullptr, reason));
  }
}

void Engine::sort_dense(const at::Tensor& tensor, std::optional<Reason> stays, Sorted& sorted) {
  const auto& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const auto [start, stop] = byte_range(*tensor.unsafeGetTensorImpl());
  if (!stays && (start == stop || storage.nbytes() < min_bytes_)) {
    stays = Reason::kSmall;
  }
  const auto lane = lane_for(storage.device());
  auto record = stays ? nullptr : Record::holding(storage);
  if (record && record->has_left()) {
    stays = Reason::kInUse;  // Backward is saving what it has just restored.
  } else if (!stays && !record && !lane) {
    stays = storage.device().is_cpu() ? Reason::kNoTier : Reason::kUnsupported;
  } else if (!stays && !record) {
    record = Record::make(lane->ledger, storage);
  }
  if (!stays) {
    static_cast<Journal&>(*record->ledger->listener).count_save(*record);
  }
  if (lane) {
    lane->note_save(stays ? nullptr : record.get(), stop - start);
    record = record ? record : Record::holding(storage);
    sorted.tickets.push_back(lane->journal->note_save(
        tensor, storage.nbytes(), record.get(), stays.value_or(Reason::kInUse)));
  }
  if (stays) {
    stats_.add_kept(*stays, int64_t(tensor.nbytes()));
  } else {
    sorted.listings.emplace_back(
        std::move(record),
        compat::newest_node(),
        Ledger::Occasion{lane ? lane->forward_seconds() : 0});
  }
}

at::Tensor Engine::unpack(const Packed& packed) {
  rethrow_observer_error();
  const auto pass = packed.engine ? packed.engine->current_pass() : nullptr;
  const auto node = torch::autograd::get_current_node();
  const bool is_trusted = reader_is_trusted();
  std::shared_ptr<Lane> lane;
  std::shared_ptr<Prefetcher> prefetcher;
  for (size_t i = 0; pass && i < pass->prefetchers.size(); ++i) {
    if (pass->prefetchers[i].first->ledger->device == packed.saved.device) {
      std::tie(lane, prefetcher) = pass->prefetchers[i];
    }
  }
  if (lane) {
    const auto place = node ? pass->order.find(compat::key_of(*node)) : pass->order.end();
    lane->advance(*prefetcher, place == pass->order.end() ? 0 : place->second);
    plan::Site site = packed.site;
    site.phase = Phase::kBackward;
    site.name += uint64_t(compat::lasting_name(node.get()));
    lane->decide(site, packed.saved.records());
    lane->journal->note_read(
        packed.tickets.empty() ? nullptr : packed.tickets[0].get(), is_trusted);
  }
  at::Tensor tensor = packed.saved.unpack(is_trusted);
  if (lane) {
    lane->prefetch(*prefetcher);
  }
  return hand_back(std::move(tensor), !packed.saved.is_result);
}

std::shared_ptr<Engine::Pass> Engine::current_pass() {
  const int id = compat::backward_pass_id();
  if (id < 0) {
    return nullptr;
  }
  if (passes_.count(id) == 0) {
    close_failed_passes();
    auto pass = std::make_shared<Pass>(Pass{backward_order(), {}});
    for (const auto& lane : live_lanes()) {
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
    for (const auto& lane : live_lanes()) {
      lane->end_pass();
    }
  }
}

void Engine::on_op(OpCall& call) {
  // The first ops come before any save, and what is rebuilt from their results needs their recipes.
  const bool starts_lane = call.device.is_cpu() == is_cpu_only_ && call.makes_history();
  if (const auto lane = starts_lane ? lane_for(call.device) : existing_lane(call.device)) {
    Journal& journal = *lane->journal;
    journal.note_op(call.name);
    const auto forgets_the_name = c10::make_scope_exit([&] { journal.note_op(nullptr); });
    lane->note_op(call);
  }
}

const Engine::Lanes& Engine::lanes() {
  if (birthplace_.is_inherited()) {  // See Note [Interrupts and forks].
    birthplace_ = {};
    std::exchange(passes_, {});
    std::exchange(lanes_, {});
    host_ = nullptr;
  }
  return lanes_;
}

std::vector<std::shared_ptr<Lane>> Engine::live_lanes() {
  std::vector<std::shared_ptr<Lane>> live;
  for (const auto& [key, lane] : lanes()) {
    if (lane && existing_lane(lane->ledger->device)) {
      live.push_back(lane);
    }
  }
  return live;
}

std::shared_ptr<Lane> Engine::existing_lane(c10::Device device) {
  const auto found = lanes().find({device.type(), device.index()});
  // A budget is about the process's memory only if the model is on the CPU.
  const bool is_exempt = is_budget_ && device.is_cpu() && has_accelerator_lane();
  return found == lanes_.end() || is_exempt ? nullptr : found->second;
}

std::shared_ptr<Lane> Engine::lane_for(c10::Device device) {
  const std::pair key(device.type(), device.index());
  if (lanes().count(key) == 0) {
    std::shared_ptr<Lane> lane;
    if (setup_.attr(interned("serves"))(device).cast<bool>()) {
      const auto journal =
          std::make_shared<Journal>(device, stats_, is_budget_ ? Reason::kFits : Reason::kNewest);
      Lane::Parts parts{
          journal,
          std::make_shared<Ledger>(device, journal),
          make_tier(device, journal),
          Gauge(
              device, setup_.attr(interned("allocator_reader"))(device), /*essential=*/is_budget_)};
      if (is_budget_) {
        lane = std::make_shared<BudgetLane>(
            std::move(parts),
            setup_.attr(interned("make_limit"))(device),
            setup_.attr(interned("recompute")).cast<bool>(),
            min_bytes_);
      } else {
        lane = std::make_shared<OffloadLane>(
            std::move(parts), setup_.attr(interned("keep_bytes")).cast<size_t>());
      }
    }
    lanes_.emplace(key, std::move(lane));
  }
  return existing_lane(device);
}

std::shared_ptr<Tier> Engine::make_tier(c10::Device device, std::shared_ptr<Listener> listener) {
  if (!setup_.attr(interned("offload")).cast<bool>()) {
    return nullptr;
  }
  const Window disk_window = window_from(setup_.attr(interned("disk_window")));
  if (device.is_cpu()) {
    return make_disk_tier(setup_.attr(interned("cpu_disk"))(), disk_window, listener);
  }
  if (!host_) {
    auto host = std::make_shared<HostMemory>();
    host->limit_bytes = setup_.attr(interned("host_limit_bytes"))(device).cast<size_t>();
    host->open_disk = setup_.attr(interned("overflow_disk"));
    host->disk_window = disk_window;
    host_ = host_ ? host_ : host;
  }
  return make_host_tier(
      device,
      window_from(setup_.attr(interned("accelerator_window"))),
      setup_.attr(interned("pin_memory")).cast<bool>(),
      setup_.attr(interned("use_streams")).cast<bool>(),
      host_,
      listener);
}

bool Engine::has_accelerator_lane() const {
  return std::any_of(lanes_.begin(), lanes_.end(), [](const auto& entry) {
    return entry.second && entry.first.first != c10::kCPU;
  });
}

}  // namespace tse::offload
