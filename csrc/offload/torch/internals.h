// The engine's version checks and its uses of torch's internals, beside those in torch_compat.h.
#pragma once

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>

#include <array>
#include <cstring>
#include <unordered_set>

#include "offload/base/python_side.h"
#include "offload/base/streams.h"
#include "torch_compat.h"

#if TSE_TORCH_AT_LEAST(2, 9)
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#endif

namespace tse::compat {

// The Python object of a TensorImpl or a StorageImpl, or null.
template <typename Impl>
PyObject* python_object_of(Impl& impl) {
#if TSE_TORCH_AT_LEAST(2, 10)
  return impl.pyobj_slot()->load_pyobj();
#else
  return impl.pyobj_slot()->_unchecked_untagged_pyobj();
#endif
}

// Whether a TensorImpl or a StorageImpl has just so many references from C++, and its Python object
// so many from Python. That object has a reference of its own while Python holds it. From torch
// 2.10 it keeps that for good, and the C++ side has one to the object in return.
template <typename Impl>
bool is_held_only_by(Impl& impl, size_t from_cpp, size_t from_python = 0) {
  const size_t count = c10::raw::intrusive_ptr::use_count(&impl);
  PyObject* object = python_object_of(impl);
  if (object == nullptr || (!TSE_TORCH_AT_LEAST(2, 10) && from_python == 0)) {
    return count == from_cpp && from_python == 0;
  }
  return count == from_cpp + 1 &&
         size_t(Py_REFCNT(object)) == from_python + TSE_TORCH_AT_LEAST(2, 10);
}

// How many references Python code has to the tensor, which must be alive.
inline size_t python_references(c10::TensorImpl& tensor) {
  PyObject* object = python_object_of(tensor);
#if TSE_TORCH_AT_LEAST(2, 10)
  return object ? Py_REFCNT(object) - (c10::raw::intrusive_ptr::use_count(&tensor) > 1) : 0;
#else
  return object && !tensor.pyobj_slot()->owns_pyobj() ? Py_REFCNT(object) : 0;
#endif
}

inline bool has_python_weak_references(c10::TensorImpl& tensor) {
  PyObject* object = python_object_of(tensor);
  const auto offset = object == nullptr ? 0 : Py_TYPE(object)->tp_weaklistoffset;
  return offset != 0 && *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset);
}

// How a view came from its base: once for each mode of differentiation, unless the two share it.
inline c10::SmallVector<const torch::autograd::ViewInfo*, 2> view_infos(const at::Tensor& tensor) {
  c10::SmallVector<const torch::autograd::ViewInfo*, 2> infos;
  const auto* view = torch::autograd::impl::get_view_autograd_meta(tensor);
  if (view != nullptr && view->has_bw_view()) {
    infos.push_back(&view->get_backward_view());
  }
  if (view != nullptr && view->has_fw_view() && !view->shared_view_info()) {
    infos.push_back(&view->get_forward_view());
  }
  return infos;
}

// A view of a subclass, of another dtype or from compiled code has functions that make it again,
// and they hold tensors that cannot be counted. This turns such a view into a tensor with the same
// history and no base. Returns whether it did.
inline bool cut_from_hidden_bases(const at::Tensor& tensor) {
  const auto infos = view_infos(tensor);
  if (std::none_of(infos.begin(), infos.end(), [](auto* info) { return info->has_view_fn(); })) {
    return false;
  }
  auto& meta = *torch::autograd::impl::get_autograd_meta(tensor);
  meta.requires_grad_ = !tensor.grad_fn() && tensor.requires_grad();
  meta.is_view_ = false;
  std::vector<std::tuple<
      at::Tensor,
      std::unique_ptr<torch::autograd::ViewFunc>,
      std::function<at::Tensor(const at::Tensor&)>>>
      cut;
  for (const auto* info : infos) {
    auto& fields = const_cast<torch::autograd::ViewInfo&>(*info);
    cut.emplace_back(
        std::move(fields.base_),
        std::move(fields.view_fn_),
        std::exchange(fields.rev_view_fn_, nullptr));
  }
  return true;
}

inline size_t weak_reference_count(const c10::Storage& storage) {
  // Strong references count as one weak one together, and this call makes another.
  return storage.getWeakStorageImpl().weak_use_count() - 2;
}

// No write barrier notices this, unlike `set_data_ptr`.
inline c10::DataPtr exchange_data_ptr(c10::StorageImpl& storage, c10::DataPtr memory) {
  return std::exchange(storage._mutable_data_ptr_no_checks(), std::move(memory));
}

