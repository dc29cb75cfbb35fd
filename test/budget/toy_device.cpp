// Drives the planner through training steps on a device that is only numbers.
//
//     toy_device LIMIT CAPACITY LINK_SECONDS_PER_BYTE OFFLOADS HAS_REGIONS IS_CPU BASE < steps
//
// A limit of -1 is the default. Each line of input is a step: the size of every record, what the
// loss needs beside them, whether the loss then runs out of memory, and what the end of backward
// needs. A step has twelve layers. Each saves a record that is cheap to rebuild, one that is dear,
// and one that cannot be rebuilt. With regions, the first two form one, and the third is its input.
// Each line of output is a step's results, as the members of a JSON object.
#include <array>
#include <cassert>
#include <deque>

#include "toy_machine.h"

namespace {

using namespace tse::plan;
using Kind = EvictionCost::Kind;

constexpr int kLayers = 12;
enum RecordKind { kCheap, kDear, kOpaque, kKinds };
constexpr double kOpSeconds = 1e-3;
const std::array<std::optional<double>, kKinds> kRebuildSeconds{1e-5, 1e-3, std::nullopt};
const std::array<std::string, kKinds> kNames{"cheap", "dear", "opaque"};

class Toy final : public ToyMachine {
 public:
  Toy(Traits traits, StepStart start, double link, bool has_regions)
      : ToyMachine(link), start_(start), has_regions_(has_regions), planner_(traits) {}

  void train(size_t nbytes, size_t loss_bytes, bool fails, size_t last_bytes) {
    nbytes_ = nbytes;
    results_ = {};
    now_ = out_until_ = in_until_ = 0;
    planner_.begin_step(start_);
    planner_.forget_units();
    forward();
    results_["kept"] = double(usage().used_bytes);
    results_["forward peak"] = results_["peak"];
    results_["mode"] = double(planner_.mode());
    use(loss_bytes);
    if (fails) {
      decide({Phase::kBetween});
      planner_.note_failure();
    } else {
      backward();
      decide({Phase::kBackward, kKinds});
      use(last_bytes);
      planner_.end_step(take_peak());
    }
    records_.clear();
    copies_.clear();
    take_peak();
    results_["pinned"] = double(pinned_bytes_);
    print_results();
  }

  std::optional<EvictionCost> eviction_cost(UnitId unit) const override {
    if (records_.count(unit) == 0) {  // It is a region, or it is gone.
      const size_t nbytes = nbytes_ * (is_kept(unit + 1) + is_kept(unit + 2));
      const bool is_region = has_regions_ && unit % kIdsOfALayer == 1 && nbytes > 0;
      return is_region ? std::optional(EvictionCost{Kind::kRegion, nbytes, 2 * kOpSeconds})
                       : std::nullopt;
    }
    EvictionCost cost{Kind::kRecord, nbytes_, kRebuildSeconds[records_.at(unit).kind]};
    if (has_regions_ && records_.at(unit).kind != kOpaque) {  // As in a layer of fused kernels.
      cost.rebuild_seconds.reset();
      cost.region_bytes = 2 * nbytes_;
    }
    cost.must_pin = bytes(State::kAway) + bytes(State::kLeaving) + nbytes_ > pinned_bytes_;
    return is_kept(unit) ? std::optional(cost) : std::nullopt;
  }

 private:
  static constexpr UnitId kIdsOfALayer = 4;  // Its input, its region, and the region's records.
  enum class State { kKept, kLeaving, kAway, kArriving, kDropped };
  struct Record {
    RecordKind kind;
    double saved_seconds, ready_seconds = 0;
    State state = State::kKept;
  };

  void forward() {
    for (UnitId layer = 0; layer < kLayers * kIdsOfALayer; layer += kIdsOfALayer) {
      save(layer, kOpaque);
      if (has_regions_) {
        planner_.note_region();
      }
      save(layer + 2, kCheap);
      save(layer + 3, kDear);
      planner_.offer(layer + 1);
    }
  }

  void save(UnitId unit, RecordKind kind) {
    use(nbytes_);
    now_ += kOpSeconds;
    planner_.note_op(kOpSeconds);
    planner_.note_save(nbytes_);
    records_[unit] = {kind, now_};
    if (has_regions_ && kind != kOpaque && !planner_.keeps_regions()) {
      records_[unit].state = State::kDropped;
    }
    planner_.offer(unit);
    decide({Phase::kForward, uint64_t(kind), nbytes_});
  }

  void backward() {
    while (!records_.empty()) {
      auto& [unit, record] = *records_.rbegin();
      reading_ = unit;
      planner_.note_backward_at(record.saved_seconds);
      const bool is_gone = record.state == State::kAway || record.state == State::kDropped;
      decide({Phase::kBackward, uint64_t(record.kind), nbytes_, nbytes_}, {is_gone * nbytes_});
      if (record.state == State::kAway) {
        fetch(record);
        ++results_["late"];
      }
      wait_until(record.ready_seconds);
      record.state = State::kArriving;
      prefetch(record.saved_seconds);
      planner_.depart(usage());
      use(nbytes_);
      now_ += 2 * kOpSeconds;
      if (!copies_.empty() && copies_.back().first == unit) {
        copies_.pop_back();
      }
      records_.erase(reading_);
    }
    reading_ = -1;
  }

