// The two runs of a checkpointed region, as the engine sees them. See Note [Regions].
#pragma once

#include "engine.h"
#include "offload/rebuild/region.h"

namespace tse::offload {

// Each run is observed from its `enter` to its `exit`, and its hooks must be set for that long.
class RegionRuns {
 public:
  // Null unless a save would go to a budget now, and that budget may recompute.
  static std::shared_ptr<RegionRuns> for_this_thread();
  explicit RegionRuns(std::shared_ptr<Engine> engine);

  bool is_nested() const {
    return region_->is_nested();
  }

  Region& region() const {
    return *region_;
  }

  void enter_first_run();
  std::shared_ptr<Region::Save> save(const at::Tensor& tensor);
  void exit_first_run();
  // Follows `exit_first_run`, and may fail.
  void close(bool may_stay);

  // Nothing if torch has to answer.
  static std::optional<at::Tensor> read(const Region::Save& save);

  void prepare_second_run();
  void enter_second_run();
  std::unique_ptr<Packed> save_again(const at::Tensor& tensor);
  void exit_second_run();

 private:
  const std::shared_ptr<Engine> engine_;
  const std::shared_ptr<Region> region_;
  std::weak_ptr<Mover> mover_;
  size_t saves_again_ = 0;
  std::unique_ptr<Listener::Span> second_run_;
};

}  // namespace tse::offload
