#include "observer.h"

#include "offload/torch/call_watch.h"
#include "offload/torch/hooks.h"
#include "offload/torch/nodes.h"
#include "offload/torch/raw_tensors.h"

namespace tse::offload {
namespace {

enum class Inside { kNothing, kOp, kOpaqueCall };

struct Subscription {
  const OpListener* address;
  std::weak_ptr<OpListener> listener;
  size_t hooks_depth;  // With the listener's own saved-tensor hooks on top.
  int pass_id;
  std::shared_ptr<CallAuditor> auditor;
};

struct ObservedThread {
  std::vector<Subscription> listeners;
  std::optional<at::CallbackHandle> callback, range_callback;  // Nothing if it is inherited.
  size_t auditors = 0;
  Inside inside = Inside::kNothing;
  std::exception_ptr error;
};

// Threads that inherit the callback, such as autograd's, inherit no listener.
thread_local ObservedThread observed;

struct CallContext final : at::ObserverContext {
  OpCall call;
  ObservedThread* thread = &observed;
  const OpInfo* op = nullptr;
  bool is_reported = false;
  Inside outer = observed.inside;
  Intent outer_intent = Intent::kWrite;
};

// A boxed call shows its caller's whole stack, and TorchScript keeps other values on that.
c10::ArrayRef<c10::IValue> top_of(c10::ArrayRef<c10::IValue> stack, size_t count) {
  return stack.slice(stack.size() - std::min(count, stack.size()));
}

// Autocast calls the op again with the arguments that it has cast.
bool autocast_will_call_again(const OpInfo& op, c10::ArrayRef<c10::IValue> inputs) {
  const auto enabled =
      c10::autocast_dispatch_keyset - c10::impl::tls_local_dispatch_key_set().excluded_;
  bool will = false;
  if (!enabled.empty()) {
    for_each_tensor(inputs, [&](const at::Tensor& tensor) {
      for (const auto key : tensor.key_set() & enabled) {
        will |= op.handle.hasKernelForDispatchKey(key);
      }
    });
  }
  return will;
}

// Whether the op goes straight to one of torch's kernels for dense tensors.
bool runs_plainly(c10::ArrayRef<c10::IValue> inputs) {
  const auto included = c10::impl::tls_local_dispatch_key_set().included_;
  bool plainly = c10::default_included_set.isSupersetOf(included);
  for_each_tensor(inputs, [&](const at::Tensor& tensor) {
    plainly &= is_plain_dense(*tensor.unsafeGetTensorImpl());
  });
  return plainly;
}

std::shared_ptr<Value> announce_write(const c10::IValue& argument) {
  std::shared_ptr<Value> overwritten;
  for_each_tensor_in(argument, [&](const at::Tensor& tensor) {
    if (const auto& storage = tensor.unsafeGetTensorImpl()->unsafe_storage()) {
      overwritten = tracked_value(storage);
      overwritten = overwritten && overwritten->is_intact() ? overwritten : nullptr;
      WriteWatch::announce_write(storage);
    }
  });
  return overwritten;
}

bool is_observing() {
  return !observed.listeners.empty() && !OwnOps::are_running() &&
         compat::backward_pass_id() == observed.listeners.back().pass_id;
}

// Null if there is none.
CallAuditor* innermost_auditor() {
  for (size_t i = observed.auditors > 0 ? observed.listeners.size() : 0; i-- > 0;) {
    if (const Subscription& each = observed.listeners[i];
        each.auditor && each.pass_id == compat::backward_pass_id()) {
      return each.auditor.get();
    }
  }
  return nullptr;
}

// The auditor that a result would be news to, if it went to the program now.
CallAuditor* auditor_of_the_program() {
  const bool is_outermost = observed.auditors > 0 && observed.inside == Inside::kNothing;
  return is_outermost && is_observing() ? innermost_auditor() : nullptr;
}

void show_new_tensors(const OpInfo* op, c10::ArrayRef<c10::IValue> outputs, CallAuditor& auditor) {
  if (op) {
    outputs = top_of(outputs, op->handle.schema().returns().size());
  }
  if (!op || op->written_arguments.empty()) {
    for_each_tensor(outputs, [&](const at::Tensor& tensor) { auditor.on_new_tensor(tensor); });
  }
}

void show_function_result(const at::Tensor& tensor) {
  if (CallAuditor* auditor = auditor_of_the_program()) {
    auditor->on_new_tensor(tensor);
  }
}

// Whether the call only leads to other ops, which are observed in its place. A device may have a
// kernel of its own for a composite op, as CUDA has for `_fused_rms_norm`.
bool only_calls_others(const OpInfo& op, c10::ArrayRef<c10::IValue> inputs) {
  if (!op.is_composite || inputs.empty() || !inputs[0].isTensor()) {
    return op.is_composite;
  }
  const auto backend = inputs[0].toTensor().key_set().highestBackendKey();
  return backend == c10::BackendComponent::InvalidBit ||
         !op.handle.hasKernelForDispatchKey(
             c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, backend));
}

// An accelerator, if one of the tensors is on one.
std::optional<c10::Device> device_among(c10::ArrayRef<c10::IValue> values) {
  std::optional<c10::Device> device;
  for_each_tensor(values, [&](const at::Tensor& tensor) {
    device = device && !device->is_cpu() ? device : tensor.device();
  });
  return device;
}

void announce_writes(const OpInfo& op, c10::ArrayRef<c10::IValue> inputs, OpCall& call) {
  const bool updates_statistics = op.training_argument && inputs[*op.training_argument].toBool();
  if (!updates_statistics && op.written_arguments.empty()) {
    return;
  }
  with_gil_and_errors_deferred([&] {
    if (updates_statistics) {
      announce_write(inputs[*op.training_argument - 2]);
      announce_write(inputs[*op.training_argument - 1]);
    }
    for (const size_t index : op.written_arguments) {
      auto overwritten = announce_write(inputs[index]);
      call.overwritten = call.op && op.is_in_place ? std::move(overwritten) : nullptr;
    }
  });
}

std::unique_ptr<at::ObserverContext> on_call(const at::RecordFunction& function) {
  if (observed.inside == Inside::kOp || !is_observing() || function.isAsync()) {
    return nullptr;
  }
  const OpInfo* op = describe_op(function);
  const auto inputs = inputs_of(function, op);
  const bool is_composite = op && only_calls_others(*op, inputs);
  // Autograd announces `aten::detach` a second time, under a name that would count as opaque.
  if (op ? is_composite && op->written_arguments.empty()
         : std::string_view(function.name()) == "detach") {
    return nullptr;
  }
  CallAuditor* auditor = innermost_auditor();
  // A compiled frame is no call: it runs one graph, and then any Python at all.
  if (!op && std::string_view(function.name()).rfind("Torch-Compiled Region", 0) == 0) {
    if (auditor) {
      auditor->on_compiled_frame();
    }
    return nullptr;
  }
  const bool is_outermost = observed.inside == Inside::kNothing;
  if (auditor) {
    auditor->on_call(function, op, inputs, is_outermost);
  }
  if (op && (op->is_view || autocast_will_call_again(*op, inputs))) {
    return nullptr;
  }

  auto context = std::make_unique<CallContext>();
  const bool is_opaque = !op || is_composite || !runs_plainly(inputs);
  context->op = op;
  context->is_reported = is_outermost && at::GradMode::is_enabled();
  if (context->is_reported) {
    context->call.op = is_opaque ? nullptr : op;
    context->call.inputs = inputs.vec();
    context->call.draw = !is_opaque && op->draws ? Draw::before(op->handle, inputs) : nullptr;
    context->call.has_foreign_hooks =
        compat::saved_tensors_hooks_depth() != observed.listeners.back().hooks_depth;
  }
  if (op) {
    announce_writes(*op, inputs, context->call);
  }
  observed.inside = is_opaque ? Inside::kOpaqueCall : Inside::kOp;
  context->outer_intent =
      exchange_intent(!is_opaque && op->is_replayable ? Intent::kRead : Intent::kTouch);
  return context;
}

void on_return(const at::RecordFunction& function, at::ObserverContext* untyped) {
  if (untyped == nullptr) {
    CallAuditor* auditor = auditor_of_the_program();
    if (const OpInfo* op = auditor ? describe_op(function) : nullptr;
        op && op->is_view && !op->is_composite) {
      show_new_tensors(op, function.outputs(), *auditor);
    }
    return;
  }
  if (static_cast<CallContext*>(untyped)->thread != &observed) {
    return;
  }
  auto& context = static_cast<CallContext&>(*untyped);
  observed.inside = context.outer;
  exchange_intent(context.outer_intent);
  c10::ArrayRef<c10::IValue> outputs = function.outputs();
  if (context.op) {
    outputs = top_of(outputs, context.op->handle.schema().returns().size());
  }
  if (CallAuditor* auditor = innermost_auditor()) {
    auditor->on_results(outputs);
    if (context.outer == Inside::kNothing) {
      show_new_tensors(context.op, outputs, *auditor);
    }
  }
  const bool shows_results = context.call.op || !context.is_reported;
  const auto device = device_among(shows_results ? outputs : c10::ArrayRef(context.call.inputs));
  if (!context.is_reported && (!device || device->is_cpu())) {
    return;
  }
  with_gil_and_errors_deferred([&] {
    OpCall call = std::move(context.call);
    const auto listener = innermost_listener();
    if (!listener || !device || std::uncaught_exceptions() > 0) {
      return;
    }
    if (!context.is_reported) {
      return listener->on_inner_op(*device);
    }
    call.name = function.name();
    call.outputs = outputs;
    call.device = *device;
    listener->on_op(call);
  });
}

std::unique_ptr<at::ObserverContext> on_range_begun(const at::RecordFunction& range) {
  if (CallAuditor* auditor = innermost_auditor()) {
    auditor->on_range(range.name(), /*begins=*/true);
  }
  return nullptr;
}

void on_range_ended(const at::RecordFunction& range, at::ObserverContext* /*context*/) {
  if (CallAuditor* auditor = innermost_auditor()) {
    auditor->on_range(range.name(), /*begins=*/false);
  }
}

struct UnobservedOp final : at::ObserverContext {
  const Intent outer_intent = exchange_intent(Intent::kTouch);
};

thread_local const at::ObserverContext* outermost_unobserved_op = nullptr;

std::unique_ptr<at::ObserverContext> on_unobserved_call(const at::RecordFunction& function) {
  if (is_observing() || OwnOps::are_running() || function.isAsync()) {
    return nullptr;
  }
  const OpInfo* op = describe_op(function);
  if ((op && op->is_view) || !announce_declared_writes(function, op, inputs_of(function, op)) ||
      outermost_unobserved_op != nullptr) {
    return nullptr;
  }
  auto context = std::make_unique<UnobservedOp>();
  outermost_unobserved_op = context.get();
  return context;
}

void on_unobserved_return(const at::RecordFunction& /*function*/, at::ObserverContext* context) {
  if (context != nullptr && context == outermost_unobserved_op) {
    outermost_unobserved_op = nullptr;
    exchange_intent(static_cast<UnobservedOp*>(context)->outer_intent);
  }
}

struct ObservedNode {
  std::pair<int, const torch::autograd::Node*> which;
  std::weak_ptr<OpListener> listener;
};

thread_local ObservedNode observed_node;

void on_return_in_node(const at::RecordFunction& function, at::ObserverContext* /*context*/) {
  const auto device = OwnOps::are_running() ? std::nullopt : device_among(function.outputs());
  if (device && !device->is_cpu()) {
    with_gil_and_errors_deferred([&] {
      if (const auto listener = observed_node.listener.lock()) {
        listener->on_inner_op(*device);
      }
    });
  }
}

}  // namespace

