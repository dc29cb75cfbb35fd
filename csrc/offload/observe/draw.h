// The random numbers that one call of dropout drew, so that a replay can draw them again.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

namespace tse::offload {

// How far an accelerator's dropout moves its generator, which depends on the size alone. Once two
// calls have disagreed, another thread is known to draw from it, and no call is trusted.
class DrawCounts {
 public:
  bool is_usual(const at::Tensor& input, uint64_t count);

 private:
  std::map<std::pair<int64_t, c10::ScalarType>, uint64_t> by_size_;
  bool others_draw_ = false;
};

// Dropout is `bernoulli_` on the CPU, and `native_dropout` on an accelerator. Another thread may
// draw from the same generator during the call, and then nobody knows where the call's own numbers
// began. So a draw counts only if the generator has moved by just what the call takes.
class Draw {
 public:
  // Just before the call. Null if it cannot be replayed on that device.
  static std::shared_ptr<Draw> before(
      const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> inputs);
  // Just after it, with the GIL.
  bool confirm(c10::ArrayRef<c10::IValue> inputs, DrawCounts& counts);
  // Runs the op with the same numbers, and leaves every generator as it was.
  void replay(const c10::OperatorHandle& op, c10::Stack& stack) const;

  explicit Draw(at::Generator source);

 private:
  const at::Generator source_, before_;
  at::Generator after_;
};

}  // namespace tse::offload
