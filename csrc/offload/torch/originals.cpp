#include "originals.h"

#include <torch/csrc/autograd/python_variable.h>

#include "callers.h"
#include "function_contexts.h"
#include "offload/base/python_calls.h"

namespace tse::offload {
namespace {

// One call of a wrapped reader.
class Reading {
 public:
  Reading() : outer_(std::exchange(innermost_, this)) {}
  ~Reading() {
    innermost_ = outer_;
  }

  // Null if Python code stands between the reader and our hook. That is another unpack hook, and
  // what it gets from us is not what it returns.
  static Reading* direct() {
    return innermost_ && innermost_->frame_ == PyEval_GetFrame() ? innermost_ : nullptr;
  }

  // Takes the reader's result, which is a tensor or a tuple of tensors and Nones, or null.
  PyObject* with_originals(PyObject* result) const {
    if (result == nullptr || originals.empty()) {
      return result;
    }
    const auto read = py::reinterpret_steal<py::object>(result);
    const bool is_tuple = PyTuple_Check(result);
    py::list items(is_tuple ? read : py::make_tuple(read));
    if (originals.size() +
            std::count_if(
                items.begin(), items.end(), [](py::handle item) { return item.is_none(); }) !=
        items.size()) {
      return Py_NewRef(result);
    }
    auto original = originals.begin();
    for (size_t i = 0; i < items.size(); ++i) {
      if (!items[i].is_none() && (original++)->defined()) {
        items[i] = py::cast(original[-1]);
      }
    }
    return (is_tuple ? py::object(py::tuple(items)) : py::object(items[0])).release().ptr();
  }

  // One for each call of our hook, and undefined where autograd's own tensor is the right one.
  c10::SmallVector<at::Tensor, 4> originals;

 private:
  static inline thread_local Reading* innermost_ = nullptr;
  Reading* const outer_;
  const PyFrameObject* const frame_ = PyEval_GetFrame();
};

PyObject* get_with_originals(PyObject* self, void* closure) {
  HANDLE_TH_ERRORS
  const auto& wrapped = *static_cast<const PyGetSetDef*>(closure);
  const Reading reading;
  return reading.with_originals(wrapped.get(self, wrapped.closure));
  END_HANDLE_TH_ERRORS
}

// The descriptor stays the same object, so nothing changes for Python but what it returns.
void wrap_attribute(py::handle attribute) {
  if (Py_IS_TYPE(attribute.ptr(), &PyGetSetDescr_Type)) {
    PyGetSetDef*& definition = reinterpret_cast<PyGetSetDescrObject*>(attribute.ptr())->d_getset;
    definition =
        new PyGetSetDef{definition->name, get_with_originals, nullptr, definition->doc, definition};
  }
}

// A built-in formula is no Python reader, but it passes a subclass on to its __torch_dispatch__.
// Autograd gives it a detached tensor. This stands in for the subclass while autograd does that,
// and adds the attributes that the subclass's own `detach` leaves out.
class DetachesWithAttributes final : public c10::TensorImpl {
 public:
  explicit DetachesWithAttributes(at::Tensor original)
      : TensorImpl(
            c10::DispatchKeySet(c10::DispatchKey::CPU), original.dtype(), c10::Device(c10::kCPU)),
        original_(std::move(original)) {
    set_version_counter(original_.unsafeGetTensorImpl()->version_counter());
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(
      const c10::VariableVersion& version, bool may_change) const override {
    const at::Tensor detached(
        original_.unsafeGetTensorImpl()->shallow_copy_and_detach(version, may_change));
    const py::gil_scoped_acquire gil;
    const auto attributes = [](const at::Tensor& tensor) {
      return py::getattr(py::cast(tensor), "__dict__", py::dict());
    };
    if (PyDict_Merge(attributes(detached).ptr(), attributes(original_).ptr(), /*override=*/0) < 0) {
      throw py::error_already_set();
    }
    return detached.getIntrusivePtr();
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(
      c10::VariableVersion&& version, bool may_change) const override {
    return shallow_copy_and_detach(std::as_const(version), may_change);
  }

 private:
  const at::Tensor original_;
};

}  // namespace

void wrap_readers_of_saved_tensors() {
  static bool are_wrapped = false;
  if (are_wrapped) {
    return;
  }
  const py::object native = py::module_::import("torch._C");
  if (std::exchange(are_wrapped, true)) {  // The import may have let another thread in.
    return;
  }
  watch_function_contexts();
  wrap_attribute(native.attr("_FunctionBase").attr("saved_tensors"));
  wrap_attribute(native.attr("_FunctionBase").attr("saved_variables"));
  for (const auto& [node_name, node] : py::dict(native.attr("_functions").attr("__dict__"))) {
    if (!PyType_Check(node.ptr())) {
      continue;
    }
    // Only the attributes that are tensors have a raw twin.
    const auto attributes =
        py::reinterpret_borrow<py::dict>(reinterpret_cast<PyTypeObject*>(node.ptr())->tp_dict);
    for (const auto& [name, attribute] : attributes) {
      if (const auto text = name.cast<std::string>(); text.rfind("_raw_saved_", 0) == 0) {
        wrap_attribute(py::getattr(node, text.c_str() + std::strlen("_raw"), py::none()));
      }
    }
  }
  const py::object saved_tensor = native.attr("_autograd").attr("SavedTensor");
  if (py::hasattr(saved_tensor, "unpack")) {
    saved_tensor.attr("unpack") =
        make_method([unpack = py::object(saved_tensor.attr("unpack"))](auto arguments) {
          const Reading reading;
          return call_checked(reading.with_originals(
              PyObject_Vectorcall(unpack.ptr(), arguments.data(), arguments.size(), nullptr)));
        });
  }
}

at::Tensor hand_back(at::Tensor tensor, bool is_original) {
  if (auto* reading = Reading::direct()) {
    reading->originals.push_back(is_original ? tensor : at::Tensor());
  } else if (
      is_original && tensor.key_set().has(c10::DispatchKey::Python) && tensor.requires_grad() &&
      torch::autograd::get_current_node() && compat::autograd_is_the_caller()) {
    return at::detail::make_tensor<DetachesWithAttributes>(std::move(tensor));
  }
  return tensor;
}

}  // namespace tse::offload
