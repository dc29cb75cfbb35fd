#include "draw.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "offload/base/process.h"

namespace tse::offload {
namespace {

at::Generator copy_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

bool are_same(const at::Generator& one, const at::Generator& other) {
  return one.get_state().equal(other.get_state());
}

// Setting the state or the offset of CUDA's generator would make cuDNN's recurrent layers draw a
// new seed for their dropout. So there it is lent another state object, and gets its own back.
at::Generator state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.device().is_cuda() ? generator.graphsafe_get_state() : generator.clone();
}

void set_to(at::Generator generator, const at::Generator& state) {
  const std::scoped_lock lock(generator.mutex());
  if (generator.device().is_cuda()) {
    generator.graphsafe_set_state(state);
  } else {
    generator.set_state(state.get_state());
  }
}

}  // namespace

bool DrawCounts::is_usual(const at::Tensor& input, uint64_t count) {
  constexpr size_t kMaxSizes = 1024;
  if (by_size_.size() == kMaxSizes) {
    by_size_.clear();
  }
  const auto [usual, is_new] = by_size_.try_emplace({input.numel(), input.scalar_type()}, count);
  others_draw_ |= usual->second != count;
  return !is_new && !others_draw_ && count > 0;
}

Draw::Draw(at::Generator source) : source_(std::move(source)), before_(copy_of(source_)) {}

std::shared_ptr<Draw> Draw::before(
    const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> inputs) {
  const c10::Device device = inputs[0].toTensor().device();
  if (device.is_cpu() != op.schema().is_mutable() || device.is_mps()) {
    return nullptr;
  }
  try {
    return std::make_shared<Draw>(
        inputs.back().isGenerator() ? inputs.back().toGenerator()
                                    : at::globalContext().defaultGenerator(device));
  } catch (const c10::Error&) {  // The device has no generator, or a graph is being captured.
    return nullptr;
  }
}

bool Draw::confirm(c10::ArrayRef<c10::IValue> inputs, DrawCounts& counts) try {
  const OwnOps own;
  after_ = copy_of(source_);
  const at::Tensor& input = inputs[0].toTensor();
  if (!input.is_cpu()) {
    return after_.current_seed() == before_.current_seed() &&
           counts.is_usual(input, after_.get_offset() - before_.get_offset());
  }
  // With MKL, the kernel draws one seed whatever the size. Without it, this never matches.
  const at::Generator rehearsal = before_.clone();
  at::empty({1}, input.options()).bernoulli_(inputs[1].toDouble(), rehearsal);
  return are_same(rehearsal, after_);
} catch (const c10::Error&) {  // The generator does not count its draws.
  return false;
}

void Draw::replay(const c10::OperatorHandle& op, c10::Stack& stack) const {
  if (source_.device().is_cpu()) {
    stack.back() = before_.clone();
    return op.callBoxed(stack);
  }
  // This op takes no generator, so it borrows the device's, as torch's checkpointing does.
  const c10::Stack arguments = stack;
  const auto gives_it_back =
      c10::make_scope_exit([&, now = state_of(source_)] { set_to(source_, now); });
  constexpr int kTries = 8;
  for (int tries = 0; tries < kTries; ++tries) {
    set_to(source_, before_.clone());
    op.callBoxed(stack = arguments);
    if (are_same(copy_of(source_), after_)) {
      return;
    }
  }
  TORCH_CHECK(
      false,
      "MemoryBudget cannot recompute a dropout mask, because another thread keeps drawing random "
      "numbers on ",
      source_.device(),
      ". Give that thread a generator of its own, or pass recompute=False.");
}

}  // namespace tse::offload
