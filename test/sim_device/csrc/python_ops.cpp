// What Python needs beyond module.cpp: ctypes cannot pass tensors or generators, but an op can.
#include <torch/library.h>

#include <set>

#include "generator.h"
#include "kernel.h"

namespace sim {
namespace {

// CPU tensors over the same bytes. They do not keep the memory alive.
std::vector<at::Tensor> host_views(at::TensorList tensors) {
  Kernel never_launched("a kernel", tensors.front().device());
  std::vector<at::Tensor> views;
  for (const at::Tensor& tensor : tensors) {
    views.push_back(never_launched.read(tensor));
  }
  return views;
}

void launch(std::string name, at::TensorList reads, at::TensorList writes, double flops) {
  static auto* names = new std::set<std::string>;  // Reports quote them later.
  std::vector<Span> spans;
  for (const at::Tensor& tensor : reads) {
    spans.push_back(span_of(tensor, /*written=*/false));
  }
  for (const at::Tensor& tensor : writes) {
    spans.push_back(span_of(tensor, /*written=*/true));
  }
  const StreamIndex stream = current_stream_index(writes.front().device());
  LockedMachine machine;
  machine->launch_kernel(*names->insert(std::move(name)).first, stream, spans, flops);
}

// The tensor's storage keeps `host` alive. See Note [Tensors at home].
void point_at(const at::Tensor& tensor, const at::Tensor& host) {
  const auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  tensor.storage().set_data_ptr_noswap(
      {host.data_ptr(), new c10::Storage(host.storage()), release, tensor.device()});
}

TORCH_LIBRARY(sim_device, library) {
  library.def("default_generator", [](int64_t index) {
    return default_generator(static_cast<c10::DeviceIndex>(index));
  });
  library.def("host_views", &host_views);
  library.def("launch", &launch);
  library.def("point_at", &point_at);
}

}  // namespace
}  // namespace sim
