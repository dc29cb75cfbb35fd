// Counts and cuts the references to tensors and storages, through torch's private members.
#pragma once

#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/python_headers.h>

#include "torch_compat.h"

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

}  // namespace tse::compat
