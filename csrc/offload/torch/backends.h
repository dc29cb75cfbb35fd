// What torch's versions do differently for a device: events, allocators, graphs and precision.
#pragma once

#include <ATen/Context.h>
#include <c10/core/Event.h>

#include "offload/base/python_side.h"
#include "offload/base/streams.h"
#include "torch_compat.h"

#if TSE_TORCH_AT_LEAST(2, 9)
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#endif

namespace tse::compat {

#if TSE_TORCH_AT_LEAST(2, 16)
constexpr auto kTimedEvent = c10::EventFlag::TIMING;
#else
constexpr auto kTimedEvent = c10::EventFlag::BACKEND_DEFAULT;
#endif

// torch's pinned allocator keeps what is freed. Before torch 2.9 it cannot be asked not to.
inline void empty_pinned_cache([[maybe_unused]] c10::DeviceType type) {
#if TSE_TORCH_AT_LEAST(2, 9)
  if (auto* allocator = at::getHostAllocator(type)) {
    allocator->empty_cache();
  }
#endif
}

// Nothing before torch 2.9, and for an allocator that keeps no statistics in torch's own form.
inline std::optional<offload::AllocatorCounts> allocator_counts(
    [[maybe_unused]] c10::Device device) {
#if TSE_TORCH_AT_LEAST(2, 9)
  if (auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()))) {
    const auto stats = allocator->getDeviceStats(device.index());
    const auto& all = stats.allocated_bytes[0];
    return offload::AllocatorCounts{
        all.current,
        all.peak,
        all.allocated,
        stats.reserved_bytes[0].current,
        stats.inactive_split_bytes[0].current,
        stats.num_ooms,
        stats.allocation[0].allocated};
  }
#endif
  return std::nullopt;
}

// Whether the device's current stream is recording a graph, in place of running its work.
inline bool is_capturing(c10::Device device) {
#if TSE_TORCH_AT_LEAST(2, 13)
  return !device.is_cpu() && offload::current_stream(device).is_capturing();
#else
  return device.is_cuda() &&
         py::module_::import("torch._C").attr("_cuda_isCurrentStreamCapturing")().cast<bool>();
#endif
}

// How float32 products, convolutions and recurrent layers may be rounded, as one number.
inline size_t float32_precisions() {
  size_t all = 0;
#if TSE_TORCH_AT_LEAST(2, 13)
  for (const auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
    for (const auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
      all = all * 8 + size_t(at::globalContext().float32Precision(backend, op));
    }
  }
#elif TSE_TORCH_AT_LEAST(2, 9)
  // The C++ form of this getter differs between these versions, and the older getters may throw.
  const py::object get = py::module_::import("torch._C").attr("_get_fp32_precision_getter");
  for (const char* backend : {"cuda", "mkldnn"}) {
    for (const char* op : {"matmul", "conv", "rnn"}) {
      all = all * 31 + size_t(py::hash(get(backend, op)));
    }
  }
#else
  all = 2 * size_t(at::globalContext().float32MatmulPrecision()) +
        at::globalContext().allowTF32CuDNN();
#endif
  return all;
}

}  // namespace tse::compat
