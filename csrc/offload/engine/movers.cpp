#include "movers.h"

#include "budget_mover.h"
#include "offload/torch/backends.h"
#include "offload_mover.h"

namespace tse::offload {
const Movers::ByDevice& Movers::by_device() {
  if (birthplace_.is_inherited()) {  // See Note [Interrupts and forks].
    birthplace_ = {};
    std::exchange(movers_, {});
    host_ = nullptr;
  }
  return movers_;
}

std::vector<std::shared_ptr<Mover>> Movers::all() {
  std::vector<std::shared_ptr<Mover>> live;
  for (const auto& [key, mover] : by_device()) {
    if (mover && existing(mover->ledger->device)) {
      live.push_back(mover);
    }
  }
  return live;
}

std::shared_ptr<Mover> Movers::existing(c10::Device device) {
  const auto found = by_device().find({device.type(), device.index()});
  // A budget is about the process's memory only if the model is on the CPU.
  const bool is_exempt = setup_->is_budget && device.is_cpu() && has_accelerator();
  return found == movers_.end() || !found->second || is_exempt || compat::is_capturing(device)
             ? nullptr
             : found->second;
}

std::shared_ptr<Mover> Movers::of(c10::Device device) {
  const std::pair key(device.type(), device.index());
  if (by_device().count(key) == 0) {
    const bool is_served = setup_->serves(device);
    if (!is_served || !compat::is_capturing(device)) {
      movers_.emplace(key, is_served ? make_mover(device) : nullptr);
    }
  }
  return existing(device);
}

std::shared_ptr<Mover> Movers::make_mover(c10::Device device) {
  const auto journal = std::make_shared<Journal>(
      device, setup_->stats, setup_->is_budget ? Reason::kFits : Reason::kNewest);
  Mover::Parts parts{
      journal,
      std::make_shared<Ledger>(device, journal),
      setup_->offloads ? make_tier(device, journal) : nullptr,
      Gauge(device, setup_)};
  if (setup_->is_budget) {
    return std::make_shared<BudgetMover>(std::move(parts), *setup_);
  }
  return std::make_shared<OffloadMover>(std::move(parts), setup_->keep_bytes);
}

std::shared_ptr<Tier> Movers::make_tier(c10::Device device, std::shared_ptr<Listener> listener) {
  if (device.is_cpu()) {
    return make_disk_tier(setup_->cpu_disk(), setup_->disk_window, listener);
  }
  if (!host_) {
    auto host = std::make_shared<HostMemory>(setup_);
    host_ = host_ ? host_ : host;  // Another thread may have come first.
  }
  return make_host_tier(device, host_, listener);
}

bool Movers::has_accelerator() const {
  return std::any_of(movers_.begin(), movers_.end(), [](const auto& entry) {
    return entry.second && entry.first.first != c10::kCPU;
  });
}

}  // namespace tse::offload
