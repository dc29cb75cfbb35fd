#include "audit.h"

namespace tse::offload {
namespace {

bool begins_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

bool communicates(std::string_view name) {
  for (const auto start : {"c10d", "_c10d", "_dtensor::", "symm_mem::", "record_param_comms"}) {
    if (begins_with(name, start)) {
      return true;
    }
  }
  return false;
}

// The observer knows only ATen's ops.
void announce_custom_writes(const at::RecordFunction& call, c10::ArrayRef<c10::IValue> inputs) {
  const auto name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || op->schema().arguments().size() > inputs.size()) {
    return;
  }
  const auto& arguments = op->schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (const auto* alias = arguments[i].alias_info(); alias != nullptr && alias->isWrite()) {
      for_each_tensor_in(
          inputs[inputs.size() - arguments.size() + i],
          [](const at::Tensor& tensor) { WriteWatch::announce_write(storage_under(tensor)); });
    }
  }
}

}  // namespace

void Audit::on_call(
    const at::RecordFunction& call,
    const OpInfo* op,
    c10::ArrayRef<c10::IValue> inputs,
    bool is_outermost) {
  if (is_in_doubt_ || fsdp_depth_ > 0) {
    return;
  }
  if (is_outermost) {
    is_in_compiled_code_ = !op && begins_with(call.name(), "CompiledFunction");
    unseen_graphs_ -= is_in_compiled_code_ && unseen_graphs_ > 0;
  }
  is_in_doubt_ = (!op && communicates(call.name())) ||
                 std::any_of(inputs.begin(), inputs.end(), [](const auto& each) {
                   return each.isGenerator();
                 });
  // A compiled graph makes buffers with no op, and has all that it reads among its own arguments.
  if (is_outermost || !is_in_compiled_code_) {
    for_each_tensor(inputs, [&](const at::Tensor& tensor) { note_input(tensor, is_outermost); });
  }
  if (!op) {
    announce_custom_writes(call, inputs);
  }
}

void Audit::note_input(const at::Tensor& tensor, bool is_outermost) {
  if (!is_plain_dense(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    return;
  }
  const auto [entry, is_new] =
      known_.emplace(storage_under(tensor).unsafeGetStorageImpl(), kMadeHere);
  if (!is_new) {
    return;
  }
  const at::Tensor base = tensor.is_view() ? at::Tensor(at::TensorBase(tensor._base())) : tensor;
  // An opaque call does not show its results.
  const auto* maker = torch::autograd::impl::grad_fn_unsafe(base);
  if (maker != nullptr && maker->thread_id() == first_node_.first &&
      maker->sequence_nr() >= first_node_.second) {
    return;
  }
  entry->second = inputs_.size();
  auto& impl = *base.unsafeGetTensorImpl();
  const bool is_leaf =
      maker == nullptr && storage_under(base).unsafeGetStorageImpl() == entry->first;
  inputs_.push_back(
      {WriteWatch(storage_under(tensor)),
       tensor.unsafeGetTensorImpl()->version_counter(),
       version_of(tensor),
       is_outermost && compat::python_object_of(impl) != nullptr,
       c10::weak_intrusive_ptr<c10::TensorImpl>(
           is_leaf ? c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(&impl) : nullptr)});
}

void Audit::on_results(c10::ArrayRef<c10::IValue> results) {
  if (!is_in_doubt_) {
    for_each_tensor(results, [&](const at::Tensor& tensor) {
      known_.emplace(storage_under(tensor).unsafeGetStorageImpl(), kMadeHere);
    });
  }
}

// FSDP2's hooks gather a module's weights before it runs, and free them after. If that module is
// the whole region, its hook in backward comes before any read, and a second run gathers nothing.
void Audit::on_range(std::string_view name, bool begins) {
  if (!begins_with(name, "FSDP::")) {
    return;
  }
  fsdp_depth_ = std::max(fsdp_depth_ + (begins ? 1 : -1), 0);
  if (begins && begins_with(name, "FSDP::pre_forward")) {
    is_in_doubt_ |= has_saved_ || ++fsdp_gathers_ > 1;
  }
  fsdp_has_finished_ |= begins_with(name, "FSDP::post_forward");
}

void Audit::note_save(const at::Tensor& tensor) {
  has_saved_ = true;
  is_in_doubt_ |= fsdp_has_finished_;
  // Compiled code saves results that no op has shown.
  known_.emplace(storage_under(tensor).unsafeGetStorageImpl(), kMadeHere);
}

bool Audit::is_from_outside(const c10::Storage& storage) const {
  const auto found = known_.find(storage.unsafeGetStorageImpl());
  return found != known_.end() && found->second != kMadeHere;
}

bool Audit::must_last(const c10::Storage& storage) const {
  return is_from_outside(storage) && inputs_[known_.at(storage.unsafeGetStorageImpl())].must_last;
}

Records Audit::close() {
  is_in_doubt_ |= unseen_graphs_ > 0;
  Records records;
  for (Input& input : inputs_) {
    const c10::Storage storage = input.watch.storage();
    if (auto record = storage ? Record::holding(storage) : nullptr) {
      input.record = record;
      records.push_back(std::move(record));
    }
  }
  return records;
}

void Audit::check_inputs(const std::function<bool(const Record&)>& is_only_ours) {
  for (const Input& input : inputs_) {
    const auto record = input.record.lock();
    const bool is_gone = record ? is_only_ours(*record) : input.watch.has_died();
    const auto leaf = record ? nullptr : input.leaf.lock();
    // The graph keeps a parameter alive that its module has let go of.
    const bool is_replaced =
        leaf && is_parameter(at::Tensor(leaf)) && !compat::is_held_from_python(*leaf);
    is_in_doubt_ |= is_replaced || input.watch.was_written() ||
                    (input.counter.enabled() && input.counter.current_version() != input.version) ||
                    (input.must_last && is_gone) ||
                    (leaf && !input.watch.is_on(leaf->unsafe_storage()));
  }
}

}  // namespace tse::offload
