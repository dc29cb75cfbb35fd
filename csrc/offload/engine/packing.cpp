// The engine's two hooks: what becomes of each kind of saved tensor, and how it comes back.
#include "engine.h"
#include "offload/base/python_calls.h"
#include "offload/plan/constants.h"
#include "offload/torch/callers.h"
#include "offload/torch/nodes.h"
#include "offload/torch/originals.h"
#include "open_blocks.h"

namespace tse::offload {
namespace {

constexpr const char* kPackedName = "torch_storage_ext.saved_tensor";

bool is_inside_custom_backward() {
  const auto node = torch::autograd::get_current_node();
  return node && !compat::is_built_in(*node);
}

size_t bytes_made_by(const torch::autograd::Node* node, const Packed& read) {
  const std::string_view name = node != nullptr ? compat::lasting_name(node) : "";
  const bool is_second_derivative = name.find("Backward") != name.rfind("Backward");
  return std::max(
      compat::coming_gradient_bytes(read.device),
      plan::share_of(read.point.nbytes, is_second_derivative * plan::kTensorsOfASecondDerivative));
}

// The schedule expects them even for a record that is back already.
Records sources_of(const Records& records) {
  Records sources;
  for (const auto& record : records) {
    sources.append(record->rebuilder() ? record->rebuilder()->sources() : Records());
  }
  return with_sources(std::move(sources));
}

// A weight's size does not grow with the batch, but it tells one layer from another.
plan::DecisionPoint point_of(const at::Tensor& tensor) {
  const Phase phase = compat::backward_pass_id() < 0 ? Phase::kForward : Phase::kBackward;
  const size_t nbytes = is_plain_dense(tensor) ? tensor.nbytes() : 0;
  return is_parameter(tensor) ? plan::DecisionPoint{phase, nbytes}
                              : plan::DecisionPoint{phase, 0, nbytes};
}

}  // namespace

// One save, which has one storage, or several if the tensor is a wrapper.
struct Engine::Sorting {
  std::optional<InRegion> in_region;
  std::optional<Reason> stays;
  Packed::Listings listings{};
  c10::SmallVector<std::shared_ptr<Ticket>, 1> tickets{};
};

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

bool Engine::reader_is_trusted() {
  const auto node = torch::autograd::get_current_node();
  return node && compat::is_built_in(*node) && !at::GradMode::is_enabled() &&
         compat::autograd_is_the_caller();
}

std::unique_ptr<Packed> Engine::pack(const at::Tensor& tensor, std::optional<InRegion> in_region) {
  rethrow_observer_error();
  OpenBlock block = innermost_block(this);
  // What a custom backward saves, as reentrant checkpointing does, is needed again at once.
  const bool is_needed_at_once = !in_region && is_inside_custom_backward();
  Sorting sorting{
      in_region,
      block.paused        ? std::optional(Reason::kPaused)
      : is_needed_at_once ? std::optional(Reason::kNewest)
                          : std::nullopt};
  sort(tensor, sorting);
  // Checkpointing hands back detached tensors, whoever made them.
  const bool is_result =
      in_region ? tensor.grad_fn() != nullptr : compat::is_saved_by_its_maker(tensor);
  auto packed = std::make_unique<Packed>(tensor, is_result, std::move(sorting.listings));
  packed->gives_original &= !in_region || !tensor.requires_grad();
  packed->checks_version = !in_region;
  packed->tickets = std::move(sorting.tickets);
  packed->point = point_of(tensor);
  packed->engine = shared_from_this();
  const bool is_first_on_cpu =
      !block.arena_lease.use_count() && tensor.is_cpu() && is_result && !packed->records().empty();
  packed->arena_lease = is_first_on_cpu ? lease_arena() : std::move(block.arena_lease);
  packed->stream_watch = std::move(block.stream_watch);
  ++saves_;
  if (const auto mover = in_region ? nullptr : movers.existing(tensor.device())) {
    mover->decide(packed->point);
  }
  return packed;
}

void Engine::decide_after(const at::Tensor& saved, bool ends_a_second_run) {
  if (const auto mover = movers.existing(saved.device())) {
    plan::DecisionPoint point = point_of(saved);
    // torch stops there, so the rise that followed this save in the first run does not come.
    point.name = ends_a_second_run ? ~point.name : point.name;
    mover->decide(point);
  }
}

void Engine::sort(const at::Tensor& tensor, Sorting& sorting) {
  // A parameter would never leave anyway, so skip the bookkeeping. They are a third of all saves.
  const auto stays = is_parameter(tensor) ? std::optional(Reason::kParameter) : sorting.stays;
  if (is_plain_dense(tensor)) {
    return stays == Reason::kParameter ? setup_->stats.add_kept(*stays, int64_t(tensor.nbytes()))
                                       : sort_dense(tensor, stays, sorting);
  }
  if (const auto parts = stays ? std::vector<at::Tensor>() : movable_parts(tensor);
      !parts.empty()) {
    for (const at::Tensor& part : parts) {
      sort(part, sorting);
    }
    return;
  }
  const auto reason = stays.value_or(Reason::kUnsupported);
  const auto nbytes = int64_t(setup_->data_bytes(tensor));
  setup_->stats.add_kept(reason, nbytes);
  if (const auto mover = reason == Reason::kParameter ? nullptr : movers.of(tensor.device())) {
    mover->note_save(nullptr, nbytes);
    sorting.tickets.push_back(mover->journal->note_save(tensor, nbytes, nullptr, reason));
  }
}

void Engine::sort_dense(const at::Tensor& tensor, std::optional<Reason> stays, Sorting& sorting) {
  const auto& storage = storage_under(tensor);
  const auto [start, stop] = byte_range(*tensor.unsafeGetTensorImpl());
  if (!stays && (start == stop || storage.nbytes() < setup_->min_bytes)) {
    stays = Reason::kSmall;
  }
  const auto mover = movers.of(storage.device());
  auto record = Record::holding(storage);
  if (!stays && record && record->has_left()) {
    stays = Reason::kInUse;  // Backward is saving what it has just restored.
  } else if (!stays && !record && !mover) {
    stays = storage.device().is_cpu() ? Reason::kNoTier : Reason::kUnsupported;
  } else if (!stays && !record) {
    record = Record::make(mover->ledger, storage);
  }
  if (stays) {
    setup_->stats.add_kept(*stays, int64_t(tensor.nbytes()));
  } else {
    Journal::count_save(*record);
  }
  if (mover) {
    mover->note_save(stays ? nullptr : record.get(), stop - start);
    mover->journal->note_shape(tensor);
    sorting.tickets.push_back(mover->journal->note_save(
        tensor, storage.nbytes(), record.get(), stays.value_or(Reason::kInUse)));
  }
  if (stays) {
    return;
  }
  const auto& in_region = sorting.in_region;
  const auto node = in_region ? in_region->node : compat::newest_node();
  const Ledger::Occasion occasion{
      in_region ? in_region->forward_seconds
      : mover   ? mover->forward_seconds()
                : 0};
  sorting.listings.emplace_back(record, node, occasion);
  // The running pass listed its reads before this record was made.
  if (const auto pass = mover && in_region && in_region->is_second_run ? current_pass() : nullptr) {
    const auto schedule = pass->schedule_of(*mover);
    if (const auto place = pass->order.find(node); schedule && place != pass->order.end()) {
      schedule->add_use(place->second, record, occasion);
    }
  }
}

at::Tensor Engine::unpack(const Packed& packed) {
  rethrow_observer_error();
  const auto& engine = packed.engine;
  const auto pass = engine ? engine->current_pass() : nullptr;
  const auto mover = pass ? engine->movers.existing(packed.device) : nullptr;
  const auto schedule = mover ? pass->schedule_of(*mover) : nullptr;
  const bool is_trusted = reader_is_trusted();
  const auto node = torch::autograd::get_current_node();
  if (schedule) {
    const auto place = node ? pass->order.find(compat::key_of(*node)) : pass->order.end();
    mover->advance(schedule, place == pass->order.end() ? 0 : place->second);
  }
  if (mover) {
    // A node does its work after its last read, so each of them is a point of its own.
    pass->reads = {node.get(), pass->reads.first == node.get() ? pass->reads.second + 1 : 0};
    const uint64_t name =
        packed.point.name + uint64_t(compat::lasting_name(node.get())) + (pass->reads.second << 48);
    const size_t gradient_bytes = schedule ? bytes_made_by(node.get(), packed) : 0;
    mover->decide({Phase::kBackward, name, packed.point.nbytes, gradient_bytes}, packed.records());
    mover->journal->note_read(
        packed.tickets.empty() ? nullptr : packed.tickets[0].get(), is_trusted);
    if (engine->setup_->is_budget && !packed.device.is_cpu() && is_inside_custom_backward()) {
      observe_this_node(engine);
    }
  }
  Records sources = schedule ? sources_of(packed.records()) : Records();
  at::Tensor tensor = packed.read(is_trusted);
  if (packed.checks_version) {
    packed.require_unmodified();
  }
  if (!sources.empty()) {
    mover->after_rebuild(*schedule, std::exchange(sources, {}));
  }
  if (schedule) {
    mover->prefetch(*schedule);
  }
  return hand_back(std::move(tensor), packed.gives_original);
}

}  // namespace tse::offload
