// Homes for an accelerator's weights, carved from slabs of pinned memory.
#pragma once

#include <deque>
#include <map>

#include "weight.h"

namespace tse::offload {

// torch rounds a pinned allocation up to a power of two, and a home must be contiguous. So the
// sizes are packed beforehand into slabs of such sizes, each at least 15/16 full while there is a
// way to fill it. A slab is pinned when its first home is needed, and unpinned with its last.
class PinnedHomes final : public Homes, public std::enable_shared_from_this<PinnedHomes> {
 public:
  // `sizes` are those of the weights that may come. One that was not foreseen gets its own slab.
  PinnedHomes(c10::Device device, const std::vector<size_t>& sizes);

  // What all the foreseen homes would pin.
  size_t planned_bytes() const {
    return planned_bytes_;
  }

  // Pinned memory that says that it is on the device. It gives up the GIL if it has to pin.
  c10::DataPtr allocate(size_t nbytes);
  static bool is_home(const c10::DataPtr& memory);
  // See Note [Uses that nobody foresaw]. `allocate` does this too.
  void synchronize_once();

 private:
  struct Slab;
  struct PlannedSlab {
    size_t nbytes;
    std::weak_ptr<Slab> pinned;
  };
  struct Slot {
    std::shared_ptr<PlannedSlab> slab;
    size_t start;
  };
  struct Living;

  std::shared_ptr<Weight> make_weight(const c10::Storage& storage, Weight::Kind kind) override;

  const c10::Device device_;
  std::map<size_t, std::deque<Slot>> slots_;  // By their size.
  size_t planned_bytes_ = 0;
  bool has_synchronized_ = false;
};

}  // namespace tse::offload