  void prefetch(double forward_seconds) {
    for (auto next = records_.rbegin(); next != records_.rend(); ++next) {
      if (Record& record = next->second; record.state == State::kAway) {
        Fetch wish{nbytes_, bytes(State::kAway), bytes(State::kArriving)};
        wish.seconds_ahead = forward_seconds - record.saved_seconds;
        wish.rise_bytes = nbytes_;
        Move move;
        do {
          make(
              move = planner_.is_time_for(wish) ? planner_.move_for(wish, usage(), *this) : Move{});
        } while (move.kind != Move::Kind::kNone && move.kind != Move::Kind::kFetch);
        if (move.kind == Move::Kind::kNone) {
          return;
        }
        fetch(record);
        ++results_["prefetched"];
      }
    }
  }

  void fetch(Record& record) {
    record.state = State::kArriving;
    record.ready_seconds = copy(in_until_, nbytes_);
  }

  bool is_kept(UnitId unit) const {
    return unit != reading_ && records_.count(unit) && records_.at(unit).state == State::kKept;
  }

  size_t bytes(State state) const {
    const auto is_in_it = [&](const auto& entry) { return entry.second.state == state; };
    return nbytes_ * size_t(std::count_if(records_.begin(), records_.end(), is_in_it));
  }

  Usage usage() const override {
    Usage usage;
    usage.resident_bytes = bytes(State::kKept) + bytes(State::kArriving);
    usage.leaving_bytes = bytes(State::kLeaving);
    usage.used_bytes = start_.base_bytes + usage.resident_bytes + usage.leaving_bytes;
    usage.freed_bytes = int64_t(bytes(State::kAway) + bytes(State::kDropped));
    usage.copy_count = copies_.size();
    if (!copies_.empty()) {
      usage.oldest_copy = {nbytes_, copies_.front().second};
    }
    return usage;
  }

  void decide(const DecisionPoint& point, Demand demand = {}) {
    planner_.arrive(point, usage(), take_peak());
    Move move;
    do {
      move = planner_.next_move(usage(), *this, demand);
      const Move again = planner_.next_move(usage(), *this, demand);
      assert(again.kind == move.kind && again.candidate.unit == move.candidate.unit);
      make(move);
    } while (move.kind != Move::Kind::kNone && move.kind != Move::Kind::kStuck);
    planner_.depart(usage());
  }

  void make(const Move& move) {
    planner_.note_move(move);
    const UnitId unit = move.candidate.unit;
    if (move.kind == Move::Kind::kMeasureLink) {
      planner_.note_link(link_);
    } else if (move.kind == Move::Kind::kFinishOldestCopy) {
      if (const auto found = records_.find(copies_.front().first); found != records_.end()) {
        wait_until(found->second.ready_seconds);
        found->second.state = found->first == reading_ ? State::kKept : State::kAway;
      }
      copies_.pop_front();
    } else if (move.kind == Move::Kind::kCopy) {
      Record& record = records_.at(unit);
      record.state = State::kLeaving;
      record.ready_seconds = copy(out_until_, nbytes_);
      pinned_bytes_ = std::max(pinned_bytes_, bytes(State::kAway) + bytes(State::kLeaving));
      copies_.emplace_back(unit, move.due_seconds);
      ++results_["copied " + kNames[record.kind]];
    } else if (move.kind == Move::Kind::kDrop && records_.count(unit)) {
      records_.at(unit).state = State::kDropped;
      ++results_["dropped " + kNames[records_.at(unit).kind]];
    } else if (move.kind == Move::Kind::kDrop) {
      for (const UnitId each : {unit + 1, unit + 2}) {
        if (is_kept(each)) {
          records_.at(each).state = State::kDropped;
        }
      }
      ++results_["dropped region"];
    }
  }

  const StepStart start_;
  const bool has_regions_;
  Planner planner_;
  std::map<UnitId, Record> records_;
  std::deque<std::pair<UnitId, double>> copies_;  // With the time when each is due.
  UnitId reading_ = -1;
  size_t nbytes_ = 0, pinned_bytes_ = 0;
};

}  // namespace

int main(int /*count*/, char** arguments) {
  const auto number = [&](int index) { return std::stod(arguments[index]); };
  Traits traits = number(6) ? kCpu : kAccelerator;
  traits.offloads = number(4);
  const auto limit = number(1) < 0 ? std::nullopt : std::optional(size_t(number(1)));
  Toy device(traits, {limit, size_t(number(2)), size_t(number(7))}, number(3), number(5));
  for (size_t nbytes, loss_bytes, fails, last_bytes;
       std::cin >> nbytes >> loss_bytes >> fails >> last_bytes;) {
    device.train(nbytes, loss_bytes, fails, last_bytes);
  }
}
