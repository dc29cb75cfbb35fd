// The saved-tensor hooks behind `ActivationOffloader` and `MemoryBudget`.
#pragma once

#include "movers.h"
#include "offload/observe/observer.h"
#include "offload/torch/nodes.h"
#include "offload/weights/weight_uses.h"
#include "packed.h"

namespace tse::offload {

// Sorts saved tensors by kind, and tells each device's mover of saves, reads and ops.
//
// It has no table of graphs, and keeps none alive. That is why retained graphs, dead branches and
// several live graphs need no special case. See Note [The GIL is the lock].
class Engine final : public OpListener,
                     public WeightListener,
                     public std::enable_shared_from_this<Engine> {
 public:
  // `setup` is an EngineSetup of offload/_setup.py.
  explicit Engine(py::object setup) : Engine(std::make_shared<const PySetup>(std::move(setup))) {}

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

  // All the weights that the limit covers, in the model's order. They replace those of the last
  // call.
  void manage(std::vector<std::shared_ptr<Weight>> weights);

  void synchronize();
  // Null unless the CPU's activations are the ones that may leave.
  std::shared_ptr<void> lease_arena();

  // How a save inside a checkpointed region differs from others.
  struct InRegion {
    compat::NodeKey node;  // The one of the first run.
    double forward_seconds;
    bool is_second_run;
  };
  std::unique_ptr<Packed> pack(
      const at::Tensor& tensor, std::optional<InRegion> in_region = std::nullopt);
  // A save is followed by a decision point. `pack` has it, unless the save is in a region.
  void decide_after(const at::Tensor& saved, bool ends_a_second_run = false);
  static at::Tensor unpack(const Packed& packed);

  // See Note [Handing a storage back].
  static bool reader_is_trusted();

  bool recomputes() const {
    return setup_->recomputes;
  }

  Movers movers;

 private:
  struct Pass {
    // Null until the mover first needs one.
    std::shared_ptr<Schedule> schedule_of(const Mover& mover);

    BackwardOrder order;  // It is found for the first schedule.
    std::vector<std::pair<const Mover*, std::shared_ptr<Schedule>>> schedules;
    std::pair<const void*, uint64_t> reads{};  // The last node that read, and how often it has.
  };
  struct Sorting;

  explicit Engine(std::shared_ptr<const PySetup> setup);

  void on_op(OpCall& call) override;
  void on_inner_op(c10::Device device) override;
  void on_use(const WeightUse& use) override;
  void hand_out_weights();

  void sort(const at::Tensor& tensor, Sorting& sorting);
  void sort_dense(const at::Tensor& tensor, std::optional<Reason> stays, Sorting& sorting);

  // Null outside a backward pass.
  std::shared_ptr<Pass> current_pass();
  void end_pass(int id, bool succeeded);

  const std::shared_ptr<const PySetup> setup_;
  Birthplace birthplace_;
  std::map<int, std::shared_ptr<Pass>> passes_;
  std::vector<std::shared_ptr<Weight>> weights_;
  size_t saves_ = 0, open_blocks_ = 0;
};

}  // namespace tse::offload
