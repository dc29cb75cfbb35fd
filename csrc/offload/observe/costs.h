// How long ops take on one device, measured on the real work.
#pragma once

#include <c10/core/Event.h>
#include <c10/util/hash.h>

#include <tuple>
#include <unordered_map>

#include "observer.h"

namespace tse::offload {

// Calls of one op, with sizes within a factor of two, share a rate: the best that was seen, since
// whatever disturbs a measurement only makes it longer. An op is timed from the end of the engine's
// work after the op before it. The CPU's are timed by the clock, and an accelerator's by events,
// but only in the first steps, ever more rarely after them, and when new kinds of call turn up.
class Costs {
 public:
  explicit Costs(c10::Device device) : device_(device) {}

  // Takes in the events that have completed.
  void begin_step();
  // The next op starts now.
  void start();
  // An accelerator may have been made to wait during this op, so its time says nothing.
  void note_disturbance() {
    is_disturbed_ = true;
  }
  // The op has been launched. Returns the best estimate of its time.
  double stop(const OpCall& call);

 private:
  // An accelerator times each kind of call this often.
  static constexpr int kTimingsOfEachKind = 3;
  // In these, ops are held up by kernels that load and by memory that is mapped or pinned.
  static constexpr uint64_t kStepsThatAreAllTimed = 3;
  // For calls that have not been timed yet. These are about a large GPU's.
  static constexpr double kUntimedSecondsPerByte = 1e-12, kUntimedSecondsPerFlop = 1e-14;

  struct Work {
    double bytes = 0, flops = 0;
    double amount() const {
      return flops > 0 ? flops : bytes;
    }
  };
  // The op, and the powers of two of its bytes and of its arithmetic.
  using Key = std::tuple<size_t, int, int>;
  struct Kind {
    double seconds_per_amount = 0;
    int samples = 0;
  };
  // That of the largest call, which shows the device's speed best.
  struct Rate {
    double seconds_per_amount = 0, largest_amount = 0;

    void learn(double seconds_per_this_amount, double amount) {
      if (amount >= largest_amount) {
        *this = {seconds_per_this_amount, amount};
      }
    }
  };
  struct Sample {
    Key key;
    Work work;
    std::unique_ptr<c10::Event> began, ended;
  };

  static Work work_of(const OpCall& call);
  void learn(const Key& key, const Work& work, double seconds);
  void record(std::unique_ptr<c10::Event>& event) const;

  const c10::Device device_;
  std::unordered_map<Key, Kind, c10::hash<Key>> kinds_;
  // For a size that has not been timed, and for an op that has not. Until some have, only the ratio
  // of the last two means anything.
  std::unordered_map<size_t, Rate> by_op_;
  Rate per_byte_{kUntimedSecondsPerByte}, per_flop_{kUntimedSecondsPerFlop};
  uint64_t steps_ = 0;
  double began_seconds_ = 0;
  std::unique_ptr<c10::Event> began_;
  std::optional<c10::Stream> began_on_;
  std::deque<Sample> samples_;
  bool is_timing_ = true, wants_timing_ = true, can_time_ = true, is_disturbed_ = false;
};

}  // namespace tse::offload
