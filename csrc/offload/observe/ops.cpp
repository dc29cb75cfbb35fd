// Which ops may be replayed. See Note [What makes a replay safe].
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
  const py::gil_scoped_acquire gil;
  return seen[name] = &ops->try_emplace(name, learn_op(*handle)).first->second;
}

}  // namespace tse::offload
