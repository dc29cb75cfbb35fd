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

// Only matrix products and convolutions count here. Other ops cost their memory traffic.
inline Arithmetic count_arithmetic(std::string_view op, std::span<const c10::IValue> arguments) {
  if (op == "aten::mm" || op == "aten::bmm") {
    return {2 * elements(arguments[0]) * length(arguments[1], -1)};
  }
  if (op == "aten::_grouped_mm") {
    // A matrix times a stack meets one of the stack with each part. So does a stack times a matrix.
    const bool splits_columns = arguments[0].toTensor().dim() > arguments[1].toTensor().dim();
    return {
        splits_columns ? 2 * elements(arguments[1]) * length(arguments[0], -2)
                       : 2 * elements(arguments[0]) * length(arguments[1], -1)};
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
  return {};
}

}  // namespace sim
