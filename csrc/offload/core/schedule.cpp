#include "schedule.h"

#include "offload/torch/nodes.h"

namespace tse::offload {
namespace {

// Removes the records for which `stays` is false, and the dead ones. Returns the others' bytes.
template <typename Predicate>
size_t prune(std::vector<std::weak_ptr<Record>>& records, Predicate stays) {
  size_t nbytes = 0;
  for (const auto& weak : std::exchange(records, {})) {
    if (const auto record = weak.lock(); record && stays(*record)) {
      records.push_back(weak);
      nbytes += record->nbytes;
    }
  }
  return nbytes;
}

}  // namespace

Schedule::Schedule(std::shared_ptr<Ledger> ledger, const BackwardOrder& order)
    : ledger_(std::move(ledger)) {
  // With the nodes sorted, each search of the ledger's saves finds most of its path in the cache.
  std::vector<std::pair<size_t, compat::NodeKey>> nodes;
  for (const auto& [node, place] : order) {
    nodes.emplace_back(place, node);
  }
  std::sort(nodes.begin(), nodes.end());
  for (const auto& [place, node] : nodes) {
    for (auto [save, end] = ledger_->saves().equal_range(node); save != end; ++save) {
      add_use(place, save->second.record->shared_from_this(), save->second.occasion);
    }
  }
}

void Schedule::add_use(
    size_t place, const std::shared_ptr<Record>& used, Ledger::Occasion occasion) {
  if (used->ledger != ledger_ || place < progress_->place) {
    return;
  }
  for (const auto& record : with_sources({used})) {
    Need& need = record->need;
    if (need.progress != progress_) {
      need = {progress_, {}};
    }
    const auto next = std::lower_bound(need.places.begin(), need.places.end(), place);
    if (next == need.places.end() || *next != place) {
      need.places.insert(next, place);
      uses_.emplace_hint(uses_.end(), place, Use{record, occasion});
    }
    if (record->state() == State::kAway) {
      fetches_.emplace_hint(fetches_.end(), place, Use{record, occasion});
    }
    expect(*record);
  }
}

void Schedule::end_use(Record& record) {
  if (auto& places = record.need.places; record.need.progress == progress_) {
    places.erase(std::remove(places.begin(), places.end(), progress_->place), places.end());
  }
}

void Schedule::expect(Record& record) {
  if (record.state() == State::kIdle && !record.is_claimed() && record.need.is_expected()) {
    record.settle();
  }
}

void Schedule::advance_to(size_t place, size_t nodes) {
  place = progress_->place = std::max(progress_->place, place);
  Records unexpected;
  for (; !uses_.empty() && uses_.begin()->first < place; uses_.erase(uses_.begin())) {
    if (auto record = uses_.begin()->second.record.lock()) {
      unexpected.push_back(std::move(record));
    }
  }
  size_t horizon = nodes == SIZE_MAX ? SIZE_MAX : place;
  for (size_t i = 0; i < nodes && horizon != SIZE_MAX; ++i) {
    const auto next = uses_.upper_bound(horizon);
    horizon = next == uses_.end() ? horizon : next->first;
  }
  const size_t before = std::exchange(progress_->horizon, horizon);
  // Settling a needed record drops nothing, so no other thread can come between.
  for (auto use = uses_.upper_bound(before); use != uses_.end() && use->first <= horizon; ++use) {
    if (const auto record = use->second.record.lock()) {
      expect(*record);
    }
  }
  for (auto use = uses_.upper_bound(horizon); use != uses_.end() && use->first <= before; ++use) {
    if (auto record = use->second.record.lock()) {
      unexpected.push_back(std::move(record));
    }
  }
  for (const auto& record : unexpected) {
    if (record->state() == State::kExpected && !record->is_claimed()) {
      record->settle();
    }
  }
  const auto forget_unless_needed = [](Record& record) {
    if (!record.need.next_place()) {
      record.forget();
    }
    return record.need.next_place() && !record.is_resident();
  };
  prune(arriving_, forget_unless_needed);
  prune(staged_, forget_unless_needed);
}

std::optional<size_t> Schedule::rise_before(size_t place, size_t max_uses) const {
  int64_t rise = 0, highest = 0;
  for (auto use = uses_.begin(); use != uses_.end() && use->first < place;) {
    int64_t ending = 0, passing = 0;
    for (const size_t at = use->first; use != uses_.end() && use->first == at; ++use) {
      if (max_uses-- == 0) {
        return std::nullopt;
      }
      const auto record = use->second.record.lock();
      if (record && record->need.progress == progress_ && !record->need.places.empty()) {
        const bool is_absent =
            record->state() == State::kAway || record->state() == State::kDropped;
        rise += is_absent && record->need.next_place() == at ? record->nbytes : 0;
        ending += record->need.places.back() == at ? record->nbytes : 0;
        const auto& rebuilt_bytes = use->second.occasion.rebuilt_bytes;
        passing = std::max<int64_t>(passing, rebuilt_bytes ? *rebuilt_bytes : 0);
      }
    }
    highest = std::max(highest, rise + passing);
    rise -= ending;
  }
  return size_t(highest);
}

void Schedule::prefetch(const Admits& admits, std::optional<Window> staging) {
  for (const auto& departed : ledger_->take_departed()) {
    const auto record = departed.lock();
    if (const auto place = record && record->need.progress == progress_ ? record->need.next_place()
                                                                        : std::nullopt) {
      const auto use = uses_.lower_bound(*place);
      add_use(*place, record, {use == uses_.end() ? 0 : use->second.occasion.forward_seconds});
    }
  }
  if (fetches_.empty()) {
    return;
  }
  size_t nbytes =
      prune(arriving_, [](Record& record) { return record.state() == State::kArriving; });
  // A budget may free memory in `admits`, which lets other threads in. So no iterator is kept.
  while (!fetches_.empty()) {
    const auto [place, use] = *fetches_.begin();
    const auto record = use.record.lock();
    if (record && record->state() == State::kAway && place >= progress_->place) {
      const plan::Fetch fetch{
          record->nbytes,
          ledger_->bytes(State::kAway),
          nbytes,
          arriving_.size(),
          forward_seconds() - use.occasion.forward_seconds,
          place <= progress_->horizon};
      if (!admits(place, fetch) || record->is_claimed()) {
        break;
      }
      if (!record->prefetch()) {
        staged_.push_back(record);
        break;
      }
      arriving_.push_back(record);
      nbytes += record->nbytes;
    }
    if (!fetches_.empty() && fetches_.begin()->second.record.lock() == record) {
      fetches_.erase(fetches_.begin());
    }
  }
  if (staging) {
    stage(*staging);
  }
}

void Schedule::stage(Window window) {
  Records records;
  size_t nbytes = 0;
  for (const auto& [place, use] : fetches_) {
    auto record = use.record.lock();
    if (!window.admits(records.size() + 1, nbytes += record ? record->nbytes : 0)) {
      break;
    }
    if (record) {
      records.push_back(std::move(record));
    }
  }
  staged_.assign(records.begin(), records.end());
  for (const auto& record : records) {
    if (record->state() == State::kAway && !record->is_claimed()) {
      const Claim claim(*record);
      record->copy()->stage();
    }
  }
}

}  // namespace tse::offload
