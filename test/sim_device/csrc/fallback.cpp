// Every op that computes: the CPU's kernel, entered on the timeline. See Note [Work runs at
// launch].
#include <span>

#include "arithmetic.h"
#include "boxed.h"
#include "generator.h"
#include "kernel.h"

namespace sim {
namespace {

// The CPU's kernel for the layout, strided or sparse, that the dispatcher chose.
void call_cpu_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const bool sparse = keys.has(c10::DispatchKey::Sparse);
  op.redispatchBoxed(
      c10::DispatchKeySet(sparse ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU), stack);
}

// Many CPUs take over ten times as long for a product of matrices in bfloat16 as in float32.
bool is_slow_product(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments) {
  const auto is_bfloat16 = [](const c10::IValue& each) {
    return each.isTensor() && each.toTensor().scalar_type() == c10::kBFloat16;
  };
  return (schema.name() == "aten::mm" || schema.name() == "aten::_grouped_mm") &&
         is_bfloat16(arguments[0]) && is_bfloat16(arguments[1]) &&
         (arguments.back().isNone() || is_bfloat16(arguments.back()));  // The result, or its type.
}

void call_in_float32(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::IValue out = stack->back();
  for (c10::IValue& argument : std::span(*stack).last(op.schema().arguments().size())) {
    map_tensors(argument, [](const at::Tensor& tensor) {
      return tensor.is_floating_point() ? tensor.to(c10::kFloat) : tensor;
    });
  }
  call_cpu_kernel(op, keys, stack);
  const at::Tensor result = stack->back().toTensor();
  stack->back() = out.isNone() ? result.to(c10::kBFloat16) : out.toTensor().copy_(result);
}

// The one device of an op. As on CUDA, only scalars and indices may come from the CPU.
c10::Device find_device(std::string_view op, std::span<c10::IValue> arguments) {
  std::optional<c10::Device> found;
  const auto meet = [&](c10::Device device) {
    check_same_device(op, found.value_or(device), device);
    found = device;
  };
  for (c10::IValue& argument : arguments) {
    if (argument.isDevice()) {
      meet(resolve(argument.toDevice()));
    }
    const bool holds_indices = argument.isOptionalTensorList();
    map_tensors(argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_cpu() || (tensor.dim() > 0 && !holds_indices)) {
        meet(tensor.device());
      }
      return tensor;
    });
  }
  return resolve(found.value_or(c10::kPrivateUse1));
}

// Copy-on-write must end before any argument's address is taken.
std::vector<at::Tensor> prepare_written(
    const c10::FunctionSchema& schema, std::span<c10::IValue> arguments) {
  std::vector<at::Tensor> written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias && alias->isWrite()) {
      map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        if (tensor.is_privateuseone()) {
          for (const at::Tensor& part : parts_of(tensor)) {
            part.storage().mutable_data();
            span_of(part, /*written=*/true);  // raises if the storage is too small
          }
          written.push_back(tensor);
        }
        return tensor;
      });
    }
  }
  return written;
}

