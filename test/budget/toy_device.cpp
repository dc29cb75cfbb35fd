// Drives the planner through training steps on a device that is only numbers.
//
//     toy_device LIMIT_BYTES LINK_SECONDS_PER_BYTE OFFLOADS < steps
//
// Each line of input is a step: the size of every record, and what the middle op needs beside it.
// A step has twelve layers. Each saves a record that is cheap to rebuild, one that is dear, and one
// that cannot be rebuilt. Each line of output is a step's results, as JSON.
#include <algorithm>
#include <array>
#include <cstdio>
#include <deque>
#include <iostream>
#include <map>
#include <string>

#include "offload/plan/planner.h"

namespace {

using namespace tse::plan;

constexpr size_t kLayers = 12, kKinds = 3;
constexpr double kOpSeconds = 1e-3;
constexpr std::array<std::optional<double>, kKinds> kRebuildSeconds{1e-5, 1e-3, std::nullopt};

class Toy final : public Device {
 public:
  Toy(size_t limit_bytes, double link, bool offloads)
      : limit_bytes_(limit_bytes), link_(link), planner_({offloads}) {}

  void train(size_t nbytes, size_t spike_bytes) {
    nbytes_ = nbytes;
    results_ = {};
    planner_.begin_step({limit_bytes_});
    planner_.note_link(link_);
    planner_.forget_units();
    for (size_t index = 0; index < kLayers * kKinds; ++index) {
      const bool is_middle = index == kLayers * kKinds / 2;
      use(nbytes + (is_middle ? spike_bytes : 0));
      records_[++newest_] = {index % kKinds};
      planner_.note_op(kOpSeconds);
      planner_.note_save(nbytes);
      planner_.offer(newest_);
      decide({Phase::kForward, index % kKinds, nbytes}, 0);
    }
    while (!records_.empty()) {
      const auto [unit, record] = *records_.rbegin();
      newest_read_ = unit;
      const bool is_gone = record.state == State::kGone;
      decide({Phase::kBackward, record.kind, nbytes}, is_gone ? nbytes : 0);
      use(is_gone ? 2 * nbytes : nbytes);
      records_.erase(unit);
      copies_.erase(
          std::remove_if(copies_.begin(), copies_.end(), [&](auto& c) { return c.first == unit; }),
          copies_.end());
    }
    planner_.end_step(take_peak());
    const auto& [peak, dropped, copied] = results_;
    std::printf(
        "{\"peak\": %zu, \"dropped\": [%d, %d, %d], \"copied\": [%d, %d, %d]}\n",
        peak,
        dropped[0],
        dropped[1],
        dropped[2],
        copied[0],
        copied[1],
        copied[2]);
  }

  std::optional<Quote> quote(UnitId unit) override {
    const auto found = records_.find(unit);
    if (found == records_.end() || found->second.state != State::kKept || unit == newest_read_) {
      return std::nullopt;
    }
    return Quote{Quote::Kind::kRecord, nbytes_, kRebuildSeconds[found->second.kind]};
  }

  bool can_allocate(const Sizes& /*sizes*/) override {
    return true;  // Nothing is stranded here.
  }
  size_t widest_gradient_bytes() override {
    return 0;
  }
  std::vector<Segment> segments() override {
    return {};
  }

 private:
  enum class State { kKept, kLeaving, kGone };
  struct Record {
    size_t kind;
    State state = State::kKept;
  };

  Level level() const {
    Level level;
    for (const auto& [unit, record] : records_) {
      level.resident_bytes += record.state == State::kKept ? nbytes_ : 0;
      level.leaving_bytes += record.state == State::kLeaving ? nbytes_ : 0;
      level.freed_bytes += record.state == State::kGone ? int64_t(nbytes_) : 0;
    }
    level.used_bytes = level.resident_bytes + level.leaving_bytes;
    if (!copies_.empty()) {
      level.oldest_copy = {nbytes_, copies_.front().second};
    }
    return level;
  }

  void use(size_t more_bytes) {
    peak_bytes_ = std::max(peak_bytes_, level().used_bytes + more_bytes);
    results_.peak_bytes = std::max(results_.peak_bytes, peak_bytes_);
  }

  Peak take_peak() {
    const size_t nbytes = std::max(peak_bytes_, level().used_bytes);
    peak_bytes_ = 0;
    return {nbytes, nbytes, nbytes};
  }

  void decide(const Site& site, size_t wanted_bytes) {
    planner_.arrive(site, level(), take_peak());
    for (Move move; (move = planner_.next_move(level(), *this, {wanted_bytes}, 0)).kind !=
                    Move::Kind::kDone;) {
      make(move);
    }
    planner_.depart(level());
  }

  void make(const Move& move) {
    if (move.kind == Move::Kind::kFinishOldestCopy) {
      records_.at(copies_.front().first).state = State::kGone;
      return copies_.pop_front();
    }
    Record& record = records_.at(move.unit);
    if (move.kind == Move::Kind::kDrop) {
      record.state = State::kGone;
      ++results_.dropped[record.kind];
    } else {
      record.state = State::kLeaving;
      copies_.emplace_back(move.unit, move.due_seconds);
      ++results_.copied[record.kind];
    }
  }

  const size_t limit_bytes_;
  const double link_;
  Planner planner_;
  std::map<UnitId, Record> records_;
  std::deque<std::pair<UnitId, double>> copies_;  // With the time when each is due.
  UnitId newest_ = 0, newest_read_ = 0;
  size_t nbytes_ = 0, peak_bytes_ = 0;
  struct {
    size_t peak_bytes;
    std::array<int, kKinds> dropped, copied;
  } results_{};
};

}  // namespace

int main(int /*count*/, char** arguments) {
  Toy device(std::stoull(arguments[1]), std::stod(arguments[2]), std::stoi(arguments[3]));
  for (size_t nbytes, spike_bytes; std::cin >> nbytes >> spike_bytes;) {
    device.train(nbytes, spike_bytes);
  }
}
