#include "lanes.h"

#include <torch/csrc/Device.h>

#include "budget_lane.h"
#include "offload_lane.h"

namespace tse::offload {
namespace {

Window window_from(const py::object& pair) {
  const auto [nbytes, count] = pair.cast<std::pair<size_t, size_t>>();
  return {nbytes, count};
}

}  // namespace

Lanes::Lanes(py::object setup)
    : setup_(std::move(setup)),
      stats_(setup_.attr(interned("stats"))),
      min_bytes_(setup_.attr(interned("min_bytes")).cast<size_t>()),
      is_budget_(!setup_.attr(interned("make_limit")).is_none()) {}

const Lanes::ByDevice& Lanes::by_device() {
  if (birthplace_.is_inherited()) {  // See Note [Interrupts and forks].
    birthplace_ = {};
    std::exchange(lanes_, {});
    host_ = nullptr;
  }
  return lanes_;
}

std::vector<std::shared_ptr<Lane>> Lanes::all() {
  std::vector<std::shared_ptr<Lane>> live;
  for (const auto& [key, lane] : by_device()) {
    if (lane && existing(lane->ledger->device)) {
      live.push_back(lane);
    }
  }
  return live;
}

std::shared_ptr<Lane> Lanes::existing(c10::Device device) {
  const auto found = by_device().find({device.type(), device.index()});
  // A budget is about the process's memory only if the model is on the CPU.
  const bool is_exempt = is_budget_ && device.is_cpu() && has_accelerator();
  return found == lanes_.end() || is_exempt ? nullptr : found->second;
}

std::shared_ptr<Lane> Lanes::of(c10::Device device) {
  const std::pair key(device.type(), device.index());
  if (by_device().count(key) == 0) {
    std::shared_ptr<Lane> lane;
    if (setup_.attr(interned("serves"))(device).cast<bool>()) {
      const auto journal =
          std::make_shared<Journal>(device, stats_, is_budget_ ? Reason::kFits : Reason::kNewest);
      Lane::Parts parts{
          journal,
          std::make_shared<Ledger>(device, journal),
          make_tier(device, journal),
          Gauge(
              device, setup_.attr(interned("allocator_reader"))(device), /*essential=*/is_budget_)};
      if (is_budget_) {
        lane = std::make_shared<BudgetLane>(
            std::move(parts),
            setup_.attr(interned("make_limit"))(device),
            setup_.attr(interned("recompute")).cast<bool>(),
            min_bytes_);
      } else {
        lane = std::make_shared<OffloadLane>(
            std::move(parts), setup_.attr(interned("keep_bytes")).cast<size_t>());
      }
    }
    lanes_.emplace(key, std::move(lane));
  }
  return existing(device);
}

std::shared_ptr<Tier> Lanes::make_tier(c10::Device device, std::shared_ptr<Listener> listener) {
  if (!setup_.attr(interned("offload")).cast<bool>()) {
    return nullptr;
  }
  const Window disk_window = window_from(setup_.attr(interned("disk_window")));
  if (device.is_cpu()) {
    return make_disk_tier(setup_.attr(interned("cpu_disk"))(), disk_window, listener);
  }
  if (!host_) {
    auto host = std::make_shared<HostMemory>();
    host->read_limit = setup_.attr(interned("host_limit_bytes"));
    host->limit_bytes = host->read_limit().cast<size_t>();
    host->open_disk = setup_.attr(interned("overflow_disk"));
    host->disk_window = disk_window;
    host_ = host_ ? host_ : host;
  }
  return make_host_tier(
      device,
      window_from(setup_.attr(interned("accelerator_window"))),
      setup_.attr(interned("pin_memory")).cast<bool>(),
      setup_.attr(interned("use_streams")).cast<bool>(),
      host_,
      listener);
}

bool Lanes::has_accelerator() const {
  return std::any_of(lanes_.begin(), lanes_.end(), [](const auto& entry) {
    return entry.second && entry.first.first != c10::kCPU;
  });
}

}  // namespace tse::offload
