#include "audit.h"

#include <torch/csrc/autograd/python_variable.h>

#include "offload/torch/callers.h"
#include "offload/torch/function_contexts.h"
#include "offload/torch/references.h"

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

bool draws_for_good(const OpInfo* op, c10::ArrayRef<c10::IValue> inputs) {
  if (const auto dropout = op ? op->recurrent_dropout_argument : std::nullopt) {
    return inputs[*dropout].toDouble() > 0 && inputs[*dropout + 1].toBool();  // That is `train`.
  }
  return std::any_of(
      inputs.begin(), inputs.end(), [](const auto& each) { return each.isGenerator(); });
}

// For each tensor's Python object, how many references to it are not accounted for.
using Unexplained = ska::flat_hash_map<PyObject*, int64_t>;

// Accounts for the references from `holder`, and from the objects that nothing else holds.
void explain_references(PyObject* holder, Unexplained& references, int levels = 8) {
  struct Walk {
    Unexplained& references;
    int levels;
  } walk{references, levels};
  const visitproc visit = [](PyObject* held, void* untyped) {
    auto& [counts, left] = *static_cast<Walk*>(untyped);
    if (const auto found = counts.find(held); found != counts.end()) {
      --found->second;
    } else if (Py_REFCNT(held) == 1 && left > 0) {
      explain_references(held, counts, left - 1);
    }
    return 0;
  };
  if (PyObject_IS_GC(holder)) {
    Py_TYPE(holder)->tp_traverse(holder, visit, &walk);
  }
}

}  // namespace

Audit::Audit(Audit* outer)
    : outermost_(outer ? outer->outermost_ : *this),
      made_(outermost_.own_made_),
      number_(++made_.audits),
      first_tensor_(made_.tensors.size()),
      first_context_(function_contexts_so_far()),
      tensors_at_last_save_(first_tensor_) {}

void Audit::doubt(Doubt::Cause cause, std::string_view op) {
  if (!is_in_doubt()) {
    doubt_ = {cause, std::string(op)};
  }
}

void Audit::on_call(
    const at::RecordFunction& call,
    const OpInfo* op,
    c10::ArrayRef<c10::IValue> inputs,
    bool is_outermost) {
  if (is_in_doubt() || fsdp_depth_ > 0) {
    return;
  }
  if (is_outermost) {
    is_in_compiled_code_ = !op && begins_with(call.name(), "CompiledFunction");
    unseen_graphs_ -= is_in_compiled_code_ && unseen_graphs_ > 0;
  }
  if (!op && communicates(call.name())) {
    doubt(Doubt::Cause::kCommunicated, call.name());
  } else if (draws_for_good(op, inputs)) {
    doubt(Doubt::Cause::kDrew, call.name());
  }
  // A compiled graph makes buffers with no op, and has all that it reads among its own arguments.
  if (is_outermost || !is_in_compiled_code_) {
    for_each_tensor(inputs, [&](const at::Tensor& tensor) { note_input(tensor, is_outermost); });
  }
  if (op) {
    note_writes(*op, inputs, call.name());
  } else {
    has_custom_calls_ = true;
    announce_declared_writes(call, op, inputs);  // The observer announces only ATen's.
  }
}

void Audit::note_writes(const OpInfo& op, c10::ArrayRef<c10::IValue> inputs, const char* name) {
  const auto note = [&](size_t index) {
    for_each_tensor_in(inputs[index], [&](const at::Tensor& tensor) {
      if (*first_writer_ == 0 && is_from_outside(storage_under(tensor))) {
        first_writer_ = name;
      }
    });
  };
  std::for_each(op.written_arguments.begin(), op.written_arguments.end(), note);
  if (op.training_argument && inputs[*op.training_argument].toBool()) {
    note(*op.training_argument - 2);
  }
}

