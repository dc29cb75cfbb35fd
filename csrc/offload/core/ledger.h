// The books of one device's records.
#pragma once

#include <map>

#include "listener.h"
#include "offload/torch/nodes.h"
#include "record.h"
#include "watchlist.h"

namespace tse::offload {

// Counts the records by state, and knows which node saved which. It holds no record alive, and
// decides nothing.
class Ledger {
 public:
  // What is known of the time at which a node reads a record.
  struct Occasion {
    double forward_seconds = 0;  // How far the forward pass had come when it was saved.
    // What will be computed from it then, and has no record yet. It may be null.
    std::shared_ptr<const size_t> rebuilt_bytes{};
  };
  struct Save {
    Record* record;
    Occasion occasion;
  };
  using Saves = std::multimap<compat::NodeKey, Save>;

  // Says, while it lives, that a node will read a record.
  class Listing {
   public:
    Listing(std::shared_ptr<Record> record, compat::NodeKey node, Occasion occasion);
    Listing(Listing&&) = default;
    Listing& operator=(Listing&& other) noexcept {
      std::swap(record_, other.record_);
      std::swap(entry_, other.entry_);
      return *this;
    }
    ~Listing();

    const std::shared_ptr<Record>& record() const {
      return record_;
    }

   private:
    std::shared_ptr<Record> record_;
    Saves::iterator entry_;
  };

  // Says, while it lives, that plain autograd would hold so many more bytes than the records show.
  class Difference {
   public:
    Difference(std::shared_ptr<Ledger> ledger, int64_t nbytes) : ledger_(std::move(ledger)) {
      add(nbytes);
    }
    Difference(const Difference&) = delete;
    ~Difference() {
      add(-nbytes_);
    }

    void add(int64_t nbytes) {
      nbytes_ += nbytes;
      ledger_->difference_bytes_ += nbytes;
    }

   private:
    const std::shared_ptr<Ledger> ledger_;
    int64_t nbytes_ = 0;
  };

  Ledger(c10::Device on, std::shared_ptr<Listener> told) : device(on), listener(std::move(told)) {}

  size_t bytes(State state) const {
    return bytes_[size_t(state)];
  }
  size_t resident_bytes() const {
    return bytes(State::kShared) + bytes(State::kIdle) + bytes(State::kExpected) +
           bytes(State::kFixed) + bytes(State::kArriving);
  }
  // How much more plain autograd would hold, once the copies have finished.
  int64_t freed_bytes() const {
    return int64_t(bytes(State::kAway) + bytes(State::kDropped)) + difference_bytes_;
  }
  bool is_empty() const {
    return resident_bytes() == 0 && freed_bytes() == 0;
  }

  // The idle records and the arriving ones, by their numbers.
  const std::map<int64_t, Record*>& idle() const {
    return idle_;
  }
  const std::map<int64_t, Record*>& arriving() const {
    return arriving_;
  }
  // Null unless the record with this number is one of those.
  Record* evictable_record(int64_t number) const {
    const auto idle = idle_.find(number), arriving = arriving_.find(number);
    return idle != idle_.end()           ? idle->second
           : arriving != arriving_.end() ? arriving->second
                                         : nullptr;
  }
  const Saves& saves() const {
    return saves_;
  }

  // Finds the shared records that others have let go of, and settles them.
  void collect(size_t extra_scans = 0);

  // The numbers of the records that have become idle or begun to arrive, until they are forgotten.
  const std::vector<int64_t>& evictable() const {
    return evictable_;
  }
  void forget_evictable() {
    evictable_.clear();
  }
  // The records that have left since the last call, though the running backward pass needs them.
  std::vector<std::weak_ptr<Record>> take_departed() {
    return std::exchange(departed_, {});
  }

  const c10::Device device;
  const std::shared_ptr<Listener> listener;
  const Birthplace birthplace;

 private:
  friend class Record;
  void enter(Record& record);
  void leave(Record& record);

  std::array<size_t, kStates> bytes_{};
  int64_t difference_bytes_ = 0;
  std::map<int64_t, Record*> idle_, arriving_;
  Saves saves_;
  Watchlist<Record> shared_;
  std::vector<int64_t> evictable_;
  std::vector<std::weak_ptr<Record>> departed_;
};

}  // namespace tse::offload
