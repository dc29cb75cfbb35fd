// Brings one device's storages back before one backward pass asks for them.
#pragma once

#include "backward_pass.h"
#include "offload/engine/lane.h"

namespace tse::offload {

// It knows which nodes the pass will run and in what order, so nothing is read for a dead branch or
// for another graph. What was fetched for a node that then did not read it is dropped again.
class Prefetcher {
 public:
  Prefetcher(std::shared_ptr<Lane> of, const BackwardOrder& order);

  // The pass has reached the node at this place in its order.
  void advance_to(size_t place);
  void prefetch();
  void finish() {
    advance_to(SIZE_MAX);
  }

  const std::shared_ptr<Lane> lane;

 private:
  struct Use {
    size_t place;
    std::weak_ptr<Record> record;
  };

  // The records that a use touches, each marked as needed until then.
  std::vector<std::shared_ptr<Record>> needed_for(const Use& use);
  bool start(Record& record, bool urgent);
  void stage();

  const std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  std::vector<Use> uses_;
  // Indices in `uses_`: the first that is still to come, not yet expected, and not yet prefetched.
  size_t next_ = 0, expected_ = 0, prefetched_ = 0;
  std::deque<Use> marked_;
  std::vector<std::weak_ptr<Record>> arriving_, staged_;
  int64_t releases_ = 0;
};

}  // namespace tse::offload