void Audit::note_input(const at::Tensor& tensor, bool is_outermost) {
  if (!is_plain_dense(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    return;
  }
  const auto* key = storage_under(tensor).unsafeGetStorageImpl();
  const auto made = made_.storages.find(key);
  const bool is_made = made != made_.storages.end();
  if ((is_made && made->second >= number_) || input_places_.count(key) > 0) {
    return;
  }
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  // An opaque call does not show its results.
  const auto* meta = torch::autograd::impl::get_autograd_meta(base);
  const auto* maker = meta ? meta->grad_fn_.get() : nullptr;
  if (maker != nullptr && maker->thread_id() == first_node_.first &&
      maker->sequence_nr() >= first_node_.second) {
    made_.storages[key] = number_;
    return;
  }
  input_places_.emplace(key, inputs_.size());
  auto& impl = *base.unsafeGetTensorImpl();
  const bool is_leaf = maker == nullptr && impl.unsafe_storage().unsafeGetStorageImpl() == key;
  inputs_.push_back(
      {WriteWatch(storage_under(tensor)),
       tensor.unsafeGetTensorImpl()->version_counter(),
       version_of(tensor),
       is_outermost && compat::python_object_of(impl) != nullptr,
       WeakTensor((is_leaf ? base : at::TensorBase()).getIntrusivePtr())});
  if (!is_made && this != &outermost_) {
    outermost_.note_input(tensor, is_outermost);
  }
}

void Audit::on_results(c10::ArrayRef<c10::IValue> results) {
  if (!is_in_doubt()) {
    for_each_tensor(results, [&](const at::Tensor& tensor) {
      if (!is_from_outside(storage_under(tensor))) {
        made_.storages[storage_under(tensor).unsafeGetStorageImpl()] = number_;
      }
    });
  }
}

void Audit::on_new_tensor(const at::Tensor& tensor) {
  // An older torch's nested `checkpoint` stores an empty tensor.
  const bool is_empty = is_plain_dense(tensor) && tensor.numel() == 0;
  if (!is_in_doubt() && fsdp_depth_ == 0 && !is_empty) {
    made_.tensors.emplace_back(tensor.getIntrusivePtr());
  }
}

// FSDP2's hooks gather a module's weights before it runs, and free them after. If that module is
// the whole region, its hook in backward comes before any read, and a second run gathers nothing.
void Audit::on_range(std::string_view name, bool begins) {
  if (!begins_with(name, "FSDP::")) {
    return;
  }
  fsdp_depth_ = std::max(fsdp_depth_ + (begins ? 1 : -1), 0);
  if (begins && begins_with(name, "FSDP::pre_forward") &&
      (has_saved_ || ++fsdp_gathers_ > 1 || this != &outermost_)) {
    doubt(Doubt::Cause::kCommunicated, name);
  }
  fsdp_has_finished_ |= begins_with(name, "FSDP::post_forward");
}

void Audit::note_save(const at::Tensor& tensor) {
  has_saved_ = true;
  tensors_at_last_save_ = made_.tensors.size();
  if (fsdp_has_finished_) {
    doubt(Doubt::Cause::kCommunicated, "FSDP::post_forward");
  }
  // Compiled code saves results that no op has shown.
  if (!is_from_outside(storage_under(tensor))) {
    made_.storages.emplace(storage_under(tensor).unsafeGetStorageImpl(), number_);
  }
}

bool Audit::is_from_outside(const c10::Storage& storage) const {
  return input_places_.count(storage.unsafeGetStorageImpl()) > 0;
}

bool Audit::must_last(const c10::Storage& storage) const {
  const auto found = input_places_.find(storage.unsafeGetStorageImpl());
  return found != input_places_.end() && inputs_[found->second].must_last;
}

void Audit::check_stores(bool stops_early) {
  auto& tensors = made_.tensors;
  Unexplained references;
  std::vector<WeakTensor> held;  // Only these can matter to the region around this one.
  for (size_t i = first_tensor_; i < tensors.size(); ++i) {
    c10::TensorImpl& tensor = *tensors[i]._unsafe_get_target();
    if (const size_t count = tensors[i].expired() ? 0 : compat::python_references(tensor)) {
      held.push_back(tensors[i]);
      if (i < tensors_at_last_save_ || !stops_early) {
        references[compat::python_object_of(tensor)] = int64_t(count);
      }
    }
  }
  tensors.erase(tensors.begin() + std::min(first_tensor_, tensors.size()), tensors.end());
  tensors.insert(tensors.end(), held.begin(), held.end());
  if (references.empty() || is_in_doubt()) {
    return;
  }
  const auto [result, result_references] = compat::result_of_checkpoint();
  if (const auto found = references.find(result.ptr()); found != references.end()) {
    found->second =
        int64_t(
            compat::python_references(*THPVariable_Unpack(result.ptr()).unsafeGetTensorImpl())) -
        int64_t(result_references);
  } else if (size_t(Py_REFCNT(result.ptr())) <= result_references) {
    explain_references(result.ptr(), references);
  }
  for (const py::object& context : function_contexts_since(first_context_)) {
    explain_references(context.ptr(), references);
  }
  if (std::any_of(references.begin(), references.end(), [](auto& it) { return it.second > 0; })) {
    doubt(Doubt::Cause::kStoredATensor);
  }
}

Records Audit::close() {
  if (unseen_graphs_ > 0) {
    doubt(Doubt::Cause::kUnseenGraph);
  }
  own_made_ = {};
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

bool Audit::inputs_have_changed(const std::function<bool(const Record&)>& is_only_ours) const {
  return std::any_of(inputs_.begin(), inputs_.end(), [&](const Input& input) {
    const auto record = input.record.lock();
    const bool is_gone = record ? is_only_ours(*record) : input.watch.has_died();
    const at::Tensor leaf = record ? at::Tensor() : at::Tensor(input.leaf.lock());
    // The graph keeps a parameter alive that its module has let go of.
    const bool is_replaced =
        leaf.defined() &&
        (!input.watch.is_on(storage_under(leaf)) ||
         (is_parameter(leaf) && compat::python_references(*leaf.unsafeGetTensorImpl()) == 0));
    return is_replaced || input.watch.was_replaced() || input.watch.was_written() ||
           (input.counter.enabled() && input.counter.current_version() != input.version) ||
           (input.must_last && is_gone);
  });
}

bool Audit::refers_to(const c10::TensorImpl& tensor) const {
  const auto is_it = [&](const WeakTensor& each) { return each._unsafe_get_target() == &tensor; };
  return std::any_of(own_made_.tensors.begin(), own_made_.tensors.end(), is_it) ||
         std::any_of(inputs_.begin(), inputs_.end(), [&](auto& each) { return is_it(each.leaf); });
}

void Audit::drop_references() {
  own_made_.tensors.clear();
  for (Input& input : inputs_) {
    input.leaf.reset();
  }
}

}  // namespace tse::offload
