// The engine's side of the disk. The files and the I/O thread are in offload/_disk/.
#pragma once

#include "offload/base/process.h"
#include "offload/base/python_side.h"
#include "offload/core/listener.h"
#include "offload/core/tier.h"

namespace tse::offload {

// A run of bytes that is in a spill file, or on its way there. Dropping it stops the write.
class Spill final : public Departure {
 public:
  // Unless it is None, the I/O thread calls `wait_for_device` before it touches the memory.
  Spill(const PyDisk& disk, HostBytes source, const py::object& wait_for_device);

  bool is_done() override;
  void finish() override;
  bool has_let_go() const override {
    return source_.expired();
  }

  // The source's owner until the source has been written, and for good if that fails.
  std::shared_ptr<void> unwritten();

  PyRead start_read(HostBytes target, const py::object& wait_for_device) {
    return spill_.start_read(std::move(target), wait_for_device);
  }
  void finish_read(const PyRead& read) {
    spill_.finish_read(read);
  }

 private:
  std::weak_ptr<void> source_;
  PySpill spill_;
};

// The tier for the CPU's activations, which go straight to `disk`.
std::shared_ptr<Tier> make_disk_tier(
    PyDisk disk, Window window, std::shared_ptr<Listener> listener);

}  // namespace tse::offload
