// return_and_correct_aliasing. Its documentation is in torch_storage_ext/subclass/aliasing.py.
#include <torch/csrc/utils/object_ptr.h>

#include "../aliasing.h"
#include "../storage.h"
#include "../torch_compat.h"
#include "../wrapper.h"
#include "aliasing_plan.h"
#include "attributes.h"
#include "bindings.h"
#include "convert.h"

namespace tse::python {
namespace {

c10::TensorImpl& impl_of(PyObject* tensor) {
  return *THPVariable_Unpack(tensor).unsafeGetTensorImpl();
}

// A list's items, or else the value itself as a list of one.
c10::ArrayRef<PyObject*> as_list(PyObject* const& value) {
  return is_sequence(value) ? items_of(value) : c10::ArrayRef<PyObject*>(value);
}

bool is_tensor_or_list(PyObject* value) {
  const auto is_entry = [](PyObject* item) { return item == Py_None || is_tensor(item); };
  return is_sequence(value) ? std::all_of(items_of(value).begin(), items_of(value).end(), is_entry)
                            : is_tensor(value);
}

// The tensor at the bottom of a stack of wrappers.
PyObject* innermost(PyObject* tensor) {
  for (int depth = 0; depth < kMaxNesting; ++depth) {
    PyObject* payload = payload_of(tensor);
    if (payload == nullptr) {
      break;
    }
    tensor = payload;
  }
  return tensor;
}

// Whether `view` has the type of the tensor inside `base`, as a jagged tensor's values do. Such a
// view aliases the inner tensor already, and must go on doing so.
bool is_unwrapped_view(PyObject* view, PyObject* base) {
  if (Py_TYPE(view) == Py_TYPE(base)) {
    return false;
  }
  if (compat::is_tracing_tensor(view)) {
    return true;
  }
  PyObject* payload = payload_of(base);
  return payload != nullptr && Py_TYPE(payload) == Py_TYPE(view);
}

void correct_view(const Plan& plan, PyObject* view, PyObject* base) {
  auto& view_impl = impl_of(view);
  const auto& base_impl = impl_of(base);
  if (view == base || !is_dataless_subclass(view_impl) || !base_impl.unsafe_storage() ||
      is_unwrapped_view(view, base)) {
    return;
  }
  make_alias(view_impl, base_impl, plan.shares_version);
  // torch resolves a lazy conjugation or negation only if the wrapper shows it.
  if (C10_UNLIKELY(
          plan.negates || base_impl.is_neg() || base_impl.is_conj() ||
          c10::isComplexType(c10::typeMetaToScalarType(view_impl.dtype())))) {
    if (PyObject* payload = payload_of(view)) {
      compat::set_math_bits(
          view_impl,
          view_impl.is_conj() || impl_of(payload).is_conj(),
          view_impl.is_neg() || impl_of(payload).is_neg());
    }
  }
}

// Gives a written argument the layout that the op gave its inner tensors. `result`, which may be
// None, is what the subclass made of the op's result for that argument.
void follow_resize(const Link& link, PyObject* argument, PyObject* result) {
  auto& target = impl_of(argument);
  if (!target.is_python_dispatch() || !stores_its_layout(target)) {
    return;
  }
  if (result == argument || Py_TYPE(result) != Py_TYPE(argument)) {
    // There is no wrapped result to take the layout from. But an out= argument that is still empty
    // has probably been resized, so take the layout from its inner tensor.
    if (link.is_out && target.sym_numel().maybe_as_int() == 0) {
      PyObject* payload = payload_of(argument);
      if (payload != nullptr && impl_of(payload).dtype() == target.dtype()) {
        take_layout(target, impl_of(payload));
      }
    }
    return;
  }
  const auto& source = impl_of(result);
  if (!stores_its_layout(source)) {
    return;
  }
  const LayoutChange change = compare_layouts(target, source);
  // New sizes always mean a resize. Other differences count only for an out= argument, since a
  // subclass may wrap the result of an in-place op with strides of its own choosing.
  const bool follows = change == LayoutChange::kSizes ||
                       (change == LayoutChange::kUnknown && link.is_out) ||
                       (change == LayoutChange::kStrides && link.is_out &&
                        payload_of(result) == payload_of(argument));
  if (follows && (is_dataless_subclass(target) ||
                  is_same_storage(target.unsafe_storage(), source.unsafe_storage()))) {
    take_layout(target, source);
  }
}

// After an in-place view op such as t_, a subclass with data of its own takes the storage and the
// layout of its result. Wrappers have been handled already, by the plan's `relayout`.
void follow_relayout(PyObject* argument, PyObject* result) {
  auto& target = impl_of(argument);
  if (Py_TYPE(result) == Py_TYPE(argument) && target.is_python_dispatch() &&
      !is_dataless_subclass(target) && !is_dataless_subclass(impl_of(result))) {
    swap_storage(target, impl_of(result).unsafe_storage());
    take_layout(target, impl_of(result));
  }
}

// One call of return_and_correct_aliasing. Every object is borrowed from the caller.
class Correction {
 public:
  Correction(const Plan& plan, PyObject* args, PyObject* kwargs, PyObject* out)
      : plan_(plan), args_(items_of(args)), kwargs_(kwargs), out_(out) {}

