// Fused attention, as CUDA's cuDNN op. The CPU's kernel computes it.
//
// Of CUDA's three fused ops, this is the one that takes fewer heads of keys than of queries, and
// that scaled_dot_product_attention will call on another device. Without it, an unknown device gets
// the composite form, which saves the whole matrix of weights.
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include "boxed.h"
#include "kernel.h"

namespace sim {
namespace {

using at::Tensor;

int64_t choose_attention(
    const Tensor& query,
    const Tensor& key,
    const Tensor& value,
    const std::optional<Tensor>& mask,
    double dropout,
    bool causal,
    std::optional<double> scale,
    bool grouped) {
  const auto on_cpu = static_cast<at::SDPBackend>(
      at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale, grouped));
  const bool fused = on_cpu == at::SDPBackend::flash_attention && query.dtype() != c10::kDouble;
  return static_cast<int64_t>(fused ? at::SDPBackend::cudnn_attention : at::SDPBackend::math);
}

// Two matrix products, of which a causal mask skips half.
double attention_flops(const Tensor& query, const Tensor& key, bool causal) {
  return (causal ? 2. : 4.) * static_cast<double>(query.numel() * key.size(-2));
}

void check_no_dropout(double dropout) {
  TORCH_CHECK_NOT_IMPLEMENTED(dropout == 0, "the simulated fused attention has no dropout");
}

std::optional<Tensor> read_bias(Kernel& kernel, const std::optional<Tensor>& bias) {
  const bool given = bias && bias->defined();
  return given ? std::optional(kernel.read_at_mutable_address(*bias)) : std::nullopt;
}

// The output and its logsumexp, four values that serve nested tensors, the state of the dropout,
// and a mask for debugging.
std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor> attend(
    const Tensor& query,
    const Tensor& key,
    const Tensor& value,
    const std::optional<Tensor>& bias,
    bool wants_logsumexp,
    double dropout,
    bool causal,
    bool /*wants_debug_mask*/,
    std::optional<double> scale) {
  check_no_dropout(dropout);
  // With no dropout nothing writes these two, but autograd saves them.
  const Tensor seed = at::empty({}, query.options().dtype(c10::kLong));
  const Tensor offset = at::empty_like(seed);
  const Tensor output = at::empty_like(query);
  Tensor logsumexp;
  if (wants_logsumexp) {
    logsumexp = at::empty(
        {query.size(0), query.size(1), query.size(2), 1}, query.options().dtype(c10::kFloat));
  }

  Kernel kernel("aten::_scaled_dot_product_cudnn_attention", query.device());
  const auto [host_output, host_logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
      kernel.read_at_mutable_address(query),
      kernel.read_at_mutable_address(key),
      kernel.read_at_mutable_address(value),
      dropout,
      causal,
      read_bias(kernel, bias),
      scale);
  kernel.write(output).copy_(host_output);
  if (wants_logsumexp) {
    kernel.write(logsumexp).copy_(host_logsumexp.unsqueeze(-1));
  }
  kernel.launch(attention_flops(query, key, causal));
  return {output, logsumexp, {}, {}, query.size(2), key.size(2), seed, offset, {}};
}

std::tuple<Tensor, Tensor, Tensor> attend_backward(
    const Tensor& grad,
    const Tensor& query,
    const Tensor& key,
    const Tensor& value,
    const Tensor& output,
    const Tensor& logsumexp,
    const Tensor& /*seed*/,
    const Tensor& /*offset*/,
    const Tensor& bias,
    const Tensor& /*query_starts*/,
    const Tensor& /*key_starts*/,
    c10::SymInt /*query_length*/,
    c10::SymInt /*key_length*/,
    double dropout,
    bool causal,
    std::optional<double> scale) {
  check_no_dropout(dropout);
  const Tensor query_grad = at::empty_like(query);
  const Tensor key_grad = at::empty_like(key);
  const Tensor value_grad = at::empty_like(value);

  Kernel kernel("aten::_scaled_dot_product_cudnn_attention_backward", query.device());
  const auto host_grads = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      kernel.read_at_mutable_address(grad),
      kernel.read_at_mutable_address(query),
      kernel.read_at_mutable_address(key),
      kernel.read_at_mutable_address(value),
      kernel.read_at_mutable_address(output),
      kernel.read_at_mutable_address(logsumexp).squeeze(-1),
      dropout,
      causal,
      read_bias(kernel, bias),
      scale);
  kernel.write(query_grad).copy_(std::get<0>(host_grads));
  kernel.write(key_grad).copy_(std::get<1>(host_grads));
  kernel.write(value_grad).copy_(std::get<2>(host_grads));
  // Five matrix products, one of which rebuilds the attention weights.
  kernel.launch(2.5 * attention_flops(query, key, causal));
  return {query_grad, key_grad, value_grad};
}

void refuse(const c10::OperatorHandle& op, c10::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.schema().name(), " runs only on the CPU");
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_scaled_dot_product_cudnn_attention", &attend);
  library.impl("_scaled_dot_product_cudnn_attention_backward", &attend_backward);
  register_boxed<&refuse>(
      library,
      {"_scaled_dot_product_flash_attention_for_cpu",
       "_scaled_dot_product_flash_attention_for_cpu_backward"});
}

}  // namespace
}  // namespace sim

namespace at::native {

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &sim::choose_attention);

}  // namespace at::native
