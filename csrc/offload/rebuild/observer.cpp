#include "observer.h"

#include "offload/base/raw_tensors.h"
#include "python/finalizer.h"

namespace tse::offload {
namespace {

enum class Inside { kNothing, kOp, kOpaqueCall };

struct Subscription {
  const OpListener* address;
  std::weak_ptr<OpListener> listener;
  size_t hooks_depth;  // With the listener's own saved-tensor hooks on top.
};

struct ObservedThread {
  std::vector<Subscription> listeners;
  at::CallbackHandle callback = 0;
  Inside inside = Inside::kNothing;
  std::exception_ptr error;
};

// Threads that inherit the callback, such as autograd's, have no listener here.
thread_local ObservedThread observed;

struct CallContext final : at::ObserverContext {
  OpCall call;
  ObservedThread* thread = &observed;
};

// torch only logs an exception from a callback, so it waits for `rethrow_observer_error`.
template <typename Body>
void with_gil_and_errors_deferred(Body body) {
  const py::gil_scoped_acquire gil;
  const py::error_scope keeps_the_current_exception;  // That of a custom Function that has failed.
  try {
    body();
  } catch (...) {
    observed.error = observed.error ? observed.error : std::current_exception();
  }
}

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

std::unique_ptr<at::ObserverContext> on_call(const at::RecordFunction& function) {
  if (observed.inside == Inside::kOp || observed.listeners.empty() || OwnOps::are_running() ||
      compat::backward_pass_id() >= 0 || function.isAsync()) {
    return nullptr;
  }
  const OpInfo* op = describe_op(function);
  // Autograd announces `aten::detach` a second time, under a name that would count as opaque.
  if (op ? op->is_view || (op->is_composite && op->written_arguments.empty())
         : std::string_view(function.name()) == "detach") {
    return nullptr;
  }
  c10::ArrayRef<c10::IValue> inputs(function.inputs().data(), function.inputs().size());
  if (op) {
    inputs = top_of(inputs, op->handle.schema().arguments().size());
  }
  const bool is_outermost = observed.inside == Inside::kNothing && at::GradMode::is_enabled();
  if (op && is_outermost && autocast_will_call_again(*op, inputs)) {
    return nullptr;
  }

  auto context = is_outermost ? std::make_unique<CallContext>() : nullptr;
  const bool is_opaque = !op || (is_outermost && (op->is_composite || !runs_plainly(inputs)));
  const bool updates_statistics =
      op && op->training_argument && inputs[*op->training_argument].toBool();
  if (op && (updates_statistics || !op->written_arguments.empty())) {
    with_gil_and_errors_deferred([&] {
      if (updates_statistics) {
        announce_write(inputs[*op->training_argument - 2]);
        announce_write(inputs[*op->training_argument - 1]);
      }
      for (const size_t index : op->written_arguments) {
        auto overwritten = announce_write(inputs[index]);
        if (context && !is_opaque && op->is_in_place) {
          context->call.overwritten = std::move(overwritten);
        }
      }
    });
  }
  if (context) {
    context->call.op = is_opaque ? nullptr : op;
    context->call.inputs = inputs.vec();
    context->call.has_foreign_hooks =
        compat::saved_tensors_hooks_depth() != observed.listeners.back().hooks_depth;
    observed.inside = is_opaque ? Inside::kOpaqueCall : Inside::kOp;
    exchange_intent(!is_opaque && op->is_replayable ? Intent::kRead : Intent::kTouch);
  }
  return context;
}

void on_return(const at::RecordFunction& function, at::ObserverContext* untyped) {
  if (untyped == nullptr) {
    return;
  }
  auto& context = static_cast<CallContext&>(*untyped);
  if (context.thread != &observed) {
    return;
  }
  observed.inside = Inside::kNothing;
  exchange_intent(Intent::kWrite);
  with_gil_and_errors_deferred([&] {
    OpCall call = std::move(context.call);
    call.name = function.name();
    call.outputs = function.outputs();
    if (call.op) {
      call.outputs = top_of(call.outputs, call.op->handle.schema().returns().size());
    }
    std::optional<c10::Device> device;
    for_each_tensor(
        call.op ? call.outputs : c10::ArrayRef(call.inputs), [&](const at::Tensor& tensor) {
          device = device && !device->is_cpu() ? device : tensor.device();
        });
    const auto listener =
        observed.listeners.empty() ? nullptr : observed.listeners.back().listener.lock();
    if (listener && device && std::uncaught_exceptions() == 0) {
      call.device = *device;
      listener->on_op(call);
    }
  });
}

}  // namespace

void start_observing(const std::shared_ptr<OpListener>& listener) {
  if (observed.listeners.empty()) {
    observed.callback = at::addThreadLocalCallback(
        at::RecordFunctionCallback(on_call, on_return)
            .needsInputs(true)
            .needsOutputs(true)
            .scopes({at::RecordScope::FUNCTION}));
  }
  observed.listeners.push_back({listener.get(), listener, compat::saved_tensors_hooks_depth()});
  begin_tracking();
}

void stop_observing(const OpListener* listener) {
  auto& listeners = observed.listeners;
  const auto last = std::find_if(listeners.rbegin(), listeners.rend(), [&](const auto& entry) {
    return entry.address == listener;
  });
  listeners.erase(std::next(last).base());
  if (listeners.empty()) {
    at::removeCallback(observed.callback);
  }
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
