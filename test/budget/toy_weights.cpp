// Drives the planner through training steps over managed weights that are only numbers.
//
//     toy_weights LIMIT LINK_SECONDS_PER_BYTE GET_WRITTEN < steps
//
// There are twenty weights of 1 MB, which a step uses in order and then in reverse. Each line of
// input is a step, and gives what its loss needs. The output is as toy_device.cpp's.
#include <deque>
#include <vector>

#include "toy_machine.h"

namespace {

using namespace tse::plan;

constexpr size_t kCount = 20, kBytes = 1'000'000;
constexpr double kUseSeconds = 1e-3;

class ToyWeights final : public ToyMachine {
 public:
  ToyWeights(size_t limit, double link, bool get_written)
      : ToyMachine(link), limit_(limit), get_written_(get_written) {}

  void train(size_t loss_bytes) {
    const bool streams = results_["evicted"] > 0;
    results_ = {};
    place_ = 0;
    const size_t resident_bytes = usage().used_bytes;
    planner_.begin_step(
        {limit_, SIZE_MAX, resident_bytes, streams ? std::optional(resident_bytes) : std::nullopt});
    planner_.note_link(link_);
    planner_.depart(usage());
    planner_.note_save(1);
    results_["keeps regions"] = planner_.keeps_regions();
    while (place_ < 2 * kCount) {
      use_next(place_ + 1 == kCount ? loss_bytes : 0);
    }
    planner_.end_step(take_peak());
    while (!copies_.empty()) {
      make({Move::Kind::kFinishOldestWeight});
    }
    results_["away"] = double(usage().weights.away_bytes / kBytes);
    print_results();
  }

  std::optional<EvictionCost> eviction_cost(UnitId /*unit*/) const override {
    return std::nullopt;
  }

 private:
  enum class State { kWritten, kClean, kLeaving, kAway };
  struct Weight {
    State state = State::kWritten;
    double ready_seconds = 0;
  };

  void use_next(size_t result_bytes) {
    const bool is_forward = place_ < kCount;
    Weight& weight = weights_[in_use_ = is_forward ? place_ : 2 * kCount - 1 - place_];
    ++place_;
    weight.state = weight.state == State::kLeaving ? State::kClean : weight.state;
    const size_t away_bytes = weight.state == State::kAway ? kBytes : 0;
    const Phase phase = is_forward ? Phase::kForward : Phase::kBackward;
    planner_.arrive({phase, result_bytes, 1, result_bytes}, usage(), take_peak());
    while (make(planner_.next_move(usage(), *this, {away_bytes}))) {
    }
    results_["late"] += away_bytes > 0;
    while (weight.state == State::kAway) {
      make(planner_.move_for_use(usage(), kBytes, result_bytes), in_use_);
    }
    while (make(planner_.move_for_weights(usage()), extreme(/*is_away=*/true))) {
    }
    wait_until(weight.ready_seconds);
    planner_.depart(usage());
    use(result_bytes);
    weight.state = get_written_ ? State::kWritten : weight.state;
    now_ += kUseSeconds;
    planner_.note_op(kUseSeconds);
    in_use_ = kCount;
  }

  size_t next_use(size_t index) const {
    const size_t backward = 2 * kCount - 1 - index;
    return index >= place_ ? index : backward >= place_ ? backward : 2 * kCount + index;
  }

  // The one that is away and needed first, or here and needed last. kCount if there is none.
  size_t extreme(bool is_away) const {
    size_t best = kCount;
    for (size_t index = 0; index < kCount; ++index) {
      const State state = weights_[index].state;
      if (index != in_use_ && state != State::kLeaving && (state == State::kAway) == is_away &&
          (best == kCount || (next_use(index) < next_use(best)) == is_away)) {
        best = index;
      }
    }
    return best;
  }

  std::optional<Weights::One> describe(size_t index) const {
    if (index == kCount) {
      return std::nullopt;
    }
    const bool is_in_this_pass = next_use(index) < (place_ > kCount ? 2 * kCount : kCount);
    const bool is_clean = weights_[index].state != State::kWritten;
    return {{kBytes, next_use(index) - place_, is_in_this_pass, is_clean}};
  }

  Usage usage() const override {
    Usage usage;
    Weights& weights = usage.weights;
    for (const Weight& weight : weights_) {
      (weight.state == State::kAway ? weights.away_bytes : weights.resident_bytes) += kBytes;
      weights.leaving_bytes += weight.state == State::kLeaving ? kBytes : 0;
    }
    if (!copies_.empty()) {
      weights.oldest_copy = {kBytes, copies_.front().second};
    }
    const auto first = describe(extreme(/*is_away=*/true));
    weights.first_away = first && first->is_in_this_pass ? first : std::nullopt;
    weights.last_here = describe(extreme(/*is_away=*/false));
    usage.used_bytes = weights.resident_bytes;
    return usage;
  }

  bool make(const Move& move, size_t fetched = kCount) {
    planner_.note_move(move);
    if (move.kind == Move::Kind::kFetch) {
      weights_[fetched] = {State::kClean, copy(in_until_, kBytes)};
      ++results_["fetched"];
    } else if (move.kind == Move::Kind::kEvictWeight) {
      const size_t index = extreme(/*is_away=*/false);
      ++results_["evicted"];
      if (std::exchange(weights_[index].state, State::kAway) == State::kWritten) {
        weights_[index] = {State::kLeaving, copy(out_until_, kBytes)};
        copies_.emplace_back(index, move.due_seconds);
        ++results_["copied"];
      }
    } else if (move.kind == Move::Kind::kFinishOldestWeight) {
      if (Weight& weight = weights_[copies_.front().first]; weight.state == State::kLeaving) {
        wait_until(weight.ready_seconds);
        weight.state = State::kAway;
      }
      copies_.pop_front();
    }
    return move.kind != Move::Kind::kNone && move.kind != Move::Kind::kStuck;
  }

  const size_t limit_;
  const bool get_written_;
  Planner planner_{kAccelerator};
  std::vector<Weight> weights_{kCount};
  std::deque<std::pair<size_t, double>> copies_;  // With the time when each is due.
  size_t place_ = 0, in_use_ = kCount;
};

}  // namespace

int main(int /*count*/, char** arguments) {
  const auto number = [&](int index) { return std::stod(arguments[index]); };
  ToyWeights device(size_t(number(1)), number(2), number(3));
  for (size_t loss_bytes; std::cin >> loss_bytes;) {
    device.train(loss_bytes);
  }
}
