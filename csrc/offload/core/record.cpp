#include "record.h"

#include <thread>
#include <unordered_map>

#include "offload/base/raw_tensors.h"
#include "offload/base/write_watch.h"
#include "offload/rebuild/value.h"
#include "offload/report/journal.h"

namespace tse::offload {
namespace {

// A record holds its storage, so no other storage can appear at an address in here. There is one
// table for the process, because a storage that two offloaders save has a single record.
std::unordered_map<const c10::StorageImpl*, Record*>& records_by_storage() {
  static auto* records = new std::unordered_map<const c10::StorageImpl*, Record*>;
  return *records;
}

// Inductor's CUDA graphs watch their outputs through weak references, and record later graphs over
// the memory of one that has died. Its next replay would then overwrite what those graphs hold.
bool may_belong_to_a_cuda_graph(const c10::Storage& storage) {
  const size_t count = compat::weak_reference_count(storage);
  return count > 0 && count > size_t(WriteWatch::is_watched(storage)) &&
         PyDict_GetItemString(PyImport_GetModuleDict(), "torch._inductor.cudagraph_trees");
}

// Whether the memory is the storage's alone, so that dropping the storage frees it.
bool can_leave(const Record& record) {
  auto& storage = *record.storage.unsafeGetStorageImpl();
  const auto& data = compat::peek_data_ptr(storage);
  // Shared, mapped, pinned and copy-on-write host memory all come with a context of their own.
  const bool is_simple = storage.device_type() != c10::kCPU || data.get() == data.get_context();
  return storage.allocator() != nullptr && data.get() != nullptr && is_simple &&
         storage.nbytes() == record.nbytes && !may_belong_to_a_cuda_graph(record.storage);
}

int64_t records_made = 0;

}  // namespace

std::shared_ptr<Record> Record::make(std::shared_ptr<Ledger> ledger, const c10::Storage& storage) {
  auto record = std::make_shared<Record>(std::move(ledger), storage.nbytes());
  record->hold({storage, nullptr});
  return record;
}

std::shared_ptr<Record> Record::holding(const c10::Storage& storage) {
  const auto found = records_by_storage().find(storage.unsafeGetStorageImpl());
  return found == records_by_storage().end() ? nullptr : found->second->shared_from_this();
}

int64_t Record::newest_position() {
  return records_made;
}

Record::Record(std::shared_ptr<Ledger> owner, size_t size)
    : ledger(std::move(owner)), nbytes(size), position(++records_made) {
  ledger->enter(*this);
}

Record::~Record() {
  ledger->leave(*this);
  ledger->stand_in_bytes -= is_stand_in ? nbytes : 0;
  records_by_storage().erase(storage.unsafeGetStorageImpl());
  if (value) {
    value->retire();
  }
}

void Record::hold(Arrival arrival) {
  storage = std::move(arrival.storage);
  prepare_use_ = std::move(arrival.prepare_use);
  records_by_storage()[storage.unsafeGetStorageImpl()] = this;
  watch();
}

void Record::watch() {
  ledger->set_state(*this, State::kShared);
  ledger->shared_.add(shared_from_this());
}

c10::Storage Record::load() {
  const Claim claim(*this);
  const bool is_copied_back = state == State::kAway || state == State::kArriving;
  const WaitTimer::Span wait(is_copied_back ? ledger->journal->waits() : nullptr, nbytes);
  if (state == State::kDropped) {
    const ProfilerRange range("torch_storage_ext::recompute");
    Journal::Replay replay(*ledger->journal, rebuilder->seconds());
    Arrival rebuilt = rebuilder->rebuild();
    hold(std::move(rebuilt));
    replay.finish();
    ledger->stats.add(Total::kRecomputed, nbytes);
  } else if (!is_resident()) {
    const ProfilerRange range("torch_storage_ext::fetch");
    hold(copy->fetch());
  } else if (state == State::kIdle || state == State::kExpected) {
    watch();
  }
  if (prepare_use_) {
    prepare_use_(storage);
  }
  return storage;
}

c10::Storage Record::surrender() {
  const auto loaded = load();
  const Claim claim(*this);
  if (const auto readers = std::exchange(pin, {}).lock()) {
    auto clone = make(ledger, clone_storage(loaded));
    readers->record = std::move(clone);
  }
  if (const auto known = std::exchange(value, nullptr)) {
    known->spoil();
    known->retire();
  }
  std::exchange(rebuilder, nullptr);
  std::exchange(copy, nullptr);
  return loaded;
}

void Record::release() {
  records_by_storage().erase(storage.unsafeGetStorageImpl());
  ledger->set_state(*this, copy ? State::kAway : State::kDropped);
  ++ledger->releases;
  has_left = true;
  if (ticket) {
    ticket->note_departure(copy ? Fate::kOffloaded : Fate::kRecomputed);
  }
  prepare_use_ = nullptr;
  count_as(std::nullopt);
  const auto released = std::exchange(storage, {});
  const auto no_longer_needed = std::exchange(stand_in, nullptr);
}

void Record::forget() {
  if (is_claimed || !copy || is_resident()) {
    return;
  }
  const Claim claim(*this);
  ledger->set_state(*this, State::kAway);
  copy->forget();
}

void Record::count_as(std::optional<Reason> reason) {
  if (kept_as) {
    ledger->stats.add_kept(*kept_as, -int64_t(nbytes));
  }
  if ((kept_as = reason)) {
    ledger->stats.add_kept(*kept_as, int64_t(nbytes));
    if (ticket) {
      ticket->note_reason(*kept_as);
    }
  }
}

std::vector<std::shared_ptr<Record>> with_sources(std::vector<std::shared_ptr<Record>> records) {
  for (size_t i = 0; i < records.size(); ++i) {
    if (records[i]->state != State::kDropped) {
      continue;
    }
    for (auto& source : records[i]->rebuilder->sources()) {
      if (std::find(records.begin(), records.end(), source) == records.end()) {
        records.push_back(std::move(source));
      }
    }
  }
  return records;
}

Claim::Claim(Record& record) : record_(record.shared_from_this()) {
  while (record.is_claimed) {
    TORCH_CHECK(
        !record.ledger->birthplace.is_inherited(),
        "this activation was being moved by the process that this one was forked from");
    const py::gil_scoped_release no_gil;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  record.is_claimed = true;
}

Ledger::Ledger(c10::Device on, Stats totals, Reason idle_reason)
    : device(on),
      stats(std::move(totals)),
      journal(std::make_shared<Journal>(device, stats)),
      idle_reason_(idle_reason) {}

void Ledger::enter(Record& record) {
  bytes_[size_t(record.state)] += record.nbytes;
  if (record.state == State::kIdle) {
    idle_.emplace_hint(idle_.end(), Key(record.rank, record.position), &record);
  }
}

void Ledger::leave(Record& record) {
  bytes_[size_t(record.state)] -= record.nbytes;
  if (record.state == State::kIdle) {
    idle_.erase({record.rank, record.position});
  }
}

void Ledger::set_state(Record& record, State state) {
  leave(record);
  record.state = state;
  record.rank = Record::kUnranked;
  enter(record);
}

void Ledger::set_rank(Record& record, int rank) {
  leave(record);
  record.rank = rank;
  enter(record);
}

std::shared_ptr<Record> Ledger::idle_from(Key key) const {
  const auto found = idle_.lower_bound(key);
  return found == idle_.end() ? nullptr : found->second->shared_from_this();
}

std::shared_ptr<Record> Ledger::last_idle() const {
  return idle_.empty() ? nullptr : idle_.rbegin()->second->shared_from_this();
}

void Ledger::collect(size_t extra_scans) {
  const auto is_ready = [](const Record& record) {
    return record.state == State::kShared && !record.is_claimed && record.is_sole_owner();
  };
  for (const auto& record : shared_.take(extra_scans, is_ready)) {
    if (is_ready(*record)) {
      settle(*record);
    } else if (record->state == State::kShared) {  // Another thread has read it meanwhile.
      shared_.add(record);
    }
  }
}

void Ledger::settle(Record& record) {
  if (record.value) {
    record.value->seal();
  }
  if (!record.can_come_back() && !can_leave(record)) {
    set_state(record, State::kFixed);
  } else if (record.can_come_back() && !record.is_needed()) {
    return record.release();
  } else {
    set_state(record, record.is_expected() ? State::kExpected : State::kIdle);
  }
  if (record.kept_as) {
    record.count_as(record.state == State::kFixed ? Reason::kNotOwned : idle_reason_);
  }
}

}  // namespace tse::offload
