// A call of torch's `checkpoint` inside a budget.
//
// Note [Regions]
// ~~~~~~~~~~~~~~
// Each save of a region's first run goes both to torch's frame, which keeps only a note of it, and
// to the engine, which keeps it like any other. So the region's records can stay, be offloaded or
// be replayed one by one. Dropping the region lets go of them all, at once and at any time before
// its first read. From then on torch answers the reads, by running the function again as it always
// does.
#pragma once

#include "audit.h"
#include "offload/core/saved_tensor.h"
#include "offload/observe/settings.h"
#include "offload/torch/nodes.h"
#include "unit.h"

namespace tse::offload {

class Region final : public Unit, public std::enable_shared_from_this<Region> {
 public:
  // Autograd holds one of these for each save of the first run.
  struct Save {
    std::shared_ptr<Region> region;
    std::shared_ptr<SavedTensor> kept;  // Null once the region is dropped.
    WriteWatch watch;
  };
  // Which node made a save, and when.
  struct Origin {
    compat::NodeKey node;
    double forward_seconds;
  };

  // `outer` is the region whose first run this one is inside, if there is one.
  explicit Region(std::shared_ptr<Region> outer);
  ~Region() override;

  // The first run. A region is priced on one device, and is dropped if it saves on another too.
  void belong_to(const std::shared_ptr<Ledger>& ledger);
  std::shared_ptr<Save> add(
      const at::Tensor& tensor, Origin origin, std::shared_ptr<SavedTensor> kept);
  // For a save that comes after the drop. Returns its bytes, if they are new and would have been
  // freed.
  size_t forgo(const at::Tensor& tensor);
  void close();

  bool is_kept() const {
    return !is_dropped_;
  }
  // Why it runs again whatever the memory. The cause is `kNone` if only memory can make it.
  const Doubt& doubt() const {
    return audit->reason();
  }
  std::optional<plan::EvictionCost> eviction_cost() override;
  void drop() override;
  // Of all that it has made and saved.
  size_t nbytes() const {
    return nbytes_;
  }

  // Null if torch has to answer. See Note [When a region may stay].
  std::shared_ptr<SavedTensor> read(const Save& save, bool reader_is_trusted);

  // How many second runs its reads have made needless.
  size_t runs_saved() const {
    return runs_saved_;
  }

  // The second run begins. Its time counts as lost for as long as the result lives.
  std::unique_ptr<Listener::Span> begin_second_run();
  void end_second_run() {
    *rebuilt_bytes_ = 0;  // They have records now.
  }
  // Of the first run's save with this index, or else of its last.
  Origin origin(size_t index) const;
  size_t saves() const {
    return origins_.size();
  }

  bool is_nested() const {
    return outer_ != nullptr;
  }

  const int64_t number = Record::next_number();
  const std::shared_ptr<Audit> audit;

 private:
  // The records that only this region's saves hold.
  Records own_records() const;
  // Whether anything that it read or saved has been written to or replaced.
  bool has_changed() const;
  // Looks for a new doubt, at the point where torch would run it again.
  bool may_stay(int pass);
  bool holds(const at::Tensor& tensor) const;
  static void all_let_go_of(const at::Tensor& tensor);
  double seconds() const;

  const std::shared_ptr<Region> outer_;
  std::shared_ptr<Ledger> ledger_;
  std::vector<std::weak_ptr<Save>> saves_;
  std::vector<Origin> origins_;
  std::optional<Surroundings> surroundings_;  // Of its call.
  size_t nbytes_ = 0, loose_bytes_ = 0;       // The second are in storages that have no record.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> counted_;  // During the first run.
  bool is_open_ = true, is_dropped_ = false, is_spent_ = false;
  std::optional<int> reading_pass_, checked_pass_;
  size_t runs_saved_ = 0;
  std::shared_ptr<void> ops_watch_;
  std::vector<Ledger::Listing> inputs_;
  const std::shared_ptr<size_t> rebuilt_bytes_ = std::make_shared<size_t>(0);
  std::optional<Ledger::Difference> forgone_;
  std::vector<std::shared_ptr<Copy>> leaving_;  // Dropping one would make the device wait for it.
};

}  // namespace tse::offload
