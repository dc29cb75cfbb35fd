// Ops whose CPU kernels will not do as they are.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

#include "generator.h"
#include "kernel.h"

namespace sim {
namespace {

// The op takes no generator, so the CPU's kernel would draw from the CPU's.
std::tuple<at::Tensor, at::Tensor> dropout(
    const at::Tensor& input, double probability, std::optional<bool> train) {
  if (!train.value_or(true)) {
    return {input.clone(), at::ones_like(input, c10::kBool)};
  }
  const at::Tensor mask = at::empty_like(input, c10::kBool);
  const at::Tensor output = at::empty_like(input);
  Kernel kernel("aten::native_dropout", input.device());
  const double kept = 1 - probability;
  const at::Tensor host_mask =
      kernel.write(mask).bernoulli_(kept, host_generator(std::nullopt, input.device()));
  kernel.write(output).copy_(kernel.read(input)).mul_(host_mask).mul_(kept == 0 ? 0 : 1 / kept);
  kernel.launch();
  return {output, mask};
}

// CUDA's takes integers too, and mixtures of experts count their tokens with it.
at::Tensor histogram(
    const at::Tensor& input, int64_t bins, const at::Scalar& low, const at::Scalar& high) {
  const at::Tensor counts = at::empty({bins}, input.options());
  Kernel kernel("aten::histc", input.device());
  const at::Tensor values = kernel.read(input);
  kernel.write(counts).copy_(
      (values.is_floating_point() ? values : values.to(c10::kDouble)).histc(bins, low, high));
  kernel.launch();
  return counts;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("histc", &histogram);
  library.impl("native_dropout", &dropout);
}

}  // namespace
}  // namespace sim
