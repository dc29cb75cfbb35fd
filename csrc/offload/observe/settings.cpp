#include "settings.h"

#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>

#include <cfenv>
#include <limits>

#include "offload/torch/backends.h"

namespace tse::offload {
namespace {

enum SettingScope { kEveryOp = 0, kOnTheCpu = 1, kOnAccelerators = 2, kInLibraries = 4 };

struct Setting {
  int scope;
  int (*get)();
  void (*set)(int);
};

template <auto get, auto set>
constexpr Setting context_setting(int scope) {
  using Type = decltype((at::globalContext().*get)());
  return {
      scope,
      [] { return int((at::globalContext().*get)()); },
      [](int value) { (at::globalContext().*set)(Type(value)); }};
}

int flushes_denormals() {
  volatile float smallest = std::numeric_limits<float>::min();
  return smallest / 2 == 0;
}

// An older torch has no write barrier, so no op is replayed there.
#if TSE_TORCH_AT_LEAST(2, 13)
template <at::Float32Backend backend, at::Float32Op op>
constexpr Setting precision_setting(int scope) {
  return {
      scope,
      [] { return int(at::globalContext().float32Precision(backend, op)); },
      [](int value) {
        // It goes back to following the more general setting, if that gives the same.
        at::globalContext().setFloat32Precision(backend, op, at::Float32Precision::NONE);
        if (int(at::globalContext().float32Precision(backend, op)) != value) {
          const auto precision = at::Float32Precision(value);
          at::globalContext().setFloat32Precision(
              backend,
              op,
              precision == at::Float32Precision::NONE ? at::Float32Precision::IEEE : precision);
        }
      }};
}

template <auto get, auto set>
constexpr Setting reduction_setting() {
  using Option = at::CuBLASReductionOption;
  return {
      kOnAccelerators | kInLibraries,
      [] { return int((at::globalContext().*get)()); },
      [](int value) {
        (at::globalContext().*set)(
            Option(value) == Option::AllowReducedPrecisionWithSplitK,
            Option(value) != Option::DisallowReducedPrecisionDisallowSplitK);
      }};
}
#endif

using at::Context;

const Setting kSettings[] = {
    {kEveryOp,
     [] { return int(c10::get_default_dtype_as_scalartype()); },
     [](int value) { c10::set_default_dtype(c10::scalarTypeToTypeMeta(c10::ScalarType(value))); }},
    {kEveryOp,
     [] {
       return at::globalContext().deterministicAlgorithms() +
              2 * at::globalContext().deterministicAlgorithmsWarnOnly();
     },
     [](int value) { at::globalContext().setDeterministicAlgorithms(value & 1, value & 2); }},
    {kOnTheCpu, at::get_num_threads, at::set_num_threads},
    {kOnTheCpu, flushes_denormals, [](int value) { at::globalContext().setFlushDenormal(value); }},
    // The rounding modes are bit fields that may not fit, so this has their place in a list.
    {kOnTheCpu,
     [] {
       const int mode = std::fegetround();
       return mode == FE_TONEAREST ? 0 : mode == FE_UPWARD ? 1 : mode == FE_DOWNWARD ? 2 : 3;
     },
     [](int value) {
       std::fesetround(std::array{FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}[value]);
     }},
    context_setting<&Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn>(kEveryOp),
    context_setting<&Context::deterministicMkldnn, &Context::setDeterministicMkldnn>(kInLibraries),
    context_setting<&Context::userEnabledNNPACK, &Context::setUserEnabledNNPACK>(
        kOnTheCpu | kInLibraries),
#if TSE_TORCH_AT_LEAST(2, 13)
    context_setting<&Context::allowFP16ReductionCPU, &Context::setAllowFP16ReductionCPU>(
        kOnTheCpu | kInLibraries),
    precision_setting<at::Float32Backend::MKLDNN, at::Float32Op::MATMUL>(kInLibraries),
    precision_setting<at::Float32Backend::MKLDNN, at::Float32Op::CONV>(kOnTheCpu | kInLibraries),
    precision_setting<at::Float32Backend::CUDA, at::Float32Op::MATMUL>(
        kOnAccelerators | kInLibraries),
    context_setting<
        &Context::allowFP16AccumulationCuBLAS,
        &Context::setAllowFP16AccumulationCuBLAS>(kOnAccelerators | kInLibraries),
    context_setting<&Context::blasPreferredBackend, &Context::setBlasPreferredBackend>(
        kOnAccelerators | kInLibraries),
    reduction_setting<&Context::allowFP16ReductionCuBLAS, &Context::setAllowFP16ReductionCuBLAS>(),
    reduction_setting<&Context::allowBF16ReductionCuBLAS, &Context::setAllowBF16ReductionCuBLAS>(),
    {kOnAccelerators | kInLibraries,
     [] { return at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(0); },
     [](int value) {
       at::globalContext()._setSMCarveout_EXPERIMENTAL(
           value == 0 ? std::nullopt : std::optional(value));
     }},
#endif
};
static_assert(std::size(kSettings) <= sizeof(NumericSettings) / sizeof(int16_t));

}  // namespace

NumericSettings NumericSettings::now(c10::Device device, bool uses_a_library) {
  const int scope =
      (device.is_cpu() ? kOnTheCpu : kOnAccelerators) | (uses_a_library ? kInLibraries : 0);
  NumericSettings settings{};
  for (size_t i = 0; i < std::size(kSettings); ++i) {
    settings.values[i] =
        int16_t((kSettings[i].scope & ~scope) == 0 ? kSettings[i].get() : kIrrelevant);
  }
  return settings;
}

Surroundings Surroundings::now(c10::Device device) {
  auto& context = at::globalContext();
  size_t attention_order = 0;
  for (const auto backend : context.sDPPriorityOrder()) {
    attention_order = attention_order * 16 + size_t(backend);
  }
  return {
      NumericSettings::now(device, /*uses_a_library=*/true),
      {context.userEnabledFlashSDP(),
       context.userEnabledMemEfficientSDP(),
       context.userEnabledMathSDP(),
       context.userEnabledCuDNNSDP(),
       context.userEnabledOverrideableSDP(),
       context.allowFP16BF16ReductionMathSDP(),
       attention_order,
       context.userEnabledCuDNN(),
       context.deterministicCuDNN(),
       context.benchmarkCuDNN(),
       compat::float32_precisions(),
       size_t(context.allowFP16ReductionCuBLAS()),
       size_t(context.allowBF16ReductionCuBLAS()),
       device.is_cpu() ? 0 : size_t(context.blasPreferredBackend()),
       size_t(context.linalgPreferredBackend()),
       // If the loss is of a subclass, its `backward` turns this off for all subclasses.
       size_t(at::impl::PythonTorchFunctionTLS::get_disabled_state())}};
}

UnderSettings::UnderSettings(const NumericSettings& wanted) {
  replaced_.values.fill(NumericSettings::kIrrelevant);
  for (size_t i = 0; i < std::size(kSettings); ++i) {
    if (wanted.values[i] != NumericSettings::kIrrelevant &&
        kSettings[i].get() != wanted.values[i]) {
      replaced_.values[i] = int16_t(kSettings[i].get());
      kSettings[i].set(wanted.values[i]);
    }
  }
}

UnderSettings::~UnderSettings() {
  for (size_t i = 0; i < std::size(kSettings); ++i) {
    if (replaced_.values[i] != NumericSettings::kIrrelevant) {
      kSettings[i].set(replaced_.values[i]);
    }
  }
}

}  // namespace tse::offload