// An autograd node, by the thread that made it and its number on that thread.
using NodeKey = std::pair<uint64_t, uint64_t>;

inline NodeKey key_of(const torch::autograd::Node& node) {
  return {node.thread_id(), node.sequence_nr()};
}

inline NodeKey next_node() {
  return {at::RecordFunction::currentThreadId(), at::sequence_number::peek()};
}

// A node is made just before it saves its tensors.
inline NodeKey newest_node() {
  return {at::RecordFunction::currentThreadId(), at::sequence_number::peek() - 1};
}

// Whether the node is one that torch generates from its derivative formulas.
inline bool is_built_in(const torch::autograd::Node& node) {
  return std::strstr(typeid(node).name(), "generated") != nullptr;
}

// 0 unless the node's input is a plain dense gradient on the device.
inline size_t gradient_bytes(const torch::autograd::Node& node, size_t input, c10::Device device) {
  const auto& layout = node.input_metadata(input);
  if (layout.was_default_constructed() || layout.device() != device ||
      layout.layout() != at::kStrided || layout.is_nested_tensor() || layout.is_tensor_subclass()) {
    return 0;
  }
  size_t nbytes = layout.dtype().itemsize();
  for (const c10::SymInt& length : layout.shape_as_dim_vector()) {
    nbytes *= size_t(length.maybe_as_int().value_or(0));
  }
  return nbytes;
}

// The bytes of the plain dense gradients on the device that the running node is going to make.
inline size_t coming_gradient_bytes(c10::Device device) {
  size_t nbytes = 0;
  const auto node = torch::autograd::get_current_node();
  for (size_t index = 0; node && index < node->num_outputs(); ++index) {
    const auto& edge = node->next_edge(index);
    if (edge.is_valid() && node->task_should_compute_output(index)) {
      nbytes += gradient_bytes(*edge.function, edge.input_nr, device);
    }
  }
  return nbytes;
}

// Null for no node. The text lives as long as the process, and equal names have one address.
inline const char* lasting_name(const torch::autograd::Node* node) {
  static auto* names = new std::unordered_set<std::string>;
  static auto* built_in = new std::unordered_map<const std::type_info*, const char*>;
  if (node == nullptr) {
    return nullptr;
  }
  if (const auto known = built_in->find(&typeid(*node)); known != built_in->end()) {
    return known->second;
  }
  const char* name = names->insert(node->name()).first->c_str();
  if (is_built_in(*node)) {  // All Python functions share one type.
    built_in->emplace(&typeid(*node), name);
  }
  return name;
}

// Whether the node is a Python Function's that is saving its tensors right now. torch reserves room
// for exactly those, and then adds them one by one.
template <typename NodePointer>
bool function_is_saving(const NodePointer& node) {
  const auto object = py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node));
  if (!object || !THPFunction_Check(object.ptr())) {
    return false;
  }
  const auto& function = *reinterpret_cast<THPFunction*>(object.ptr());
  return !function.has_freed_buffers &&
         function.saved_variables.size() < function.saved_variables.capacity();
}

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

// -1 outside a backward pass.
inline int backward_pass_id() {
  return torch::autograd::get_current_graph_task_id();
}

// Whether the innermost Python function of this thread has that name.
inline bool caller_is_named(const char* name) {
  PyFrameObject* frame = PyEval_GetFrame();
  if (frame == nullptr) {
    return false;
  }
  PyCodeObject* code = PyFrame_GetCode(frame);
  const bool matches = PyUnicode_CompareWithASCIIString(code->co_name, name) == 0;
  Py_DECREF(code);
  return matches;
}

inline bool caller_is_in_module(const char* name) {
  static PyObject* key = PyUnicode_InternFromString("__name__");
  PyObject* globals = PyEval_GetGlobals();
  PyObject* module = globals == nullptr ? nullptr : PyDict_GetItem(globals, key);
  return module != nullptr && PyUnicode_Check(module) &&
         PyUnicode_CompareWithASCIIString(module, name) == 0;
}

// Whether autograd itself is the caller, with no hook or custom backward of the user's between. Its
// device threads have no Python frame, and the thread that called backward has only that call's.
inline bool autograd_is_the_caller() {
  return PyEval_GetFrame() == nullptr || caller_is_named("_engine_run_backward");
}

// Whether the caller is `torch.utils.checkpoint`, saving or fetching the inputs of a region.
inline bool checkpoint_is_the_caller() {
  return caller_is_in_module("torch.utils.checkpoint");
}

