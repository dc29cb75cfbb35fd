#include "weight_uses.h"

#include "offload/observe/observer.h"
#include "offload/torch/hooks.h"

namespace tse::offload {
namespace {

std::weak_ptr<void>& lease_on_weight_uses() {
  static auto* lease = new std::weak_ptr<void>;
  return *lease;
}

// A running call, and the weights that are in use until it ends.
struct UsingCall final : at::ObserverContext {
  static inline thread_local UsingCall* innermost = nullptr;

  ~UsingCall() override {
    innermost = innermost == this ? outer : innermost;
    if (!weights.empty()) {
      const py::gil_scoped_acquire gil;
      for (const auto& weight : std::exchange(weights, {})) {
        if (--weight->open_uses == 0) {
          weight->watch_address();
        }
      }
    }
  }

  void hold(const WeightUse& use) {
    for (const auto& weight : use.weights) {
      ++weight->open_uses;
      weights.push_back(weight);
    }
  }

  UsingCall* const outer = std::exchange(innermost, this);
  c10::SmallVector<std::shared_ptr<Weight>, 2> weights;
};

bool is_held_by_this_thread(const Weight& weight) {
  for (const auto* call = UsingCall::innermost; call && weight.open_uses > 0; call = call->outer) {
    const auto is_it = [&](const auto& each) { return each.get() == &weight; };
    if (std::any_of(call->weights.begin(), call->weights.end(), is_it)) {
      return true;
    }
  }
  return false;
}

void report(const WeightUse& use) {
  if (const auto listener = use.weights.empty() ? nullptr : use.weights[0]->listener.lock()) {
    with_gil_and_errors_deferred([&] { listener->on_use(use); });
  }
}

bool is_lookup(std::string_view name) {
  return name.find("embedding") != name.npos || name == "aten::index_select";
}

size_t product_bytes(c10::ArrayRef<c10::IValue> inputs) {
  const size_t first = inputs.size() > 2 && inputs[2].isTensor();
  const at::Tensor &left = inputs[first].toTensor(), &right = inputs[first + 1].toTensor();
  const bool is_sound = is_plain_dense(left) && is_plain_dense(right) && left.dim() > 1 &&
                        right.dim() > 1 && left.size(-1) > 0;
  return is_sound ? left.nbytes() / size_t(left.size(-1)) * size_t(right.size(-1)) : 0;
}

std::unique_ptr<at::ObserverContext> on_call_with_weights(const at::RecordFunction& call) {
  const OpInfo* op = describe_op(call);
  if (call.isAsync() || (op && (op->is_view || op->is_composite))) {
    return nullptr;
  }
  const auto inputs = inputs_of(call, op);
  bool has_weights = false;
  for_each_tensor(inputs, [&](const at::Tensor& tensor) {
    has_weights |= Weight::exists_for(storage_under(tensor).unsafeGetStorageImpl());
  });
  auto context = has_weights || !op ? std::make_unique<UsingCall>() : nullptr;
  if (has_weights) {
    const py::gil_scoped_acquire gil;
    WeightUse use;
    for_each_tensor(inputs, [&](const at::Tensor& tensor) {
      Weight* weight = Weight::of(storage_under(tensor).unsafeGetStorageImpl());
      if (!weight && is_plain_dense(tensor)) {
        use.input_bytes = std::max(use.input_bytes, tensor.nbytes());
      } else if (weight && !is_held_by_this_thread(*weight)) {
        if (auto alive = weight->weak_from_this().lock()) {
          use.weights.push_back(std::move(alive));
        }
      }
    });
    context->hold(use);
    const bool is_product = op && op->arithmetic == OpInfo::Arithmetic::kProduct;
    use.result_bytes = is_product ? product_bytes(inputs) : 0;
    if (!use.weights.empty() && use.weights[0]->kind != Weight::Kind::kOptimizerState &&
        (!op || !is_lookup(call.name()))) {
      report(use);
    }
  }
  return context;
}

}  // namespace

std::shared_ptr<void> watch_weight_uses() {
  return compat::share_global_callback(
      lease_on_weight_uses(),
      at::RecordFunctionCallback(on_call_with_weights),
      {at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION});
}

void watch_address_of(Weight& weight) {
  weight.on_address_taken = [](Weight& taken) {
    if (!lease_on_weight_uses().expired() && !is_held_by_this_thread(taken)) {
      const WeightUse use{{taken.shared_from_this()}, 0, 0, UsingCall::innermost != nullptr};
      if (use.has_an_end) {
        UsingCall::innermost->hold(use);
      }
      report(use);
    }
  };
  weight.watch_address();
}

}  // namespace tse::offload
