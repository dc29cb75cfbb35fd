// When one backward pass uses each of one device's records.
#pragma once

#include "backward_pass.h"
#include "ledger.h"

namespace tse::offload {

// It brings records back before they are asked for. It knows which nodes the pass will run and in
// what order, so nothing is read for a dead branch or for another graph. What was fetched for a
// node that then did not read it is dropped again.
class Schedule {
 public:
  // Whether to start the prefetch for the use at a place.
  using Admits = std::function<bool(size_t place, const plan::Fetch&)>;

  Schedule(std::shared_ptr<Ledger> ledger, const BackwardOrder& order);

  // The node at this place will read the record, although it had not saved it when the pass began.
  void add_use(size_t place, const std::shared_ptr<Record>& record, Ledger::Occasion occasion);
  // The pass has reached this place, unless it is past it. What the next `nodes` nodes read is not
  // to leave, and SIZE_MAX means all of them.
  void advance_to(size_t place, size_t nodes);
  // The current node has no more need of a record that it used only to rebuild another.
  void end_use(Record& record);
  void finish() {
    advance_to(SIZE_MAX, 0);
    ledger_->take_departed();
  }
  // When the forward pass saved what is being read now.
  double forward_seconds() const {
    return uses_.empty() ? 0 : uses_.begin()->second.occasion.forward_seconds;
  }

  // The most by which records will add to what is resident now, before the pass reaches `place`.
  // Nothing if more than `max_uses` come before that.
  std::optional<size_t> rise_before(size_t place, size_t max_uses) const;

  // Starts the next prefetches, for as long as `admits` does. What has gone on from the host to the
  // disk is read one more window ahead.
  void prefetch(const Admits& admits, std::optional<Window> staging);

 private:
  struct Use {
    std::weak_ptr<Record> record;
    Ledger::Occasion occasion;
  };
  using Uses = std::multimap<size_t, Use>;  // By place.

  void expect(Record& record);
  void stage(Window window);

  const std::shared_ptr<Ledger> ledger_;
  const std::shared_ptr<Need::Progress> progress_ = std::make_shared<Need::Progress>();
  Uses uses_;     // From the current node on, with the sources of dropped records.
  Uses fetches_;  // Those of the uses whose records were away.
  std::vector<std::weak_ptr<Record>> arriving_, staged_;
};

}  // namespace tse::offload
