// The global settings that can change the bits of an op's result.
#pragma once

#include <c10/core/Device.h>

#include <array>
#include <cstdint>

namespace tse::offload {

struct NumericSettings {
  // `uses_a_library` is for ops that BLAS, a convolution library or the like computes.
  static NumericSettings now(c10::Device device, bool uses_a_library);

  static constexpr int16_t kIrrelevant = -1;
  std::array<int16_t, 20> values;
};

// What a checkpointed function may depend on, and torch does not put back for its second run.
struct Surroundings {
  static Surroundings now(c10::Device device);
  bool operator==(const Surroundings& other) const {
    return numeric.values == other.numeric.values && switches == other.switches;
  }

  NumericSettings numeric;
  std::array<size_t, 16> switches;
};

// Puts back, while it lives, those of the settings that have changed. Most of them belong to the
// process, so another thread may see them meanwhile, as it may during `torch.backends.*.flags`.
class UnderSettings {
 public:
  explicit UnderSettings(const NumericSettings& wanted);
  UnderSettings(const UnderSettings&) = delete;
  ~UnderSettings();

 private:
  NumericSettings replaced_;
};

}  // namespace tse::offload
