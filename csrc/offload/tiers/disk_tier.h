// The engine's side of the disk. The files and the I/O thread are in offload/_disk/.
#pragma once

#include "offload/base/process.h"
#include "offload/core/listener.h"
#include "offload/core/tier.h"

namespace tse::offload {

// Pieces of host memory that count as one run of bytes, and what keeps them alive.
struct HostBytes {
  std::shared_ptr<void> owner;
  std::vector<std::pair<char*, size_t>> pieces;
};

// A run of bytes that is in a spill file, or on its way there. Dropping it stops the write.
class Spill final : public Departure {
 public:
  // Unless it is None, the I/O thread calls `wait_for_device` before it touches the memory.
  Spill(const py::object& disk, HostBytes source, const py::object& wait_for_device);

  bool is_done() override;
  void finish() override;
  bool has_let_go() const override {
    return source_.expired();
  }

  // The source's owner until the source has been written, and for good if that fails.
  std::shared_ptr<void> unwritten();

  // Returns the job. Dropping that stops the read.
  py::object start_read(HostBytes target, const py::object& wait_for_device);
  void finish_read(const py::object& job);

 private:
  std::weak_ptr<void> source_;
  py::object spill_;
};

// The tier for the CPU's activations, which go straight to `disk`.
std::shared_ptr<Tier> make_disk_tier(
    py::object disk, Window window, std::shared_ptr<Listener> listener);

}  // namespace tse::offload
