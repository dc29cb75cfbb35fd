#include "use_hooks.h"

#include "offload/observe/observer.h"
#include "offload/torch/hooks.h"
#include "pinned_weight.h"

namespace tse::offload {
namespace {

bool may_be_pinned_weight(const c10::StorageImpl* storage) {
  return storage != nullptr && storage->device_type() != c10::kCPU && Weight::exists_for(storage);
}

std::shared_ptr<PinnedWeight> pinned_weight_of(const c10::StorageImpl* storage) {
  Weight* weight = Weight::of(storage);
  return std::static_pointer_cast<PinnedWeight>(weight ? weight->weak_from_this().lock() : nullptr);
}

// The weights that a running op takes.
struct WeightsInOp final : at::ObserverContext {
  c10::SmallVector<std::weak_ptr<PinnedWeight>, 2> weights;
  const std::thread::id thread = std::this_thread::get_id();

  ~WeightsInOp() override {
    const py::gil_scoped_acquire gil;
    for (const auto& each : weights) {
      if (const auto weight = each.lock()) {
        weight->end_op(thread);
      }
    }
  }
};

std::unique_ptr<at::ObserverContext> on_any_op(const at::RecordFunction& op) {
  std::unique_ptr<WeightsInOp> taken;
  const c10::ArrayRef<c10::IValue> inputs(op.inputs().data(), op.inputs().size());
  for_each_tensor(inputs, [&](const at::Tensor& tensor) {
    if (const auto* storage = storage_under(tensor).unsafeGetStorageImpl();
        may_be_pinned_weight(storage)) {
      const py::gil_scoped_acquire gil;
      if (const auto weight = pinned_weight_of(storage)) {
        taken = taken ? std::move(taken) : std::make_unique<WeightsInOp>();
        weight->begin_op();
        taken->weights.push_back(weight);
      }
    }
  });
  return taken;
}

void on_any_write(const c10::StorageImpl& storage) {
  if (may_be_pinned_weight(&storage)) {
    const py::gil_scoped_acquire gil;
    if (const auto weight = pinned_weight_of(&storage)) {
      weight->before_write();
    }
  }
}

}  // namespace

std::shared_ptr<void> hook_ops() {
  static auto* current = new std::weak_ptr<void>;
  return compat::share_global_callback(*current, at::RecordFunctionCallback(on_any_op));
}

void hook_writes() {
  WriteWatch::set_listener(on_any_write);
}

}  // namespace tse::offload
