// The tier for an accelerator's activations: host memory, and past a limit the disk.
#pragma once

#include <map>

#include "disk_tier.h"
#include "offload/core/outbox.h"

namespace tse::offload {

class HostCopy;

// What all of one engine's devices hold on the host. Past the limit, the oldest go on to disk.
struct HostMemory {
  explicit HostMemory(std::shared_ptr<const PySetup> of) : setup(std::move(of)) {}

  const std::shared_ptr<const PySetup> setup;
  // It falls when more processes come to share the machine.
  size_t limit_bytes = setup->host_limit_bytes();
  size_t held_bytes = 0;
  bool has_spilled = false;
  int64_t admitted = 0;
  std::map<int64_t, std::weak_ptr<HostCopy>> copies;  // In the order of their admission.
  Outbox to_disk;
};

std::shared_ptr<Tier> make_host_tier(
    c10::Device device, std::shared_ptr<HostMemory> host, std::shared_ptr<Listener> listener);

}  // namespace tse::offload
