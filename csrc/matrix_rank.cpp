// Makes `linalg.matrix_rank(wrapper, out=)` write its result.
//
// For a subclass, torch's kernel rebinds its own reference to `out` and never writes to the tensor.
// The op is composite, so `__torch_dispatch__` does not get to see it. This kernel is at the first
// key that only subclasses and modes have, and changes nothing except for guarded wrappers.
#include <ATen/core/PythonFallbackKernel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "storage.h"

namespace tse {
namespace {

constexpr std::pair<const char*, const char*> kRankOverloads[] = {
    {"out", ""},
    {"out_tol_tensor", "tol_tensor"},
    {"atol_rtol_tensor_out", "atol_rtol_tensor"},
    {"atol_rtol_float_out", "atol_rtol_float"}};

void write_rank(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto& input = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  if (!is_guarded_wrapper(*input.unsafeGetTensorImpl())) {
    const at::impl::MaybeSetTLSOnEntryGuard as_in_torchs_fallback;
    constexpr c10::DispatchKeySet kLater(
        c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::PythonTLSSnapshot);
    return op.redispatchBoxed(keys & kLater, stack);
  }
  const at::Tensor out = torch::jit::pop(*stack).toTensor();
  for (const auto& [with_out, without] : kRankOverloads) {
    if (op.schema().overload_name() == with_out) {
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("aten::linalg_matrix_rank", without)
          .callBoxed(stack);
    }
  }
  const at::Tensor rank = std::exchange(stack->back(), out).toTensor();
  TORCH_CHECK(
      out.device() == rank.device() && c10::canCast(rank.scalar_type(), out.scalar_type()),
      "torch.linalg.matrix_rank: out must be on ",
      rank.device(),
      " and be able to hold integers, but it is a ",
      out.scalar_type(),
      " tensor on ",
      out.device());
  if (at::native::resize_output_check_symint(out, rank.sym_sizes())) {
    const at::AutoDispatchBelowADInplaceOrView counts_as_one_write_with_the_copy;
    out.resize__symint(rank.sym_sizes());
  }
  out.copy_(rank);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PythonTLSSnapshot, library) {
  for (const auto& [with_out, without] : kRankOverloads) {
    library.impl(
        (std::string("linalg_matrix_rank.") + with_out).c_str(),
        torch::CppFunction::makeFromBoxedFunction<&write_rank>());
  }
}

}  // namespace tse