c10::ArrayRef<c10::IValue> inputs_of(const at::RecordFunction& function, const OpInfo* op) {
  const c10::ArrayRef<c10::IValue> inputs(function.inputs().data(), function.inputs().size());
  return op ? top_of(inputs, op->handle.schema().arguments().size()) : inputs;
}

void with_gil_and_errors_deferred(c10::function_ref<void()> body) {
  const py::gil_scoped_acquire gil;
  const py::error_scope keeps_the_current_exception;  // That of a custom Function that has failed.
  try {
    body();
  } catch (...) {
    observed.error = observed.error ? observed.error : std::current_exception();
  }
}

void start_observing(
    const std::shared_ptr<OpListener>& listener, std::shared_ptr<CallAuditor> auditor) {
  if (observed.listeners.empty()) {
    observed.callback = compat::add_thread_callback(
        at::RecordFunctionCallback(on_call, on_return)
            .needsInputs(true)
            .needsOutputs(true)
            .scopes({at::RecordScope::FUNCTION}));
  }
  if (auditor && observed.auditors++ == 0) {
    watch_function_results(show_function_result);
    observed.range_callback = compat::add_thread_callback(
        at::RecordFunctionCallback(on_range_begun, on_range_ended)
            .scopes({at::RecordScope::USER_SCOPE}));
  }
  observed.listeners.push_back(
      {listener.get(),
       listener,
       compat::saved_tensors_hooks_depth(),
       compat::backward_pass_id(),
       std::move(auditor)});
}