// As a region's hooks are taken down: what its function has returned, or None, and how many
// references to that are the caller's and this pair's.
inline std::pair<py::object, size_t> result_of_checkpoint() {
  const py::handle generator(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  const py::object caller = generator ? generator.attr("f_back") : py::object(py::none());
  const py::object locals = py::getattr(caller, "f_locals", py::dict());
  // The second is the name in torch.distributed's composable `checkpoint`.
  const char* name = locals.contains("ret") ? "ret" : "output";
  // Before Python 3.13, a frame's locals are a copy.
  return {locals.attr("get")(name), 2 + PyDict_CheckExact(locals.ptr())};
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

// Whether the node that is saving the tensor is the one that made it. A pack hook is not told.
inline bool is_saved_by_its_maker(const at::Tensor& tensor) {
  const auto& maker = tensor.grad_fn();
  if (!maker) {
    return false;
  }
  if (!is_built_in(*maker) && function_is_saving(maker)) {
    return true;
  }
  // A view whose base has been written to gets its new node after the op that reads it does.
  const auto leads_to_the_newest = [](const torch::autograd::Edge& edge) {
    return edge.function && key_of(*edge.function) == newest_node();
  };
  const auto& edges = maker->next_edges();
  if (key_of(*maker) != newest_node() &&
      std::none_of(edges.begin(), edges.end(), leads_to_the_newest)) {
    return false;
  }
  // The newest node is the saver, with two exceptions. Checkpointing saves a region's inputs with
  // no node. A Function's forward may have made nodes, though a view that it wrote to gets one too.
  const bool is_region_input = checkpoint_is_the_caller() && !caller_is_named("backward");
  return !is_region_input && (tensor.is_view() || !caller_is_in_module("torch.autograd.function"));
}

#if TSE_TORCH_AT_LEAST(2, 16)
constexpr auto kTimedEvent = c10::EventFlag::TIMING;
#else
constexpr auto kTimedEvent = c10::EventFlag::BACKEND_DEFAULT;
#endif

// torch's pinned allocator keeps what is freed. Before torch 2.9 it cannot be asked not to.
inline void empty_pinned_cache([[maybe_unused]] c10::DeviceType type) {
#if TSE_TORCH_AT_LEAST(2, 9)
  if (auto* allocator = at::getHostAllocator(type)) {
    allocator->empty_cache();
  }
#endif
}

// Nothing before torch 2.9, and for an allocator that keeps no statistics in torch's own form.
inline std::optional<offload::AllocatorCounts> allocator_counts(
    [[maybe_unused]] c10::Device device) {
#if TSE_TORCH_AT_LEAST(2, 9)
  if (auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()))) {
    const auto stats = allocator->getDeviceStats(device.index());
    const auto& all = stats.allocated_bytes[0];
    return offload::AllocatorCounts{
        all.current,
        all.peak,
        all.allocated,
        stats.reserved_bytes[0].current,
        stats.inactive_split_bytes[0].current,
        stats.num_ooms,
        stats.allocation[0].allocated};
  }
#endif
  return std::nullopt;
}

// Whether the device's current stream is recording a graph, in place of running its work.
inline bool is_capturing(c10::Device device) {
#if TSE_TORCH_AT_LEAST(2, 13)
  return !device.is_cpu() && offload::current_stream(device).is_capturing();
#else
  return device.is_cuda() &&
         py::module_::import("torch._C").attr("_cuda_isCurrentStreamCapturing")().cast<bool>();
#endif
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

// How float32 products, convolutions and recurrent layers may be rounded, as one number.
inline size_t float32_precisions() {
  size_t all = 0;
#if TSE_TORCH_AT_LEAST(2, 13)
  for (const auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
    for (const auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
      all = all * 8 + size_t(at::globalContext().float32Precision(backend, op));
    }
  }
#elif TSE_TORCH_AT_LEAST(2, 9)
  // The C++ form of this getter differs between these versions, and the older getters may throw.
  const py::object get = py::module_::import("torch._C").attr("_get_fp32_precision_getter");
  for (const char* backend : {"cuda", "mkldnn"}) {
    for (const char* op : {"matmul", "conv", "rnn"}) {
      all = all * 31 + size_t(py::hash(get(backend, op)));
    }
  }
#else
  all = 2 * size_t(at::globalContext().float32MatmulPrecision()) +
        at::globalContext().allowTF32CuDNN();
#endif
  return all;
}

// Whether this thread is in the kernel of an ATen op.
inline bool is_inside_a_kernel() {
  return c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
}

}  // namespace tse::compat