  // Throws if the call does not fit the schema, so that apply() does not fail halfway.
  void check() const {
    for (const Link& link : plan_.links) {
      PyObject* argument = argument_of(link);
      TORCH_CHECK_TYPE(
          argument == Py_None ? link.optional_argument : is_tensor_or_list(argument),
          op_name(),
          " needs a tensor or a list of tensors for its argument '",
          PyUnicode_AsUTF8(link.name),
          "', but args and kwargs give ",
          Py_TYPE(argument)->tp_name);
      if (link.result >= 0) {
        check_result(link, argument);
      }
    }
  }

  // Returns the corrected `out`, as a new reference.
  PyObject* apply() {
    if (plan_.result_count > 1 && is_sequence(out_)) {
      results_.assign(items_of(out_).begin(), items_of(out_).end());
    } else {
      results_.push_back(out_);
    }
    if (plan_.may_copy) {
      alias_uncopied_results();
    }
    for (const Link& link : plan_.links) {
      PyObject* argument = argument_of(link);
      if (link.writes) {
        apply_write(link, argument);
      } else if (!plan_.may_copy) {
        apply_view(link, argument);
      }
    }
    return pack_results();
  }

 private:
  const char* op_name() const {
    return PyUnicode_AsUTF8(plan_.op_name);
  }

  PyObject* argument_of(const Link& link) const {
    if (link.position < args_.size()) {
      return args_[link.position];
    }
    PyObject* found = kwargs_ == Py_None ? nullptr : PyDict_GetItem(kwargs_, link.name);
    return found == nullptr ? Py_None : found;
  }

  void check_result(const Link& link, PyObject* argument) const {
    PyObject* result = out_;
    if (plan_.result_count > 1) {
      TORCH_CHECK_TYPE(
          is_sequence(out_) && items_of(out_).size() == plan_.result_count,
          op_name(),
          " has ",
          plan_.result_count,
          " results, so out must be a tuple of as many");
      result = items_of(out_)[link.result];
    }
    if (link.writes || (result == Py_None && link.optional_result)) {
      return;  // The argument takes the place of a written result, whatever that is.
    }
    TORCH_CHECK_TYPE(
        is_tensor_or_list(result),
        op_name(),
        " returns a view, so out must hold tensors, not ",
        Py_TYPE(result)->tp_name);
    TORCH_CHECK_VALUE(
        plan_.may_copy || !is_sequence(argument) ||
            as_list(result).size() == as_list(argument).size(),
        op_name(),
        " returns a view of each of ",
        as_list(argument).size(),
        " tensors, but out has ",
        as_list(result).size());
  }

  void apply_view(const Link& link, PyObject* argument) {
    const auto bases = as_list(argument);
    const auto views = as_list(results_[link.result]);
    for (size_t i = 0; i < views.size(); ++i) {
      PyObject* base = views[i] == Py_None ? Py_None : bases[is_sequence(argument) ? i : 0];
      if (base != Py_None) {
        correct_view(plan_, views[i], base);
      }
    }
  }

  void apply_write(const Link& link, PyObject* argument) {
    const auto targets = as_list(argument);
    const auto results =
        link.result < 0 ? c10::ArrayRef<PyObject*>() : as_list(results_[link.result]);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (targets[i] == Py_None) {
        continue;
      }
      PyObject* result = i < results.size() ? results[i] : Py_None;
      if (plan_.relayout == nullptr) {
        follow_resize(link, targets[i], result);
      } else {
        follow_relayout(targets[i], result);
      }
      if (link.bumps_version) {
        record_write(impl_of(targets[i]));
      }
    }
    if (link.result >= 0 && argument != Py_None &&
        !(link.optional_result && results_[link.result] == Py_None)) {
      results_[link.result] = argument;
    }
  }

  // The schema of an op such as reshape cannot say whether it copied. A result is made a view of an
  // argument if their inner tensors share a storage.
  void alias_uncopied_results() {
    for (size_t index = 0; index < results_.size(); ++index) {
      PyObject* const result = results_[index];
      for (size_t i = 0; i < as_list(result).size(); ++i) {
        PyObject* view = as_list(result)[i];
        PyObject* base = is_tensor(view) && is_dataless_subclass(impl_of(view))
                             ? find_base(view, index)
                             : nullptr;
        if (base == nullptr) {
          continue;
        }
        if (PyTuple_Check(result) || !is_rewrapped(view, base)) {
          correct_view(plan_, view, base);
        } else if (view == result) {
          results_[index] = base;
        } else {
          PyList_SetItem(result, i, Py_NewRef(base));
        }
      }
    }
  }

