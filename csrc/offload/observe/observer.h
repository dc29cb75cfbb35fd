// Watches the ops that a thread runs inside a `MemoryBudget`.
//
// It uses the profiler's callbacks. A dispatch mode would cost ten times as much, and would change
// which code paths torch takes, and with them the bits of some gradients.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include "value.h"

namespace tse::offload {

// What is known of an ATen op, whatever its arguments.
struct OpInfo {
  c10::OperatorHandle handle;
  bool is_view = false;
  bool is_composite = false;  // It only calls other ops, unless the device has a kernel for it.
  bool is_in_place = false;   // It writes to its first argument and to no other.
  c10::SmallVector<size_t, 1> written_arguments;
  // For batch norm, the argument `training`. If it is true, the two before it are written to.
  std::optional<size_t> training_argument;
  // For a library's recurrent layer, the argument `dropout`, which has a random state of its own.
  std::optional<size_t> recurrent_dropout_argument;

  bool is_replayable =
      false;  // It gives the same bits each time, from the same numbers if it draws.
  bool draws = false;
  enum class Arithmetic { kNone, kProduct, kConvolution, kAttention } arithmetic{};
};

// The first call with a name must come from the callback of that op. Null outside ATen.
const OpInfo* describe_op(const at::RecordFunction& call);

c10::ArrayRef<c10::IValue> inputs_of(const at::RecordFunction& function, const OpInfo* op);

// Tells the write watches of what the call declares that it writes. `op` is null outside ATen. The
// result is false for a call that is no op, such as a custom Function. This needs no GIL.
bool announce_declared_writes(
    const at::RecordFunction& call, const OpInfo* op, c10::ArrayRef<c10::IValue> inputs);

// An outermost call that has just returned.
struct OpCall {
  // Null if the call is opaque: a custom Function, a compiled region, an op outside ATen, or an op
  // that a subclass or a mode has handled in Python.
  const OpInfo* op = nullptr;
  const char* name = nullptr;
  std::vector<c10::IValue> inputs;
  c10::ArrayRef<c10::IValue> outputs;
  c10::Device device = c10::kCPU;
  bool has_foreign_hooks = false;  // What it saved went to saved-tensor hooks of the user's.
  // For an op that works in place, what its first argument held before, if that was known.
  std::shared_ptr<Value> overwritten;
  std::shared_ptr<Draw> draw;

  bool makes_history() const {
    return std::any_of(inputs.begin(), inputs.end(), [](const c10::IValue& input) {
      return input.isTensor() && input.toTensor().requires_grad();
    });
  }
  // The same for all calls of one op, or of one opaque name.
  size_t kind() const {
    return op ? size_t(op) : std::hash<std::string_view>()(name);
  }
};

class OpListener {
 public:
  virtual ~OpListener() = default;
  // Called with the GIL, for calls that autograd may record.
  virtual void on_op(OpCall& call) = 0;
  // Called with the GIL, for an accelerator's other ops: those inside an opaque call, say.
  virtual void on_inner_op(c10::Device device) = 0;
};

// The innermost of these sees every call, at any depth. It may be called without the GIL.
class CallAuditor {
 public:
  virtual ~CallAuditor() = default;
  // `op` is null outside ATen.
  virtual void on_call(
      const at::RecordFunction& call,
      const OpInfo* op,
      c10::ArrayRef<c10::IValue> inputs,
      bool is_outermost) = 0;
  virtual void on_results(c10::ArrayRef<c10::IValue> results) = 0;
  // A new tensor goes to the program: an op's result, a view, or a custom Function's result.
  virtual void on_new_tensor(const at::Tensor& tensor) = 0;
  virtual void on_compiled_frame() = 0;
  // A range of `torch.profiler.record_function` begins or ends.
  virtual void on_range(std::string_view name, bool begins) = 0;
};

// These apply to the calling thread, and may nest. Only the innermost listener is told of ops. It
// must set its saved-tensor hooks just before it starts, as any others count as the user's. A
// listener that starts in a backward pass is told of that pass's ops, and of no other's.
void start_observing(
    const std::shared_ptr<OpListener>& listener, std::shared_ptr<CallAuditor> auditor = nullptr);
void stop_observing(const OpListener* listener, const CallAuditor* auditor = nullptr);

// Calls `on_inner_op` for the ops of the backward node that is running.
void observe_this_node(const std::shared_ptr<OpListener>& listener);

// Many kernels ask for a writable address only to read. While the result lives, an op that no
// listener sees, on any thread, counts as writing just what it declares. This needs the GIL.
std::shared_ptr<void> watch_unobserved_ops();

// Whether a save would go to the innermost listener's hooks now, from outside any op.
bool listener_gets_saves();
// Null if this thread is not being observed.
std::shared_ptr<OpListener> innermost_listener();

// An error cannot pass through torch's callbacks. It is kept for the thread that it happened on,
// which must call this at each save, at each read and at the end of its block.
void rethrow_observer_error();
void with_gil_and_errors_deferred(c10::function_ref<void()> body);

}  // namespace tse::offload
