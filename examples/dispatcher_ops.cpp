// Calls the three storage ops from another C++ extension.
//
// The calls go through torch's dispatcher, so this file needs no header or library of
// torch_storage_ext. `import torch_storage_ext` must have run before the first call.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace example {

template <typename Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

int64_t storage_use_count(const at::Tensor& tensor) {
  static const auto op =
      find_op<int64_t(const at::Tensor&)>("torch_storage_ext::storage_use_count");
  return op.call(tensor);
}

at::Tensor& unsafe_set_storage_(at::Tensor& tensor, const at::Tensor& source) {
  static const auto op = find_op<at::Tensor&(at::Tensor&, const at::Tensor&)>(
      "torch_storage_ext::unsafe_set_storage_");
  return op.call(tensor, source);
}

// The op returns a Scalar, because an `int` in a schema is signed.
uint64_t data_ptr(const at::Tensor& tensor) {
  static const auto op = find_op<at::Scalar(const at::Tensor&)>("torch_storage_ext::data_ptr");
  return op.call(tensor).toUInt64();
}

}  // namespace example
