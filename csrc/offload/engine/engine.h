// The saved-tensor hooks behind `ActivationOffloader` and `MemoryBudget`.
#pragma once

#include "lane.h"
#include "offload/core/saved_tensor.h"
#include "offload/rebuild/observer.h"
#include "offload/tiers/host_tier.h"

namespace tse::offload {

class Engine;

// What the pack hook returns. Autograd owns this, and this owns all else.
struct Packed {
  static py::object to_python(std::unique_ptr<Packed> packed);
  static const Packed& from_python(py::handle object);

  SavedTensor saved;
  c10::SmallVector<std::shared_ptr<Ticket>, 1> tickets;
  plan::Site site;
  std::shared_ptr<Engine> engine;  // Null for a tensor that was kept with no engine's knowledge.
  std::shared_ptr<void> arena_lease;
};

// Sorts saved tensors by kind, and tells each device's lane of saves, reads and ops.
//
// It has no table of graphs, and keeps none alive. That is why retained graphs, dead branches and
// several live graphs need no special case. See Note [The GIL is the lock].
class Engine final : public OpListener, public std::enable_shared_from_this<Engine> {
 public:
  // `setup` is an EngineSetup of offload/_setup.py.
  explicit Engine(py::object setup);

  // These open and close a block or a pause on the calling thread. `enter` and `pause` change
  // nothing if they throw, and the other two throw only if there is nothing to close. `after_exit`
  // does the work that may fail.
  void enter();
  size_t exit();
  void after_exit(size_t saves_in_block);
  void pause();
  void resume();

  // Whether any thread is inside a block, and whether this one is.
  bool is_open() const {
    return open_blocks_ > 0;
  }
  bool is_entered() const;

  void synchronize();
  // Asks the innermost budget whose block this thread is in. Nothing if there is none.
  static std::optional<size_t> spare_bytes(c10::Device device);

  std::unique_ptr<Packed> pack(py::handle tensor);
  static at::Tensor unpack(const Packed& packed);

  std::vector<std::shared_ptr<Lane>> live_lanes();

 private:
  // A lane is null if its device's activations all stay.
  using Lanes = std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, std::shared_ptr<Lane>>;
  struct Pass {
    BackwardOrder order;
    std::vector<std::pair<std::shared_ptr<Lane>, std::shared_ptr<Prefetcher>>> prefetchers;
  };

  void on_op(OpCall& call) override;

  // What a save comes to: one entry for a storage, and several for a wrapper.
  struct Sorted {
    SavedTensor::Listings listings;
    c10::SmallVector<std::shared_ptr<Ticket>, 1> tickets;
  };
  void sort(py::handle object, const at::Tensor& tensor, Sorted& sorted);
  void sort_dense(const at::Tensor& tensor, std::optional<Reason> stays, Sorted& sorted);

  // Null outside a backward pass.
  std::shared_ptr<Pass> current_pass();
  void end_pass(int id, bool succeeded);

  const Lanes& lanes();
  std::shared_ptr<Lane> existing_lane(c10::Device device);
  std::shared_ptr<Lane> lane_for(c10::Device device);
  std::shared_ptr<Tier> make_tier(c10::Device device, std::shared_ptr<Listener> listener);
  bool has_accelerator_lane() const;

  const py::object setup_;
  const Stats stats_;
  const size_t min_bytes_;
  const bool is_budget_, is_cpu_only_;
  Birthplace birthplace_;
  Lanes lanes_;
  std::shared_ptr<HostMemory> host_;
  std::map<int, std::shared_ptr<Pass>> passes_;
  size_t saves_ = 0, open_blocks_ = 0;
};

}  // namespace tse::offload
