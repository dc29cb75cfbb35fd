#include "record.h"

#include <c10/util/flat_hash_map.h>

#include <thread>

#include "ledger.h"
#include "offload/torch/function_contexts.h"
#include "offload/torch/stream_watch.h"
#include "offload/torch/write_watch.h"
#include "storage.h"
#include "wrapper.h"

namespace tse::offload {
namespace {

// A record holds its storage, so no other storage can appear at an address in here. There is one
// table for the process, because a storage that two offloaders save has a single record.
ska::flat_hash_map<const c10::StorageImpl*, Record*>& records_by_storage() {
  static auto* records = new ska::flat_hash_map<const c10::StorageImpl*, Record*>;
  return *records;
}

// Inductor's CUDA graphs watch their outputs through weak references, and record later graphs over
// the memory of one that has died. Its next replay would then overwrite what those graphs hold.
bool may_belong_to_a_cuda_graph(const c10::Storage& storage) {
  const size_t count = compat::weak_reference_count(storage);
  return count > 0 &&
         count > size_t(WriteWatch::is_watched(storage)) + bool(existing_shadow(storage)) &&
         PyDict_GetItemString(PyImport_GetModuleDict(), "torch._inductor.cudagraph_trees");
}

// Whether the memory is the storage's alone, so that dropping the storage frees it, and nobody
// is known to have kept its address.
bool can_leave(const Record& record) {
  auto& storage = *record.storage().unsafeGetStorageImpl();
  const auto& data = compat::peek_data_ptr(storage);
  // Shared, mapped, pinned and copy-on-write host memory all come with a context of their own.
  const bool is_simple = storage.device_type() != c10::kCPU || data.get() == data.get_context();
  return storage.allocator() != nullptr && data.get() != nullptr && is_simple &&
         storage.nbytes() == record.nbytes && !may_belong_to_a_cuda_graph(record.storage()) &&
         !address_has_escaped(record.storage()) &&
         !a_context_points_into(data.get(), record.nbytes);
}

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

int64_t Record::next_number() {
  static int64_t last = 0;
  return ++last;
}

Record::Record(std::shared_ptr<Ledger> owner, size_t size)
    : ledger(std::move(owner)), nbytes(size), number(next_number()) {
  ledger->enter(*this);
}

Record::~Record() {
  ledger->leave(*this);
  records_by_storage().erase(storage_.unsafeGetStorageImpl());
}

void Record::set_state(State state) {
  ledger->leave(*this);
  state_ = state;
  ledger->enter(*this);
  check_state();
}

void Record::check_state() const {
  const bool is_copied = state_ == State::kAway || state_ == State::kArriving;
  TORCH_INTERNAL_ASSERT(bool(storage_) == is_resident());
  TORCH_INTERNAL_ASSERT(is_resident() || (has_left_ && !prepare_use_));
  TORCH_INTERNAL_ASSERT(!is_copied || copy_);
  TORCH_INTERNAL_ASSERT(state_ != State::kDropped || (rebuilder_ && !copy_));
  TORCH_INTERNAL_ASSERT(state_ != State::kFixed || (!copy_ && !rebuilder_));
}

void Record::hold(Arrival arrival) {
  storage_ = std::move(arrival.storage);
  prepare_use_ = std::move(arrival.prepare_use);
  records_by_storage()[storage_.unsafeGetStorageImpl()] = this;
  watch();
}

void Record::watch() {
  set_state(State::kShared);
  ledger->shared_.add(shared_from_this());
}

void Record::tell_attachments(void (Attachment::*event)(Record&)) {
  for (const auto& attachment : attachments_) {
    if (attachment) {
      ((*attachment).*event)(*this);
    }
  }
}

void Record::settle() {
  const bool can_come_back = copy_ || rebuilder_;
  if (can_come_back && !need.next_place()) {
    return release();
  }
  const bool was_shared = state_ == State::kShared;
  set_state(
      !can_come_back && !can_leave(*this) ? State::kFixed
      : need.is_expected()                ? State::kExpected
                                          : State::kIdle);
  if (was_shared) {
    tell_attachments(&Attachment::on_sole_owner);
  }
}

void Record::release() {
  wait_for_users(storage_);
  records_by_storage().erase(storage_.unsafeGetStorageImpl());
  has_left_ = true;
  prepare_use_ = nullptr;
  const auto released = std::exchange(storage_, {});
  set_state(copy_ ? State::kAway : State::kDropped);
  tell_attachments(&Attachment::on_release);
}

std::shared_ptr<Copy> Record::leave_for(Tier& tier) {
  if (state_ != State::kIdle || is_claimed_) {
    return nullptr;
  }
  const Claim claim(*this);
  // Other threads must not wait for this one, as they would if it stayed first among the idle.
  set_state(State::kExpected);
  try {
    const ProfilerRange range("torch_storage_ext::offload");
    wait_for_users(storage_);
    copy_ = tier.store(storage_);
  } catch (...) {
    set_state(State::kIdle);
    throw;
  }
  release();
  return copy_;
}

void Record::leave_for(std::shared_ptr<Rebuilder> rebuilder) {
  if (state_ == State::kIdle && !is_claimed_) {
    rebuilder_ = std::move(rebuilder);
    release();
  }
}

bool Record::prefetch() {
  const Claim claim(*this);
  const ProfilerRange range("torch_storage_ext::prefetch");
  if (state_ == State::kAway && copy_->prefetch()) {
    set_state(State::kArriving);
  }
  return state_ != State::kAway;
}

void Record::forget() {
  if (is_claimed_ || !copy_ || is_resident()) {
    return;
  }
  const Claim claim(*this);
  set_state(State::kAway);
  copy_->forget();
}

c10::Storage Record::load() {
  const Claim claim(*this);
  const bool is_copied_back = state_ == State::kAway || state_ == State::kArriving;
  const auto wait = is_copied_back ? ledger->listener->time_wait(nbytes) : nullptr;
  if (state_ == State::kDropped) {
    const ProfilerRange range("torch_storage_ext::recompute");
    const auto rebuilding = ledger->listener->time_rebuild(rebuilder_->seconds());
    hold(rebuilder_->rebuild());
    ledger->listener->on_rebuilt(nbytes);
  } else if (is_copied_back) {
    const ProfilerRange range("torch_storage_ext::fetch");
    hold(copy_->fetch());
  } else if (state_ == State::kIdle || state_ == State::kExpected) {
    watch();
  }
  if (prepare_use_) {
    prepare_use_(storage_);
  }
  return storage_;
}

c10::Storage Record::surrender() {
  const auto loaded = load();
  const Claim claim(*this);
  tell_attachments(&Attachment::on_surrender);
  std::exchange(rebuilder_, nullptr);
  std::exchange(copy_, nullptr);
  return loaded;
}

Records with_sources(Records records) {
  for (size_t i = 0; i < records.size(); ++i) {
    if (records[i]->state() != State::kDropped) {
      continue;
    }
    for (auto& source : records[i]->rebuilder()->sources()) {
      if (std::find(records.begin(), records.end(), source) == records.end()) {
        records.push_back(std::move(source));
      }
    }
  }
  return records;
}

Claim::Claim(Record& record) : record_(record.shared_from_this()) {
  while (record.is_claimed_) {
    TORCH_CHECK(
        !record.ledger->birthplace.is_inherited(),
        "this activation was being moved by the process that this one was forked from");
    const py::gil_scoped_release no_gil;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  record.is_claimed_ = true;
}

}  // namespace tse::offload