void stop_observing(const OpListener* listener, const CallAuditor* auditor) {
  auto& listeners = observed.listeners;
  const auto last = std::find_if(listeners.rbegin(), listeners.rend(), [&](const auto& entry) {
    return entry.address == listener && entry.auditor.get() == auditor;
  });
  if (last == listeners.rend()) {
    return;  // A region that an exception left open is being closed by another thread.
  }
  const Subscription ended = std::move(*last);
  listeners.erase(std::next(last).base());
  if (auditor && --observed.auditors == 0 && observed.range_callback) {
    at::removeCallback(*observed.range_callback);
  }
  if (listeners.empty() && observed.callback) {
    at::removeCallback(*observed.callback);
  }
}

void observe_this_node(const std::shared_ptr<OpListener>& listener) {
  // Autograd puts the thread's callbacks back as they were when the node has run.
  const std::pair<int, const torch::autograd::Node*> which(
      compat::backward_pass_id(), torch::autograd::get_current_node().get());
  if (std::exchange(observed_node, {which, listener}).which != which) {
    at::addThreadLocalCallback(
        at::RecordFunctionCallback(nullptr, on_return_in_node)
            .needsOutputs(true)
            .scopes({at::RecordScope::FUNCTION}));
  }
}

std::shared_ptr<void> watch_unobserved_ops() {
  static auto* lease = new std::weak_ptr<void>;
  return compat::share_global_callback(
      *lease, at::RecordFunctionCallback(on_unobserved_call, on_unobserved_return));
}

bool listener_gets_saves() {
  return is_observing() && observed.inside == Inside::kNothing &&
         compat::saved_tensors_hooks_depth() == observed.listeners.back().hooks_depth;
}

std::shared_ptr<OpListener> innermost_listener() {
  return observed.listeners.empty() ? nullptr : observed.listeners.back().listener.lock();
}

void rethrow_observer_error() {
  if (observed.error) {
    std::rethrow_exception(std::exchange(observed.error, nullptr));
  }
}

}  // namespace tse::offload