void run_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view name = schema.name();
  // Running an extension's CPU kernel would hide that it has none for accelerators.
  TORCH_CHECK_NOT_IMPLEMENTED(
      name.starts_with("aten::"), name, " has no kernel for the simulated device");

  const auto arguments = std::span(*stack).last(schema.arguments().size());
  const c10::Device device = find_device(name, arguments);
  const c10::DeviceGuard device_guard(device);
  const Arithmetic arithmetic = count_arithmetic(name, arguments);
  const std::vector<at::Tensor> written = prepare_written(schema, arguments);

  HostMirror mirror;
  std::vector<Span> spans;
  struct HomeRead {
    size_t span;
    size_t argument;
    double elements;
  };
  std::vector<HomeRead> home_reads;
  const auto touch = [&](const at::Tensor& tensor, bool writes) {
    for (const at::Tensor& part : parts_of(tensor)) {
      spans.push_back(span_of(part, writes));
    }
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice()) {
      arguments[i] = c10::Device(c10::kCPU);
    } else if (schema.arguments()[i].name() == "generator") {
      arguments[i] = host_generator(arguments[i].toOptional<at::Generator>(), device);
    }
    map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (tensor.is_cpu()) {
        return tensor;
      }
      if (!schema.arguments()[i].is_out()) {
        touch(tensor, /*writes=*/false);
        if (spans.back().bytes > 0 && is_on_host(spans.back().address)) {
          home_reads.push_back({spans.size() - 1, i, static_cast<double>(tensor.numel())});
        }
      }
      return mirror.to_host(tensor);
    });
  }
  {
    const InsideKernel inside;
    (is_slow_product(schema, arguments) ? call_in_float32 : call_cpu_kernel)(op, keys, stack);
  }
  for (const at::Tensor& tensor : written) {
    mirror.update(tensor);
    touch(tensor, /*writes=*/true);
  }
  const auto results = std::span(*stack).last(schema.returns().size());
  for (size_t i = 0; i < results.size(); ++i) {
    map_tensors(results[i], [&](const at::Tensor& host) {
      at::Tensor tensor = mirror.to_device(host);
      if (!schema.returns()[i].alias_info()) {
        touch(tensor, /*writes=*/true);
      }
      return tensor;
    });
  }

  double flops = arithmetic.flops;
  if (arithmetic.flops_per_result_element > 0) {
    flops += arithmetic.flops_per_result_element * elements(results[0]);
  }
  const StreamIndex stream = current_stream_index(device);
  LockedMachine machine;
  const c10::IValue none;
  for (const auto& [span, argument, count] : home_reads) {
    spans[span].link_passes = count_passes(
        name,
        argument,
        count,
        flops,
        results.empty() ? none : results[0],
        machine->timeline.rates.tile_length);
  }
  machine->launch_kernel(name, stream, spans, flops);
  // The host needs a value, as in item(), or a size, as in nonzero().
  if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) {
    machine->synchronize(stream);
  }
}

// A new sparse tensor lands on the current device, whichever one was asked for.
void call_cpu_kernel_on_device(
    const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  c10::OptionalDeviceGuard guard;
  for (const c10::IValue& argument : std::span(*stack).last(op.schema().arguments().size())) {
    if (argument.isTensor() && argument.toTensor().is_privateuseone()) {
      guard.reset_device(argument.toTensor().device());
    } else if (argument.isDevice() && argument.toDevice().is_privateuseone()) {
      guard.reset_device(resolve(argument.toDevice()));
    }
  }
  call_cpu_kernel(op, keys, stack);
}

// On torch 2.9 an op with no autograd kernel stops at this key, unless the backend lets it pass.
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, library) {
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(
          c10::DispatchKey::AutogradPrivateUse1)) {
    library.fallback(torch::CppFunction::makeFallthrough());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  // These touch no data, so their CPU kernels serve any device as they are.
  register_boxed<&call_cpu_kernel>(
      library,
      {"_efficientzerotensor",
       "_reshape_alias",
       "as_strided",
       "is_set_to",
       "set_.source_Storage",
       "set_.source_Tensor",
       "unfold",
       "view",
       "view_as_complex",
       "view_as_real"});
  // These have a generic kernel, which wins over a fallback. It fails, rounds unlike the CPU's, or
  // launches many kernels where CUDA launches one.
  register_boxed<&run_on_host>(
      library,
      {"_grouped_mm",
       "convolution",
       "convolution_backward",
       "mish_backward",
       "native_group_norm",
       "native_layer_norm",
       "silu_backward"});
}

TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  // These reach the data only through other ops.
  register_boxed<&call_cpu_kernel_on_device>(
      library,
      {"_coalesced_",
       "_indices",
       "_nnz",
       "_sparse_coo_tensor_with_dims",
       "_sparse_coo_tensor_with_dims_and_tensors",
       "_values",
       "clone",
       "copy_",
       "copy_sparse_to_sparse_",
       "dense_dim",
       "empty.memory_format",
       "empty_like",
       "indices",
       "is_coalesced",
       "sparse_dim",
       "sparse_resize_",
       "sparse_resize_and_clear_",
       "sum",
       "values",
       "zeros.out"});
}

}  // namespace
}  // namespace sim
