// When each of one device's weights is used next, forward and backward.
#pragma once

#include <set>

#include "offload/plan/facts.h"
#include "weight.h"

namespace tse::offload {

// It expects each pass to use the weights as the last such pass did. The first forward pass is
// taken to follow the model's order, and the first backward pass to reverse it, with a second run
// before each region. Only speed rests on that.
class WeightSchedule {
 public:
  struct Next {
    std::shared_ptr<Weight> weight;  // Null if there is none.
    size_t uses_ahead = 0;           // How many come before its next one.
    bool is_in_this_pass = false;
  };

  // Begins a forward pass over these, which are in the model's order.
  void begin_forward(const std::vector<std::shared_ptr<Weight>>& weights);
  void note_use(const Weight& weight, bool is_backward);
  void note_region_end() {
    region_ends_.push_back(seen_.size());
  }
  // Must follow each move. A weight that `stays` is not proposed again before the next step.
  void note_move(const Weight& weight, bool stays = false);
  bool may_move(const Weight& weight) const;

  // The weight at home that this pass needs first.
  Next first_away() const;
  // The weight on the device that is needed last, and is not in use.
  Next last_here() const;

  size_t bytes(Weight::Place place) const {
    return bytes_[size_t(place)];
  }
  size_t total_bytes() const {
    return total_bytes_;
  }
  // Of those that a pass uses, which leaves out tables and an optimizer's state.
  size_t largest_used_bytes() const {
    return largest_used_bytes_;
  }
  bool has_used_one_away() const {
    return !away_.empty() && away_.begin()->first != kNever;
  }

 private:
  static constexpr size_t kNever = SIZE_MAX;
  enum Pass { kForwardPass, kBackwardPass };
  using Order = std::vector<const Weight*>;
  using ByNextUse = std::set<std::pair<size_t, const Weight*>>;
  struct Slot {
    std::shared_ptr<Weight> weight;
    Weight::Place place = Weight::Place::kAtHome;
    bool may_move = true;
    std::vector<size_t> uses[2]{};  // Its places in each pass.
    size_t next_use = 0;
  };

  void expect(Pass pass, const Order& order);
  Order guess_backward() const;
  void begin_pass(Pass pass);
  void refresh(Slot& slot);
  Next next_of(const ByNextUse::value_type& entry) const;

  std::unordered_map<const Weight*, Slot> slots_;
  Order expected_[2], seen_;
  std::vector<size_t> region_ends_;  // Places in `seen_`.
  bool has_seen_[2] = {false, false};
  Pass pass_ = kForwardPass;
  size_t cursor_ = 0;  // The place of the use that is expected next.
  ByNextUse here_, away_;
  std::array<size_t, 5> bytes_{};
  size_t total_bytes_ = 0, largest_used_bytes_ = 0;
};

}  // namespace tse::offload
