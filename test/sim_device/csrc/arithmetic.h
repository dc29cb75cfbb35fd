// How many floating-point operations a kernel performs, and how often it reads its arguments.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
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

// How often an op reads the bytes of an argument that no cache holds, as is assumed of pinned
// memory. `argument` is the argument's position, and `count` its number of elements.
inline double count_passes(
    std::string_view op,
    size_t argument,
    double count,
    double flops,
    const c10::IValue& result,
    double tile_length) {
  if (op == "aten::index_select" || op == "aten::gather" || op == "aten::index") {
    return argument == 0 ? elements(result) / count : 1;
  }
  const bool adds_first = op == "aten::addmm" || op == "aten::baddbmm";
  const bool is_bias = adds_first ? argument == 0 : op == "aten::convolution" && argument == 2;
  // Each tile of a product's result reads its factors anew, and uses an element `tile_length`
  // times.
  return is_bias ? 1 : std::max(1.0, flops / (2 * count) / tile_length);
}

}  // namespace sim
