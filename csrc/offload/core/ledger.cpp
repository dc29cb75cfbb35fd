#include "ledger.h"

namespace tse::offload {

Ledger::Listing::Listing(std::shared_ptr<Record> record, compat::NodeKey node, Occasion occasion)
    : record_(std::move(record)) {
  auto& saves = record_->ledger->saves_;
  ++record_->listings_;
  entry_ = saves.emplace_hint(saves.end(), node, Save{record_.get(), occasion});
}

Ledger::Listing::~Listing() {
  if (record_) {
    --record_->listings_;
    record_->ledger->saves_.erase(entry_);
  }
}

void Ledger::enter(Record& record) {
  bytes_[size_t(record.state())] += record.nbytes;
  if (record.state() == State::kIdle || record.state() == State::kArriving) {
    auto& records = record.state() == State::kIdle ? idle_ : arriving_;
    records.emplace_hint(records.end(), record.number, &record);
    evictable_.push_back(record.number);
  } else if (!record.is_resident() && record.need.next_place()) {
    departed_.push_back(record.weak_from_this());
  }
}

void Ledger::leave(Record& record) {
  bytes_[size_t(record.state())] -= record.nbytes;
  if (record.state() == State::kIdle || record.state() == State::kArriving) {
    (record.state() == State::kIdle ? idle_ : arriving_).erase(record.number);
  }
}

void Ledger::collect(size_t extra_scans) {
  const auto is_ready = [](const Record& record) {
    return record.state() == State::kShared && !record.is_claimed() && record.is_sole_owner();
  };
  for (const auto& record : shared_.take(extra_scans, is_ready)) {
    if (is_ready(*record)) {
      record->settle();
    } else if (record->state() == State::kShared) {  // Another thread has read it meanwhile.
      shared_.add(record);
    }
  }
}

}  // namespace tse::offload
