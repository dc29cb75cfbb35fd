#include "recorder.h"

#include "lineage.h"
#include "offload/base/streams.h"
#include "storage.h"

namespace tse::offload {
namespace {

// A constant that more ops than this read, such as a mask, is a table that lasts the whole pass.
constexpr int kReadsOfATable = 4;

bool is_activation(const at::Tensor& tensor) {
  return (tensor.is_view() ? tensor._base() : tensor).grad_fn() != nullptr;
}

bool is_weight(const at::Tensor& tensor) {
  return tensor.requires_grad() || is_parameter(tensor);
}

bool fills_its_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == storage_under(tensor).nbytes();
}

// A table or a mask that every layer reads stays shared until the pass ends, and nothing that rests
// on its record could be dropped before that. So it counts as an input from outside, like a weight.
std::shared_ptr<Value> value_read(const at::Tensor& tensor) {
  const auto value = is_parameter(tensor) ? nullptr : tracked_value(storage_under(tensor));
  const bool is_table = value && !is_activation(tensor) && ++value->reads > kReadsOfATable;
  return is_table && value->is_intact() ? nullptr : value;
}

// The caller of an op may go on to change a list that it passed, as TorchScript can.
c10::IValue unshared(const c10::IValue& argument) {
  return argument.isList() ? c10::IValue(argument.toList().copy()) : argument;
}

// Returns false if, with these arguments, the op is not safe to replay after all.
bool prepare_arguments(const OpInfo& op, std::vector<c10::IValue>& arguments) {
  const auto& parameters = op.handle.schema().arguments();
  const auto named = [&](std::string_view name) -> c10::IValue* {
    const auto found = std::find_if(parameters.begin(), parameters.end(), [&](const auto& each) {
      return each.name() == name;
    });
    return found == parameters.end() ? nullptr : &arguments[found - parameters.begin()];
  };
  if (const auto* dropout = named("dropout_p"); dropout && dropout->toDouble() != 0) {
    return false;
  }
  // Batch norm updates its running statistics without saying so, and its result does not need them.
  if (auto* mean = named("running_mean"); mean && named("training")->toBool()) {
    *mean = *named("running_var") = c10::IValue();
  }
  if (op.arithmetic == OpInfo::Arithmetic::kNone || arguments[0].toTensor().is_cpu()) {
    return true;
  }
  // cuDNN takes another plan when the workspace of the first does not fit. ROCm computes products
  // of halves in another way once autograd's thread is in a backward pass.
  return op.arithmetic != OpInfo::Arithmetic::kConvolution &&
         !(arguments[0].toTensor().scalar_type() == at::kHalf &&
           at::detail::getCUDAHooks().hasROCM());
}

// See Note [What makes a replay safe].
std::shared_ptr<Recipe> make_recipe(OpCall& call, const Recording& recording, int& depth) {
  const OpInfo& op = *call.op;
  if (!op.is_replayable || call.has_foreign_hooks || !prepare_arguments(op, call.inputs) ||
      (op.draws && !(call.draw && call.draw->confirm(call.inputs, recording.draw_counts)))) {
    return nullptr;
  }
  auto recipe = std::make_shared<Recipe>(Recipe{
      &op,
      {},
      {},
      0,
      recording.seconds,
      NumericSettings::now(call.device, op.arithmetic != OpInfo::Arithmetic::kNone),
      current_stream(call.device),
      call.draw});
  c10::SmallVector<c10::Storage, 4> storages;
  bool is_safe = true, is_blank = false;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const c10::IValue& input = call.inputs[i];
    const size_t before = recipe->operands.size();
    for_each_tensor_in(input, [&](const at::Tensor& tensor) {
      const auto& impl = *tensor.unsafeGetTensorImpl();
      if (impl.is_wrapped_number() && input.isTensor()) {
        return;  // A Python number, which nobody else holds.
      }
      const auto& storage = storage_under(tensor);
      const auto [start, stop] = byte_range(impl);
      Operand operand{
          i,
          tensor.scalar_type(),
          c10::DimVector(tensor.sizes()),
          c10::DimVector(tensor.strides()),
          tensor.storage_offset(),
          start,
          stop,
          tensor.requires_grad()};
      const bool is_small = stop - start < std::max<size_t>(recording.small_bytes, 1) ||
                            (stop - start <= kAlwaysCopiedBytes && !is_activation(tensor));
      if (op.is_in_place && op.draws && fills_its_storage(tensor)) {
        is_blank = true;
      } else if (
          op.is_in_place && is_same_storage(storage, storage_under(call.inputs[0].toTensor()))) {
        operand.value = call.overwritten;
      } else if (!is_small && (operand.value = value_read(tensor))) {
        is_safe &= operand.value->is_intact();
      } else if (!is_small && stop - start > kAlwaysCopiedBytes) {
        is_safe &= recording.reads_weights && !is_activation(tensor) &&
                   (is_weight(tensor) || Record::holding(storage) || tracked_value(storage));
      }
      is_safe &= !tensor.is_conj() && !tensor.is_neg() && storage.nbytes() >= stop &&
                 (tensor.device() == call.device || (tensor.is_cpu() && tensor.dim() == 0));
      depth = std::max(depth, operand.value ? operand.value->depth + 1 : 0);
      recipe->operands.push_back(std::move(operand));
      storages.push_back(storage);
    });
    const bool is_plain = recipe->operands.size() == before;
    recipe->arguments.push_back(
        is_plain           ? unshared(input)
        : input.isTensor() ? c10::IValue()
                           : c10::IValue(c10::List<at::Tensor>()));
  }
  if (!is_safe || size_t(depth) > kMaxReplayedOps) {
    return nullptr;
  }
  for (size_t i = 0; i < storages.size(); ++i) {
    Operand& operand = recipe->operands[i];
    if (operand.value || is_blank) {
      continue;
    }
    if (operand.stop - operand.start < std::max(recording.small_bytes, kAlwaysCopiedBytes + 1)) {
      operand.snapshot =
          Snapshot::of(storages[i], operand.start, operand.stop, c10::elementSize(operand.dtype));
    } else {
      operand.outside.emplace(storages[i]).mark_as_needed();
    }
  }
  return recipe;
}

}  // namespace

