// Makes each device's mover when it is first needed.
#pragma once

#include "mover.h"
#include "offload/tiers/host_tier.h"

namespace tse::offload {

class Movers {
 public:
  explicit Movers(std::shared_ptr<const PySetup> setup) : setup_(std::move(setup)) {}

  // Both are null for a device whose activations all stay, and the first also before its first use.
  // That goes for a device that is capturing a graph, which could replay none of our choices.
  std::shared_ptr<Mover> existing(c10::Device device);
  std::shared_ptr<Mover> of(c10::Device device);
  std::vector<std::shared_ptr<Mover>> all();
  bool has_accelerator() const;

 private:
  using ByDevice = std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, std::shared_ptr<Mover>>;

  const ByDevice& by_device();
  std::shared_ptr<Mover> make_mover(c10::Device device);
  std::shared_ptr<Tier> make_tier(c10::Device device, std::shared_ptr<Listener> listener);

  const std::shared_ptr<const PySetup> setup_;
  Birthplace birthplace_;
  ByDevice movers_;
  std::shared_ptr<HostMemory> host_;
};

}  // namespace tse::offload
