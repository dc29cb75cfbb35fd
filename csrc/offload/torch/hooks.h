// Puts our code into torch: saved-tensor hooks, the profiler's callbacks, methods and barriers.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/record_function.h>
#include <torch/csrc/PyInterpreter.h>

#include <unordered_set>

#include "offload/base/python_side.h"
#include "torch_compat.h"

namespace tse::compat {

// How many pairs of saved-tensor hooks this thread has set. Only the innermost is called.
inline size_t saved_tensors_hooks_depth() {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.size();
}

// Takes this thread's innermost hooks with that pack hook away, or else its innermost of all.
// Others may lie above them, as checkpointing's do until an exception that passed through it is
// dropped.
inline void remove_saved_tensors_hooks(PyObject* pack_hook) {
  using Hooks = at::SavedTensorDefaultHooks;
  std::vector<decltype(Hooks::pop_hooks())> popped;
  bool is_found = false;
  while (!is_found && saved_tensors_hooks_depth() > 0) {
    popped.push_back(Hooks::pop_hooks());
    is_found = popped.back().first.ptr(getPyInterpreter()) == pack_hook;
  }
  for (size_t i = popped.size(); i-- > 0;) {
    if (i != (is_found ? popped.size() - 1 : 0)) {
      Hooks::push_hooks(std::move(popped[i].first), std::move(popped[i].second));
    }
  }
}

// The pack hook that a save would go to now, if there is one.
inline py::object innermost_pack_hook() {
  const auto& stack = at::SavedTensorDefaultHooks::get_tls_state().stack;
  return py::reinterpret_borrow<py::object>(
      stack.empty() ? Py_None : stack.top().first.ptr(getPyInterpreter()));
}

// torch.compile puts hooks off while it traces.
inline bool saved_tensors_hooks_are_deferred() {
  return at::SavedTensorDefaultHooks::get_tls_state().is_tracing;
}

inline void push_saved_tensors_hooks(py::handle pack_hook, py::handle unpack_hook) {
  py::module_::import("torch._C._autograd")
      .attr("_push_saved_tensors_default_hooks")(pack_hook, unpack_hook);
}

// The callback sees each op and its inputs, on every thread, for as long as anybody holds the
// result. Calls with the same `lease` share one registration.
inline std::shared_ptr<void> share_global_callback(
    std::weak_ptr<void>& lease,
    at::RecordFunctionCallback callback,
    const std::unordered_set<at::RecordScope>& scopes = {at::RecordScope::FUNCTION}) {
  std::shared_ptr<void> held = lease.lock();
  if (!held) {
    callback.needsInputs(true).scopes(scopes);
    lease = held = std::shared_ptr<at::CallbackHandle>(
        new at::CallbackHandle(at::addGlobalCallback(callback)), [](at::CallbackHandle* handle) {
          at::removeCallback(*handle);
          delete handle;
        });
  }
  return held;
}

// Adds a callback to this thread. Nothing if it has it already, as autograd's threads do when the
// caller of backward had. Two of one callback would end in the order that they began, and not nest.
inline std::optional<at::CallbackHandle> add_thread_callback(
    const at::RecordFunctionCallback& callback) {
  for (const auto& entry : at::get_record_function_tls_().sorted_tls_callbacks_) {
    if (entry.callback_.start() == callback.start()) {
      return std::nullopt;
    }
  }
  return at::addThreadLocalCallback(callback);
}

// Makes a native method of one of torch's types call `ours`. Its descriptor stays the same object,
// so Python sees no change. Returns torch's function, or null if it has none with these flags.
inline PyCFunction replace_method(const char* type, const char* name, int flags, PyCFunction ours) {
  const py::object owner = py::module_::import("torch._C").attr(type);
  PyObject* method =
      PyDict_GetItemString(reinterpret_cast<PyTypeObject*>(owner.ptr())->tp_dict, name);
  if (method == nullptr ||
      !(Py_IS_TYPE(method, &PyMethodDescr_Type) || Py_IS_TYPE(method, &PyClassMethodDescr_Type))) {
    return nullptr;
  }
  PyMethodDef*& definition = reinterpret_cast<PyMethodDescrObject*>(method)->d_method;
  if (definition->ml_flags != flags) {
    return nullptr;
  }
  const PyMethodDef* theirs = definition;
  definition = new PyMethodDef{theirs->ml_name, ours, flags, theirs->ml_doc};
  return theirs->ml_meth;
}

// From torch 2.13 a storage can carry one callback. It runs, and is then removed, the first time
// that anybody asks for a writable address. See Note [The write barrier].
#if TSE_TORCH_AT_LEAST(2, 13)
constexpr bool kHasWriteBarrier = true;

// Returns false if the place is taken.
inline bool set_write_barrier(c10::StorageImpl& storage, void (*callback)(c10::StorageImpl*)) {
  if (storage.has_materializer()) {
    return false;
  }
  storage.set_materializer(callback);
  return true;
}

inline bool write_barrier_stands(c10::StorageImpl& storage) {
  return storage.has_materializer() && !is_copy_on_write(peek_data_ptr(storage));
}

inline void clear_write_barrier(c10::StorageImpl& storage) {
  if (write_barrier_stands(storage)) {
    storage.clear_materializer();
  }
}
#else
constexpr bool kHasWriteBarrier = false;

inline bool set_write_barrier(c10::StorageImpl&, void (*)(c10::StorageImpl*)) {
  return false;
}

inline bool write_barrier_stands(c10::StorageImpl&) {
  return false;
}

inline void clear_write_barrier(c10::StorageImpl&) {}
#endif

// No write barrier notices this, unlike `set_data_ptr`.
inline c10::DataPtr exchange_data_ptr(c10::StorageImpl& storage, c10::DataPtr memory) {
  return std::exchange(storage._mutable_data_ptr_no_checks(), std::move(memory));
}

}  // namespace tse::compat
