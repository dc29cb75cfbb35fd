// What the storage ops and the wrappers need of torch that differs between its versions, or that is
// a private or protected member of a tensor or a storage. offload/torch/ does the same for
// offloading, and all checks of torch's version are in these two places. Other files still use
// torch's internal headers directly, for example for its Python bindings.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/python_headers.h>
#include <torch/version.h>

#include <cstring>

#define TSE_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace tse::compat {

// Whether one of the storage's references belongs to its Python object. From torch 2.10 that
// object keeps its reference for good. Before, it gives it up when Python lets go of the object,
// and the storage owns the object instead.
inline bool python_object_holds_reference(c10::StorageImpl& storage) {
  auto* slot = storage.pyobj_slot();
#if TSE_TORCH_AT_LEAST(2, 10)
  return slot->load_pyobj() != nullptr;
#else
  return slot->_unchecked_untagged_pyobj() != nullptr && !slot->owns_pyobj();
#endif
}

// Before torch 2.10 a storage's Python object is destroyed with the StorageImpl struct, so a C++
// weak reference would keep that object, and Python's weak references to it, alive.
constexpr bool kWeakReferenceKeepsPythonObject = !TSE_TORCH_AT_LEAST(2, 10);

// The storage's allocation, without the access errors, warnings and copy-on-write side effects.
inline const c10::DataPtr& peek_data_ptr(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks();
}

inline bool is_copy_on_write(const c10::DataPtr& allocation) {
  return c10::impl::cow::is_cow_data_ptr(allocation);
}

// TensorImpl::set_storage_keep_dtype also adopts the storage's device, which turns a CPU wrapper
// into a meta tensor when the storage is a fake tensor's. This changes the storage alone.
inline void replace_storage(c10::TensorImpl& tensor, const c10::Storage& storage) {
  const_cast<c10::Storage&>(tensor.unsafe_storage()) = storage;
}

// From now on, asking the storage for its address throws `message`. Despite the name of torch's
// method, no data is released.
inline void forbid_data_access(c10::StorageImpl& storage, const char* message) {
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

// One bit that lives and dies with the storage. It is an empty message for the error above, which
// torch reads only once access has been forbidden.
inline void mark_storage(c10::StorageImpl& storage) {
  if (auto& message = storage.get_extra_meta().custom_data_ptr_error_msg_; !message) {
    message.emplace();
  }
}

inline bool is_marked(c10::StorageImpl& storage) {
  const auto& message = storage.get_extra_meta().custom_data_ptr_error_msg_;
  return message && message->empty();
}

inline bool data_access_is_forbidden(c10::StorageImpl& storage) {
  return peek_data_ptr(storage).get() == nullptr &&
         storage.get_extra_meta().custom_data_ptr_error_msg_.has_value() && !is_marked(storage);
}

// Names protected members of TensorImpl, so that pointers to them can be formed.
struct TensorImplMembers : c10::TensorImpl {
  using TensorImpl::key_set_;
  using TensorImpl::matches_python_custom;
  using TensorImpl::version_counter_;
};

// Whether the tensor's sizes or strides come from its __torch_dispatch__.
inline bool has_python_sizes(const c10::TensorImpl& tensor) {
  return (tensor.*&TensorImplMembers::matches_python_custom)(
      c10::TensorImpl::SizesStridesPolicy::CustomStrides);
}

// Whether this is a fake or a functional tensor. They have no data, like wrappers, but stand for
// plain tensors, and torch keeps their aliasing right. Both classes name their mode in `_mode_key`.
inline bool is_tracing_tensor(PyObject* tensor) {
  static PyObject* name = PyUnicode_InternFromString("_mode_key");
  return _PyType_Lookup(Py_TYPE(tensor), name) != nullptr;
}

// An inference tensor is one with no version counter and no autograd keys.
inline void set_inference(c10::TensorImpl& tensor, bool inference) {
  auto& keys = tensor.*&TensorImplMembers::key_set_;
  keys = inference ? keys - c10::autograd_dispatch_keyset_with_ADInplaceOrView
                   : keys | c10::getAutogradRelatedKeySetFromBackend(keys.highestBackendKey());
  tensor.*& TensorImplMembers::version_counter_ =
      inference ? c10::VariableVersion(c10::VariableVersion::DISABLED) : c10::VariableVersion(0);
}

// Whether these are one counter. torch keeps the pointer private, and it is the only member.
inline bool is_same_version(const c10::VariableVersion& a, const c10::VariableVersion& b) {
  static_assert(sizeof(a) == sizeof(void*));
  return std::memcmp(&a, &b, sizeof(a)) == 0;
}

inline void set_math_bits(c10::TensorImpl& tensor, bool conjugate, bool negative) {
  tensor._set_conj(conjugate);
  tensor._set_neg(negative);
}

// torch switches off the keys that resolve lazy conjugation and negation while __torch_dispatch__
// runs, so a kernel that makes such a view for its own use computes with the wrong values.
inline c10::impl::ForceDispatchKeyGuard honour_math_bits() {
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ =
      keys.excluded_ -
      c10::DispatchKeySet(
          {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});
  return c10::impl::ForceDispatchKeyGuard(keys);
}

inline bool dispatch_mode_is_set(c10::impl::TorchDispatchModeKey key) {
  return c10::impl::TorchDispatchModeTLS::get_mode(key).has_value();
}

inline bool fake_mode_is_active() {
  return dispatch_mode_is_set(c10::impl::TorchDispatchModeKey::FAKE);
}

// True under make_fx, torch.export and torch.jit.trace. An active mode shows in the thread's
// included keys, so the usual case of no mode costs only one thread-local read.
inline bool graph_is_being_recorded() {
  const auto included = c10::impl::tls_local_dispatch_key_set().included_;
  return included.has(c10::DispatchKey::PreDispatch) || included.has(c10::DispatchKey::Tracer) ||
         (included.has(c10::DispatchKey::Python) &&
          dispatch_mode_is_set(c10::impl::TorchDispatchModeKey::PROXY));
}

// Whether an integer Scalar can hold values of 2**63 and more on its way to Python.
constexpr bool kScalarReachesPythonUnsigned = TSE_TORCH_AT_LEAST(2, 9);

}  // namespace tse::compat