  PyObject* find_base(PyObject* view, size_t index) const {
    PyObject* data = innermost(view);
    if (data == view) {
      return declared_base(view, index);
    }
    const auto& storage = impl_of(data).unsafe_storage();
    const auto search = [&](PyObject* argument) -> PyObject* {
      for (PyObject* candidate : as_list(argument)) {
        if (storage && is_tensor(candidate) &&
            is_same_storage(impl_of(innermost(candidate)).unsafe_storage(), storage)) {
          return candidate;
        }
      }
      return nullptr;
    };
    for (PyObject* argument : args_) {
      if (PyObject* base = search(argument)) {
        return base;
      }
    }
    for (const Link& link : plan_.links) {
      if (PyObject* base = search(argument_of(link))) {
        return base;
      }
    }
    return nullptr;
  }

  // For a wrapper in which no inner tensor was found. The result is taken to be the view that the
  // schema declares, unless a new dtype or device shows that it is a copy.
  PyObject* declared_base(PyObject* view, size_t index) const {
    for (const Link& link : plan_.links) {
      PyObject* base = argument_of(link);
      if (!link.writes && link.result == static_cast<Py_ssize_t>(index) && is_tensor(base) &&
          impl_of(base).dtype() == impl_of(view).dtype() &&
          impl_of(base).device() == impl_of(view).device()) {
        return base;
      }
    }
    return nullptr;
  }

  // Whether the op returned its input, around which the subclass put a second wrapper.
  static bool is_rewrapped(PyObject* view, PyObject* base) {
    const auto& view_impl = impl_of(view);
    const auto& base_impl = impl_of(base);
    return Py_TYPE(view) == Py_TYPE(base) && view_impl.dtype() == base_impl.dtype() &&
           stores_its_layout(view_impl) && stores_its_layout(base_impl) &&
           compare_layouts(base_impl, view_impl) == LayoutChange::kNone &&
           payload_of(view) != nullptr && has_attributes_of(view, base);
  }

  PyObject* pack_results() const {
    if (results_.size() == 1 && (plan_.result_count <= 1 || !is_sequence(out_))) {
      return Py_NewRef(results_[0]);
    }
    if (items_of(out_).equals(results_)) {
      return Py_NewRef(out_);
    }
    THPObjectPtr tuple(checked(PyTuple_New(results_.size())));
    for (size_t i = 0; i < results_.size(); ++i) {
      PyTuple_SET_ITEM(tuple.get(), i, Py_NewRef(results_[i]));
    }
    return PyList_Check(out_) ? PySequence_List(tuple.get()) : tuple.release();
  }

  const Plan& plan_;
  const c10::ArrayRef<PyObject*> args_;
  PyObject* const kwargs_;
  PyObject* const out_;
  c10::SmallVector<PyObject*, 4> results_;
};

PyObject* py_return_and_correct_aliasing(PyObject* const* arguments) {
  PyObject* func = arguments[0];
  PyObject* args = arguments[1];
  PyObject* kwargs = arguments[2];
  PyObject* out = arguments[3];
  const Plan& plan = plan_for(func);
  TORCH_CHECK_TYPE(is_sequence(args), "args must be a tuple, not ", Py_TYPE(args)->tp_name);
  TORCH_CHECK_TYPE(
      kwargs == Py_None || PyDict_Check(kwargs),
      "kwargs must be a dict or None, not ",
      Py_TYPE(kwargs)->tp_name);
  if (plan.links.empty() && !plan.may_copy) {
    return Py_NewRef(out);
  }
  Correction correction(plan, args, kwargs, out);
  correction.check();
  if (C10_UNLIKELY(plan.relayout != nullptr)) {
    Py_DECREF(checked(PyObject_Vectorcall(plan.relayout, arguments, 4, nullptr)));
  }
  return correction.apply();
}

PyObject* py_set_aliasing_planner(PyObject* const* args) {
  set_planner(args[0]);
  Py_RETURN_NONE;
}

}  // namespace

std::vector<FunctionSpec> aliasing_functions() {
  return {
      {"return_and_correct_aliasing",
       {"func", "args", "kwargs", "out"},
       4,
       py_return_and_correct_aliasing},
      {"set_aliasing_planner", {"planner"}, 1, py_set_aliasing_planner},
  };
}

}  // namespace tse::python
