// Which ops may be replayed. See Note [What makes a replay safe].
#include <mutex>
#include <unordered_map>

#include "observer.h"

namespace tse::offload {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// Beside the ops that torch tags as pointwise.
bool is_pure(std::string_view name) {
  // clang-format off
  return is_among(name, {
      "_to_copy", "clone", "cat", "stack", "repeat", "constant_pad_nd", "flip", "roll", "tril", "triu",
      "index_select", "embedding", "masked_fill", "where",
      "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu",
      "silu", "softplus", "threshold",
      "amax", "mean", "sum", "var", "linalg_vector_norm", "_softmax", "_safe_softmax", "_log_softmax",
      "native_layer_norm", "native_group_norm", "_fused_rms_norm", "native_batch_norm",
      "avg_pool2d", "max_pool2d_with_indices", "upsample_nearest2d",
      "mm", "addmm", "bmm", "baddbmm", "convolution",
      "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention",
      "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_flash_attention_for_cpu"});
  // clang-format on
}

OpInfo learn_op(const c10::OperatorHandle& handle) {
  OpInfo op{handle};
  const auto& schema = handle.schema();
  std::string_view name = std::string_view(schema.name()).substr(std::strlen("aten::"));
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const auto* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite()) {
      op.written_arguments.push_back(i);
    }
  }
  const auto mean = schema.argumentIndexWithName("running_mean");
  if (mean && schema.argumentIndexWithName("training") == *mean + 2) {
    op.training_argument = *mean + 2;
  }
  if (is_among(name, {"_cudnn_rnn", "miopen_rnn"})) {
    op.recurrent_dropout_argument = schema.argumentIndexWithName("dropout");
  }
  const bool is_functional = op.written_arguments.empty();
  const bool returns_alias = !schema.returns().empty() && schema.returns()[0].alias_info();
  op.is_composite = handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  op.is_view = is_functional && (returns_alias || name == "_unsafe_view");
  op.is_in_place = op.written_arguments.size() == 1 && op.written_arguments[0] == 0 &&
                   name.back() == '_' && !handle.hasTag(at::Tag::inplace_view) &&
                   schema.arguments()[0].type()->kind() == c10::TensorType::Kind;
  if (op.is_in_place) {
    name.remove_suffix(1);
  }

  using Arithmetic = OpInfo::Arithmetic;
  op.arithmetic = is_among(name, {"mm", "addmm", "bmm", "baddbmm"}) ? Arithmetic::kProduct
                  : name == "convolution"                           ? Arithmetic::kConvolution
                  : name.rfind("_scaled_dot_product", 0) == 0       ? Arithmetic::kAttention
                                                                    : Arithmetic::kNone;
  const bool is_pointwise =
      handle.hasTag(at::Tag::pointwise) && !handle.hasTag(at::Tag::nondeterministic_seeded);
  op.draws = (name == "native_dropout" && is_functional) ||
             (name == "bernoulli" && schema.overload_name() == "float");
  op.is_replayable =
      (is_functional || op.is_in_place) && (is_pointwise || is_pure(name) || op.draws);
  return op;
}

}  // namespace

const OpInfo* describe_op(const at::RecordFunction& call) {
  // An ATen op's name lies in its schema, which lasts as long as the process.
  thread_local std::unordered_map<const char*, const OpInfo*> seen;
  const char* name = call.name();
  if (std::strncmp(name, "aten::", 6) != 0) {
    return nullptr;
  }
  if (const auto found = seen.find(name); found != seen.end()) {
    return found->second;
  }
  const auto operator_name = call.operator_name();
  const auto handle =
      operator_name ? c10::Dispatcher::singleton().findSchema(*operator_name) : std::nullopt;
  if (!handle) {
    return nullptr;
  }
  // Recipes point to these, and may outlive the thread.
  static auto* ops = new std::unordered_map<const char*, OpInfo>;
  static auto* mutex = new std::mutex;  // Any thread may come here, and some must not take the GIL.
  OpInfo learned = learn_op(*handle);
  const std::scoped_lock lock(*mutex);
  return seen[name] = &ops->try_emplace(name, std::move(learned)).first->second;
}

bool announce_declared_writes(
    const at::RecordFunction& call, const OpInfo* op, c10::ArrayRef<c10::IValue> inputs) {
  const auto announce = [&](size_t index) {
    for_each_tensor_in(inputs[index], [](const at::Tensor& tensor) {
      WriteWatch::announce_write(storage_under(tensor));
    });
  };
  if (op) {
    std::for_each(op->written_arguments.begin(), op->written_arguments.end(), announce);
    if (op->training_argument && inputs[*op->training_argument].toBool()) {
      announce(*op->training_argument - 2);
      announce(*op->training_argument - 1);
    }
    return true;
  }
  const auto name = call.operator_name();
  const auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!handle || handle->schema().arguments().size() > inputs.size()) {
    return false;
  }
  // A collective that works in place declares nothing, and writes to its first argument.
  const bool is_collective = name->name.rfind("c10d::", 0) == 0 && name->name.back() == '_';
  const auto& arguments = handle->schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto* alias = arguments[i].alias_info();
    if ((alias != nullptr && alias->isWrite()) || (is_collective && i == 0)) {
      announce(inputs.size() - arguments.size() + i);
    }
  }
  return true;
}

}  // namespace tse::offload