void record_op(OpCall& call, const Recording& recording) {
  const OpInfo& op = *call.op;
  if (!op.written_arguments.empty() && !call.overwritten) {
    return;  // Whoever spoiled the storage may have kept its address.
  }
  struct Result {
    size_t output;
    c10::Storage storage;
    bool fills_its_storage;
  };
  c10::SmallVector<Result, 2> results;
  size_t result_bytes = 0;
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    if (!call.outputs[i].isTensor() || !call.outputs[i].toTensor().defined()) {
      continue;
    }
    const at::Tensor& tensor = call.outputs[i].toTensor();
    const auto& storage = storage_under(tensor);
    if (!is_plain_dense(*tensor.unsafeGetTensorImpl()) || tensor.device() != call.device ||
        storage.nbytes() < std::max<size_t>(recording.small_bytes, 1)) {
      continue;
    }
    const size_t holders = Record::holding(storage) ? 2 : 1;  // The op may have saved its result.
    bool is_new = !tracked_value(storage) && storage.use_count() == holders;
    for_each_tensor(call.inputs, [&](const at::Tensor& input) {
      is_new &= !is_same_storage(storage_under(input), storage);
    });
    if (is_new || op.is_in_place) {
      results.push_back({i, storage, fills_its_storage(tensor) || op.is_in_place});
      result_bytes += storage.nbytes();
    }
  }
  if (results.empty()) {
    return;
  }
  int depth = 0;
  const auto recipe = make_recipe(call, recording, depth);
  if (recipe) {
    recipe->result_bytes = result_bytes;
  }
  for (const Result& result : results) {
    const auto value = track(result.storage);
    if (recipe && result.fills_its_storage) {
      value->recipe = recipe;
      value->output = result.output;
      value->depth = depth;
    }
    // An op that saves its own result does so before it returns.
    if (const auto record = Record::holding(result.storage)) {
      Lineage::link(*record, recording.holds_stand_ins);
    }
  }
}

}  // namespace tse::offload
