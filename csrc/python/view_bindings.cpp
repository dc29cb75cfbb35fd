// What autograd knows about a wrapper and the tensors that share its memory.
// torch_storage_ext/_C.pyi describes each function, and subclass/_views.py uses them.
//
// Note [One version for a wrapper and its inner tensors]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// Autograd notices a write to a saved tensor by its version counter. It may have saved the wrapper,
// or an inner tensor: a compiled graph saves those, and so does an op on the result of decode().
// The write may come through either too. So a WrapperTensor's inner tensors use its counter. An op
// on the wrapper still counts once, because the ops inside __torch_dispatch__ bump no version.
#include <c10/core/InferenceMode.h>
#include <c10/core/SafePyObject.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/utils/object_ptr.h>
#include <torch/csrc/utils/pybind.h>

#include "../aliasing.h"
#include "../torch_compat.h"
#include "bindings.h"
#include "convert.h"

namespace tse::python {
namespace {

using torch::autograd::CreationMeta;

// Makes a view again from a new base, by calling Python. Autograd does so from any thread.
// torch.compile does so on fake tensors, after it has replaced the numbers by symbols.
class PythonViewFunction : public torch::autograd::ViewFunc {
 public:
  PythonViewFunction(PyObject* function, std::vector<c10::SymInt> numbers)
      : function_(std::make_shared<c10::SafePyObject>(Py_NewRef(function), getPyInterpreter())),
        numbers_(std::move(numbers)) {}

  at::Tensor operator()(const at::Tensor& base) const override {
    const py::gil_scoped_acquire gil;
    const py::object argument = py::cast(base);
    const py::object numbers = py::cast(numbers_);
    THPObjectPtr view(checked(PyObject_CallFunctionObjArgs(
        function_->ptr(getPyInterpreter()), argument.ptr(), numbers.ptr(), nullptr)));
    to_tensor(view.get(), "the result of replay");
    return THPVariable_Unpack(view.get());
  }

  std::vector<c10::SymInt> get_symints() const override {
    return numbers_;
  }

  size_t num_symints() const override {
    return numbers_.size();
  }

  std::unique_ptr<ViewFunc> clone_and_set(
      std::optional<std::vector<c10::SymInt>> numbers,
      std::optional<std::vector<at::Tensor>>) const override {
    auto clone = std::make_unique<PythonViewFunction>(*this);
    if (numbers) {
      clone->numbers_ = std::move(*numbers);
    }
    return clone;
  }

 private:
  std::shared_ptr<c10::SafePyObject> function_;
  std::vector<c10::SymInt> numbers_;
};

at::Tensor refuse_to_invert(const at::Tensor&) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "a view into or out of a wrapper has no inverse");
}

// What decides whether autograd lets a view of `source` be written to.
CreationMeta circumstances_of_view(const at::Tensor& source) {
  // torch refuses a recorded write to any view that was made under no_grad. If the source needs no
  // gradient, no history went unrecorded, so we allow it: a weight is often wrapped under no_grad.
  const bool lost_history = !c10::GradMode::is_enabled() && source.requires_grad();
  const CreationMeta own = c10::InferenceMode::is_enabled() ? CreationMeta::INFERENCE_MODE
                           : lost_history                   ? CreationMeta::NO_GRAD_MODE
                                                            : CreationMeta::DEFAULT;
  const auto* parent = torch::autograd::impl::get_view_autograd_meta(source);
  return parent != nullptr && parent->has_bw_view()
             ? torch::autograd::propagate_creation_meta(parent->get_creation_meta(), own)
             : own;
}

// The sizes and strides of `view`, and then its offset from that of `root`.
std::vector<c10::SymInt> window_of(const at::Tensor& view, const at::Tensor& root) {
  std::vector<c10::SymInt> numbers(view.sym_sizes().begin(), view.sym_sizes().end());
  numbers.insert(numbers.end(), view.sym_strides().begin(), view.sym_strides().end());
  numbers.push_back(view.sym_storage_offset() - root.sym_storage_offset());
  return numbers;
}

