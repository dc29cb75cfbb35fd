// Random numbers. Each device has a generator of its own, so code that saves or restores the wrong
// one gets other numbers. Its engine is the CPU's, so the same seed gives the CPU's numbers.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <atomic>

#include "machine.h"

namespace sim {

class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  GeneratorImpl(c10::Device device, at::Generator host)
      : c10::GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host_(std::move(host)) {}

  static c10::DeviceType device_type() {
    return c10::kPrivateUse1;
  }

  // What a CPU kernel draws from.
  const at::Generator& host() {
    ++draws_;
    return host_;
  }

  void set_current_seed(uint64_t seed) override {
    engine().set_current_seed(seed);
  }

  uint64_t current_seed() const override {
    return engine().current_seed();
  }

  uint64_t seed() override {
    return engine().seed();
  }

  void set_offset(uint64_t offset) override {
    engine().set_offset(offset);
  }

  // Only differences mean anything: it counts kernels, and is no part of the state.
  uint64_t get_offset() const override {
    return draws_;
  }

  void set_state(const c10::TensorImpl& state) override {
    engine().set_state(state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return engine().get_state();
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* copy = new GeneratorImpl(device(), host_.clone());
    copy->draws_ = draws_.load();
    return copy;
  }

  c10::GeneratorImpl& engine() const {
    return *host_.unsafeGetGeneratorImpl();
  }

  at::Generator host_;
  std::atomic<uint64_t> draws_{0};
};

inline at::Generator new_generator(
    c10::DeviceIndex index, uint64_t seed = c10::default_rng_seed_val) {
  return at::make_generator<GeneratorImpl>(
      resolve({c10::kPrivateUse1, index}), at::detail::createCPUGenerator(seed));
}

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  // Never destroyed, as Python may refer to them until it exits.
  static const auto* generators = [] {
    // A seed that was set before the device was loaded counts, as it does before CUDA starts.
    const uint64_t seed = at::detail::getDefaultCPUGenerator().current_seed();
    auto* made = new std::vector<at::Generator>;
    for (c10::DeviceIndex device = 0; device < kDevices; ++device) {
      made->push_back(new_generator(device, seed));
    }
    return made;
  }();
  return (*generators)[resolve({c10::kPrivateUse1, index}).index()];
}

// What a CPU kernel draws from, when an op on `device` was given `chosen`.
inline at::Generator host_generator(
    const std::optional<at::Generator>& chosen, c10::Device device) {
  return at::get_generator_or_default<GeneratorImpl>(chosen, default_generator(device.index()))
      ->host();
}

}  // namespace sim
