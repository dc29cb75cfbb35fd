// The dispatcher front end: torch.ops.torch_storage_ext.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "storage.h"
#include "storage_lock.h"
#include "torch_compat.h"

namespace tse {
namespace {

// See Note [Storage ops stay out of graphs]. Dynamo learns an op's result by running it under the
// fake mode, so refusing there is what breaks the graph.
void check_op_is_eager(const char* op) {
  if (compat::fake_mode_is_active() || compat::graph_is_being_recorded()) {
    refuse_to_trace(op);
  }
}

int64_t storage_use_count_op(const at::Tensor& self) {
  check_op_is_eager("storage_use_count");
  const StorageLock lock;
  return use_count(storage_of(*self.unsafeGetTensorImpl()));
}

at::Tensor& unsafe_set_storage_op(at::Tensor& self, const at::Tensor& source) {
  check_op_is_eager("unsafe_set_storage_");
  const StorageLock lock;
  set_storage(*self.unsafeGetTensorImpl(), storage_of(*source.unsafeGetTensorImpl()));
  return self;
}

// Returns a Scalar because a schema's `int` is signed.
at::Scalar data_ptr_op(const at::Tensor& self) {
  check_op_is_eager("data_ptr");
  const StorageLock lock;
  const uint64_t result = address(*self.unsafeGetTensorImpl(), Access::kWrite);
  note_address_escape(self.unsafeGetTensorImpl()->unsafe_storage());
  TORCH_CHECK(
      compat::kScalarReachesPythonUnsigned || result >> 63 == 0,
      "before torch 2.9 an op cannot return an address of 2**63 or more; "
      "call torch_storage_ext.data_ptr instead");
  return result;
}

}  // namespace

TORCH_LIBRARY(torch_storage_ext, library) {
  const auto define = [&](const char* name, const char* signature, auto* kernel) {
    library.def((std::string(name) + signature).c_str());
    // These ops are about the very tensor that the caller holds. Left to their defaults, the keys
    // below would hand the kernel a wrapper's inner tensor or a temporary, or record the call.
    for (const auto key :
         {c10::DispatchKey::CompositeImplicitAutograd,
          c10::DispatchKey::Python,
          c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
          c10::DispatchKey::Batched,
          c10::DispatchKey::Tracer}) {
      library.impl(name, torch::dispatch(key, kernel));
    }
    for (const auto key :
         {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor}) {
      library.impl(name, torch::dispatch(key, torch::CppFunction::makeFallthrough()));
    }
  };
  define("storage_use_count", "(Tensor self) -> int", &storage_use_count_op);
  define(
      "unsafe_set_storage_",
      "(Tensor(a!) self, Tensor source) -> Tensor(a!)",
      &unsafe_set_storage_op);
  define("data_ptr", "(Tensor self) -> Scalar", &data_ptr_op);
}

}  // namespace tse
