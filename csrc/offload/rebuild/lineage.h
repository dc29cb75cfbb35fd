// What rebuilding knows about a record.
#pragma once

#include "offload/core/ledger.h"
#include "offload/observe/value.h"
#include "offload/plan/facts.h"

namespace tse::offload {

class Region;

// Programs hold a source through this, so that a clone can take its place for all of them at once.
struct SourcePin {
  std::shared_ptr<Record> record;
};

class Lineage final : public Attachment {
 public:
  static constexpr Slot kSlot = kForRebuilding;

  ~Lineage() override;

  // Joins the record to the value that its storage holds, if that is known. It may also begin to
  // hold a smaller source, which takes more memory than plain autograd until the record is dropped.
  static void link(Record& record, bool holds_stand_in);
  static void note_save(Record& record);
  // That smaller source, until the record is dropped.
  Record* stand_in() const {
    return stand_in_.get();
  }

  // What the storage holds, while that is known.
  const std::shared_ptr<Value>& value() const {
    return value_;
  }
  // The most that is rebuilt at once from this record.
  const plan::Chain& dependents() const {
    return dependents_;
  }
  void note_dependents(const plan::Chain& chain);
  // The region whose first run made and saved the record, if there is one.
  std::shared_ptr<Region> region() const {
    return region_.lock();
  }
  // Returns false if it has one already.
  bool join(const std::shared_ptr<Region>& region) {
    const bool is_first = region_.expired();
    region_ = is_first ? region : region_;
    return is_first;
  }
  // For a program that is to read the record.
  static std::shared_ptr<SourcePin> pin(const std::shared_ptr<Record>& record);

  void on_sole_owner(Record& record) override;
  void on_release(Record& record) override;
  void on_surrender(Record& record) override;

 private:
  void hold_smaller_source(Record& record);

  std::shared_ptr<Value> value_;
  std::weak_ptr<Region> region_;
  plan::Chain dependents_;
  std::weak_ptr<SourcePin> pin_;      // Alive while programs read this record.
  std::shared_ptr<Record> stand_in_;  // A smaller source that is held so that this can be dropped.
  std::optional<Ledger::Difference> unsaved_;  // Set if it is such a source, and no more than that.
};

}  // namespace tse::offload
