// For kernels that the CPU lacks, or that differ from the CPU's.
#pragma once

#include <ATen/record_function.h>

#include "host_mirror.h"

namespace sim {

// The CPU ops that stand for a kernel's insides are hidden from observers, and are not autocast.
class InsideKernel {
  at::DisableRecordFunctionGuard no_observers_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

// One launch. Allocate the outputs first, compute on what `read` and `write` give, then `launch`.
class Kernel {
 public:
  // `name` must outlive the simulation: reports quote it later.
  Kernel(std::string_view name, c10::Device device) : name_(name), device_(device) {}

  at::Tensor read(const at::Tensor& tensor) {
    return use(tensor, /*written=*/false);
  }

  // Many kernels ask for a mutable address and only read from it. That ends copy-on-write, and
  // calls the storage's materializer.
  at::Tensor read_at_mutable_address(const at::Tensor& tensor) {
    tensor.storage().mutable_data();
    return read(tensor);
  }

  at::Tensor write(const at::Tensor& tensor) {
    tensor.storage().mutable_data();
    return use(tensor, /*written=*/true);
  }

  void launch(double flops = 0) {
    std::vector<Span> spans;
    for (const auto& [tensor, written] : used_) {
      spans.push_back(span_of(tensor, written));
    }
    LockedMachine()->launch_kernel(name_, current_stream_index(device_), spans, flops);
  }

 private:
  at::Tensor use(const at::Tensor& tensor, bool written) {
    check_same_device(name_, device_, tensor.device());
    span_of(tensor, written);  // raises if the storage is too small
    used_.emplace_back(tensor, written);
    return mirror_.to_host(tensor);
  }

  InsideKernel inside_;
  std::string_view name_;
  c10::Device device_;
  HostMirror mirror_;
  std::vector<std::pair<at::Tensor, bool>> used_;
};

}  // namespace sim