bool have_same_elements(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

PyObject* py_make_view(PyObject* const* args) {
  auto& view_impl = to_tensor(args[0], "view");
  const auto& source_impl = to_tensor(args[1], "source");
  const bool has_root = args[3] != Py_None;
  TORCH_CHECK_TYPE(PyCallable_Check(args[2]), "replay must be callable");
  TORCH_CHECK_VALUE(
      &view_impl != &source_impl && !(has_root && &view_impl == &to_tensor(args[3], "root")),
      "a tensor cannot be a view of itself");
  const at::Tensor& view = THPVariable_Unpack(args[0]);
  const at::Tensor& source = THPVariable_Unpack(args[1]);
  const bool is_window = has_root && have_same_elements(view, THPVariable_Unpack(args[3]));
  const at::Tensor& base = is_window ? THPVariable_Unpack(args[3]) : source;
  auto replay = std::make_unique<PythonViewFunction>(
      args[2], is_window ? window_of(view, base) : std::vector<c10::SymInt>());
  const torch::autograd::Edge history(view.grad_fn(), view.output_nr());
  // This drops a tangent too. A view that has none takes its base's, through `replay`.
  view_impl.set_autograd_meta(nullptr);
  follow_version(view_impl, source_impl);
  torch::autograd::as_view(
      base,
      view,
      /*is_bw_differentiable=*/true,
      /*is_fw_differentiable=*/true,
      std::move(replay),
      refuse_to_invert,
      circumstances_of_view(source));
  if (history.is_valid()) {
    torch::autograd::impl::set_gradient_edge(view, history);
  }
  Py_RETURN_NONE;
}

// Null unless the tensor is a view that autograd makes again by one function, for both modes.
torch::autograd::ViewInfo* replayed_view_info(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_view_autograd_meta(tensor);
  const bool is_replayed = meta != nullptr && meta->has_bw_view() &&
                           meta->get_backward_view().has_view_fn() &&
                           (meta->shared_view_info() || !meta->has_fw_view());
  return is_replayed ? const_cast<torch::autograd::ViewInfo*>(&meta->get_backward_view()) : nullptr;
}

PyObject* py_has_long_replay(PyObject* const* args) {
  constexpr size_t kMaxNumbers = 48;  // A slice has three.
  const auto* info = is_tensor(args[0]) ? replayed_view_info(THPVariable_Unpack(args[0])) : nullptr;
  return PyBool_FromLong(info != nullptr && info->view_fn().num_symints() > kMaxNumbers);
}

PyObject* py_replay_from_root(PyObject* const* args) {
  to_tensor(args[0], "view");
  TORCH_CHECK_TYPE(PyCallable_Check(args[1]), "replay must be callable");
  const at::Tensor& view = THPVariable_Unpack(args[0]);
  auto* info = replayed_view_info(view);
  TORCH_CHECK_VALUE(info != nullptr, "autograd does not replay this tensor");
  info->view_fn_ = std::make_unique<PythonViewFunction>(args[1], window_of(view, info->base_));
  info->rev_view_fn_ = refuse_to_invert;
  Py_RETURN_NONE;
}

PyObject* py_views_are_tracked(PyObject* const*) {
  return PyBool_FromLong(
      !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView));
}

// Only DLPack 1.0 and later has flags. This is the start of its `DLManagedTensorVersioned`, which
// the headers of an older torch lack.
PyObject* py_mark_as_read_only_copy(PyObject* const* args) {
  struct Versioned {
    uint32_t major, minor;
    void *context, *deleter;
    uint64_t flags;
  };
  constexpr uint64_t kReadOnly = 1, kIsCopied = 2;
  if (constexpr auto kName = "dltensor_versioned"; PyCapsule_IsValid(args[0], kName)) {
    static_cast<Versioned*>(PyCapsule_GetPointer(args[0], kName))->flags |= kReadOnly | kIsCopied;
  }
  Py_RETURN_NONE;
}

PyObject* py_follow_version(PyObject* const* args) {
  follow_version(to_tensor(args[0], "tensor"), to_tensor(args[1], "source"));
  Py_RETURN_NONE;
}

// A second tensor object for the same elements, with the given counter.
PyObject* handle_with_version(const c10::TensorImpl& tensor, const c10::VariableVersion& version) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
  return checked(THPVariable_Wrap(
      at::Tensor(tensor.shallow_copy_and_detach(version, /*allow_tensor_metadata_change=*/true))));
}

void lend_version(PyObject* wrapper, const c10::VariableVersion& version) {
  static PyObject* declaration = PyUnicode_InternFromString("inner_names");
  PyObject* names = _PyType_Lookup(Py_TYPE(wrapper), declaration);
  if (names == nullptr || !PyTuple_Check(names)) {
    return;
  }
  THPObjectPtr attributes(checked(PyObject_GenericGetDict(wrapper, nullptr)));
  for (PyObject* name : items_of(names)) {
    PyObject* inner = PyDict_GetItem(attributes.get(), name);
    if (inner == nullptr || !is_tensor(inner)) {
      continue;
    }
    auto& impl = to_tensor(inner, "inner");
    const bool is_plain = Py_TYPE(inner) == reinterpret_cast<PyTypeObject*>(THPVariableClass);
    if (compat::is_same_version(impl.version_counter(), version) ||
        !impl.version_counter().enabled() || impl.requires_grad() ||
        (!is_plain && compat::is_tracing_tensor(inner))) {
      continue;
    }
    // Whoever else holds the tensor relies on the counter that it has.
    if (Py_REFCNT(inner) == 1 && THPVariable_Unpack(inner).use_count() == 1) {
      impl.set_version_counter(version);
      if (!is_plain) {
        lend_version(inner, version);
      }
    } else if (is_plain) {
      THPObjectPtr handle(handle_with_version(impl, version));
      if (PyDict_SetItem(attributes.get(), name, handle.get()) < 0) {
        throw_python_error();
      }
    }
  }
}

PyObject* py_lend_version(PyObject* const* args) {
  for (PyObject* value : is_sequence(args[0]) ? items_of(args[0]) : c10::ArrayRef(args[0])) {
    if (is_tensor(value)) {
      const auto& impl = to_tensor(value, "value");
      if (impl.is_python_dispatch() && impl.version_counter().enabled()) {
        lend_version(value, impl.version_counter());
      }
    }
  }
  return Py_NewRef(args[0]);
}

}  // namespace

std::vector<FunctionSpec> view_functions() {
  return {
      {"make_view", {"view", "source", "replay", "root"}, 4, py_make_view},
      {"has_long_replay", {"value"}, 1, py_has_long_replay},
      {"replay_from_root", {"view", "replay"}, 2, py_replay_from_root},
      {"views_are_tracked", {}, 0, py_views_are_tracked},
      {"mark_as_read_only_copy", {"capsule"}, 1, py_mark_as_read_only_copy},
      {"follow_version", {"tensor", "source"}, 2, py_follow_version},
      {"lend_version", {"value"}, 1, py_lend_version},
  };
}

}  // namespace tse::python
