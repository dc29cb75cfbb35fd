// How many floating-point operations a kernel performs.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <span>
#include <string_view>

namespace sim {

// A kernel consumes its arguments, and the size of its result is known only afterwards.
struct Arithmetic {
  double flops = 0;
  double flops_per_result_element = 0;
};

inline double elements(const c10::IValue& tensor) {
  return static_cast<double>(tensor.toTensor().numel());
}

inline double length(const c10::IValue& tensor, int64_t dim) {
  return static_cast<double>(tensor.toTensor().size(dim));
}

// Each element of the output, or of the input if the convolution is transposed, meets one filter.
inline double flops_per_filter(const c10::IValue& weight) {
  return 2 * elements(weight) / std::max(length(weight, 0), 1.0);
}

// Two matrix products, of which a causal mask skips half.
inline double attention_flops(const c10::IValue& query, const c10::IValue& key, bool causal) {
  return (causal ? 2 : 4) * elements(query) * length(key, -2);
}

// Only matrix products, convolutions and attention count. Other ops cost their memory traffic.
inline Arithmetic count_arithmetic(std::string_view op, std::span<const c10::IValue> arguments) {
  if (op == "aten::mm" || op == "aten::bmm") {
    return {2 * elements(arguments[0]) * length(arguments[1], -1)};
  }
  if (op == "aten::addmm" || op == "aten::baddbmm") {
    return {2 * elements(arguments[1]) * length(arguments[2], -1)};
  }
  if (op == "aten::convolution") {
    const double filter = flops_per_filter(arguments[1]);
    const bool transposed = arguments[6].toBool();
    return transposed ? Arithmetic{filter * elements(arguments[0])} : Arithmetic{0, filter};
  }
  if (op == "aten::convolution_backward") {
    const bool transposed = arguments[7].toBool();
    const c10::List<bool> wanted = arguments[10].toBoolList();  // input, weight and bias
    const double forward = flops_per_filter(arguments[2]) * elements(arguments[transposed ? 1 : 0]);
    return {forward * (wanted.get(0) + wanted.get(1))};
  }
  if (op == "aten::_scaled_dot_product_flash_attention_for_cpu") {
    return {attention_flops(arguments[0], arguments[1], arguments[4].toBool())};
  }
  if (op == "aten::_scaled_dot_product_flash_attention_for_cpu_backward") {
    // Five matrix products, one of which rebuilds the attention weights.
    return {2.5 * attention_flops(arguments[1], arguments[2], arguments[7].toBool())};
  }
  return {};
}

}  // namespace sim
