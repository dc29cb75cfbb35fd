// Makes each device's lane when it is first needed.
#pragma once

#include "lane.h"
#include "offload/tiers/host_tier.h"

namespace tse::offload {

class Lanes {
 public:
  // `setup` is an EngineSetup of offload/_setup.py.
  explicit Lanes(py::object setup);

  // Both are null for a device whose activations all stay, and the first also before its first use.
  std::shared_ptr<Lane> existing(c10::Device device);
  std::shared_ptr<Lane> of(c10::Device device);
  std::vector<std::shared_ptr<Lane>> all();
  bool has_accelerator() const;

 private:
  using ByDevice = std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, std::shared_ptr<Lane>>;

  const ByDevice& by_device();
  std::shared_ptr<Tier> make_tier(c10::Device device, std::shared_ptr<Listener> listener);

  const py::object setup_;
  const Stats stats_;
  const size_t min_bytes_;
  const bool is_budget_;
  Birthplace birthplace_;
  ByDevice lanes_;
  std::shared_ptr<HostMemory> host_;
};

}  // namespace tse::offload
