#include "prefetcher.h"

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

Prefetcher::Prefetcher(std::shared_ptr<Lane> of, const BackwardOrder& order) : lane(std::move(of)) {
  // With the nodes sorted, each search of the ledger's saves finds most of its path in the cache.
  std::vector<std::pair<size_t, compat::NodeKey>> nodes;
  for (const auto& [node, place] : order) {
    nodes.emplace_back(place, node);
  }
  std::sort(nodes.begin(), nodes.end());
  for (const auto& [place, node] : nodes) {
    for (auto [save, end] = lane->ledger->saves.equal_range(node); save != end; ++save) {
      uses_.push_back({place, save->second->weak_from_this()});
    }
  }
  for (const Use& use : uses_) {
    const auto record = use.record.lock();
    record->progress = progress_;
    record->last_place = use.place;
    record->expected_until = std::nullopt;
  }
}

std::vector<std::shared_ptr<Record>> Prefetcher::needed_for(const Use& use) {
  auto used = use.record.lock();
  if (!used) {
    return {};
  }
  auto records = with_sources({std::move(used)});
  for (const auto& record : records) {
    if (std::exchange(record->progress, progress_) != progress_) {
      record->last_place = 0;
      record->expected_until = std::nullopt;
    }
    record->last_place = std::max(record->last_place, use.place);
  }
  return records;
}

void Prefetcher::advance_to(size_t place) {
  place = progress_->place = std::max(progress_->place, place);
  Ledger& ledger = *lane->ledger;
  while (next_ < uses_.size() && uses_[next_].place < place) {
    ++next_;
  }
  expected_ = std::max(expected_, next_);
  while (expected_ < std::min(uses_.size(), next_ + lane->reach().expected_saves)) {
    const Use use = uses_[expected_++];
    for (const auto& record : needed_for(use)) {
      record->expected_until = use.place;
      marked_.push_back({use.place, record});
      if (record->state == State::kIdle) {
        ledger.set_state(*record, State::kExpected);
      }
    }
  }
  while (!marked_.empty() && marked_.front().place < place) {
    const auto record = marked_.front().record.lock();
    marked_.pop_front();
    if (record && record->state == State::kExpected && !record->is_claimed) {
      ledger.settle(*record);
    }
  }
  const auto forget_unless_needed = [](Record& record) {
    if (!record.is_needed()) {
      record.forget();
    }
    return record.is_needed() && !record.is_resident();
  };
  prune(arriving_, forget_unless_needed);
  prune(staged_, forget_unless_needed);
}

void Prefetcher::prefetch() {
  const Ledger& ledger = *lane->ledger;
  if (ledger.bytes(State::kAway) == 0) {
    return;
  }
  const auto reach = lane->reach();
  // A budget frees records during the pass too, so one that we have passed over may be away now.
  if (std::exchange(releases_, ledger.releases) != releases_ &&
      reach.expected_saves < uses_.size()) {
    prefetched_ = next_;
  }
  prefetched_ = std::max(prefetched_, next_);
  size_t nbytes = prune(arriving_, [](Record& record) { return record.state == State::kArriving; });
  for (; prefetched_ < std::min(uses_.size(), next_ + reach.prefetched_saves); ++prefetched_) {
    for (const auto& record : needed_for(uses_[prefetched_])) {
      if (record->state != State::kAway) {
        continue;
      }
      nbytes += record->nbytes;
      const bool urgent = prefetched_ < next_ + 3 * reach.expected_saves / 2;
      if (!reach.window.admits(arriving_.size() + 1, nbytes) || !start(*record, urgent)) {
        return stage();
      }
    }
  }
}

bool Prefetcher::start(Record& record, bool urgent) {
  if (!lane->admit(record.nbytes, urgent) || record.state != State::kAway || record.is_claimed) {
    return false;
  }
  const Claim claim(record);
  const ProfilerRange range("torch_storage_ext::prefetch");
  if (!record.copy->prefetch()) {
    staged_.push_back(record.weak_from_this());
    return false;
  }
  lane->ledger->set_state(record, State::kArriving);
  arriving_.push_back(record.weak_from_this());
  return true;
}

// What went on from the host to the disk is read one more window ahead.
void Prefetcher::stage() {
  const auto window = lane->tier->staging_window();
  if (!window) {
    return;
  }
  std::vector<std::weak_ptr<Record>> staged;
  size_t nbytes = 0;
  const size_t end = std::min(uses_.size(), prefetched_ + 4 * window->count);
  for (size_t i = prefetched_; i < end && window->admits(staged.size(), nbytes); ++i) {
    for (const auto& record : needed_for(uses_[i])) {
      if (record->state != State::kAway || record->is_claimed) {
        continue;
      }
      staged.push_back(record);
      if (window->admits(staged.size(), nbytes += record->nbytes)) {
        const Claim claim(*record);
        record->copy->stage();
      }
    }
  }
  staged_ = std::move(staged);
}

}  // namespace tse::offload
