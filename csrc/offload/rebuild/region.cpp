#include "region.h"

#include "lineage.h"
#include "offload/torch/call_watch.h"
#include "offload/torch/hooks.h"
#include "offload/torch/references.h"

namespace tse::offload {
namespace {

using Cause = Doubt::Cause;

ska::flat_hash_set<Region*>& live_regions() {
  static auto* regions = new ska::flat_hash_set<Region*>;
  return *regions;
}

}  // namespace

Region::Region(std::shared_ptr<Region> outer)
    : audit(std::make_shared<Audit>(outer ? outer->audit.get() : nullptr)),
      outer_(std::move(outer)) {
  watch_refused_swaps(all_let_go_of);
  live_regions().insert(this);
}

Region::~Region() {
  live_regions().erase(this);
}

// Checkpointing alone would not refer to it.
void Region::all_let_go_of(const at::Tensor& tensor) {
  std::vector<std::shared_ptr<Region>> holders;
  for (Region* region : live_regions()) {
    if (region->holds(tensor)) {
      holders.push_back(region->shared_from_this());
    }
  }
  for (const auto& region : holders) {
    region->audit->doubt(Cause::kInputChanged);
    region->audit->drop_references();
    region->drop();
  }
}

bool Region::holds(const at::Tensor& tensor) const {
  if (is_open_ && !audit->is_of_this_thread()) {
    return false;  // That thread adds to the audit without the GIL.
  }
  return audit->refers_to(*tensor.unsafeGetTensorImpl()) ||
         std::any_of(saves_.begin(), saves_.end(), [&](const auto& each) {
           const auto save = each.lock();
           const at::Tensor* saved = save && save->kept ? &save->kept->peek() : nullptr;
           return saved &&
                  (saved->is_same(tensor) || (saved->is_view() && saved->_base().is_same(tensor)));
         });
}

void Region::belong_to(const std::shared_ptr<Ledger>& ledger) {
  if (!ledger_) {
    ledger_ = ledger;
  } else if (ledger_ != ledger) {
    audit->doubt(Cause::kTwoDevices);
  }
}

size_t Region::forgo(const at::Tensor& tensor) {
  const auto& storage = storage_under(tensor);
  const auto is_it = [&](const auto& each) {
    return each._unsafe_get_target() == storage.unsafeGetStorageImpl();
  };
  if (!is_plain_dense(tensor) || is_parameter(tensor) || audit->is_from_outside(storage)) {
    return 0;
  }
  counted_.erase(
      std::remove_if(
          counted_.begin(), counted_.end(), [](const auto& each) { return each.expired(); }),
      counted_.end());
  if (std::any_of(counted_.rbegin(), counted_.rend(), is_it)) {
    return 0;
  }
  counted_.push_back(storage.getWeakStorageImpl());
  nbytes_ += storage.nbytes();
  if (forgone_) {
    forgone_->add(int64_t(storage.nbytes()));
  }
  return storage.nbytes();
}

std::shared_ptr<Region::Save> Region::add(
    const at::Tensor& tensor, Origin origin, std::shared_ptr<SavedTensor> kept) {
  origins_.push_back(origin);
  auto save = std::make_shared<Save>(Save{shared_from_this()});
  audit->note_save(tensor);
  if (!kept || is_dropped_) {
    return save;
  }
  const Records records = kept->records();
  for (const auto& record : records) {
    if (!audit->is_from_outside(record->storage()) &&
        record->attach<Lineage>().join(shared_from_this())) {
      nbytes_ += record->nbytes;
    }
  }
  if (records.empty()) {
    loose_bytes_ += forgo(tensor);
  }
  if (is_plain_dense(tensor)) {
    save->watch = WriteWatch(storage_under(tensor));
  }
  save->kept = std::move(kept);
  saves_.push_back(save);
  if (audit->is_in_doubt()) {
    drop();
  }
  return save;
}

void Region::close() {
  is_open_ = false;
  surroundings_ = Surroundings::now(ledger_ ? ledger_->device : c10::kCPU);
  counted_ = {};
  *rebuilt_bytes_ = is_dropped_ ? nbytes_ : 0;
  // A second run reads the inputs when backward first reads from the region.
  for (auto& record : audit->close()) {
    if (!origins_.empty()) {
      inputs_.emplace_back(
          std::move(record),
          origins_.back().node,
          Ledger::Occasion{origins_.back().forward_seconds, rebuilt_bytes_});
    }
  }
  if (!audit->is_in_doubt() && has_changed()) {
    audit->doubt(Cause::kWrote, audit->first_writer());
  }
  if (outer_ && outer_->audit->is_in_doubt()) {
    audit->doubt(Cause::kOuterRegion);
  } else if (outer_ && audit->is_in_doubt()) {
    outer_->audit->doubt(doubt().cause, doubt().op);
  }
  if (audit->is_in_doubt()) {
    drop();
  } else if (
      !is_dropped_ && (!compat::kHasWriteBarrier || audit->has_custom_calls() ||
                       WriteWatch::has_met_an_unseen_op())) {
    // It slows every op a little, so it is only for where the barrier is missing, or is likely to
    // misjudge a kernel.
    ops_watch_ = watch_unobserved_ops();
  }
}

Records Region::own_records() const {
  ska::flat_hash_map<Record*, size_t> listings;
  for (const auto& listing : inputs_) {
    ++listings[listing.record().get()];
  }
  Records records;
  for (const auto& each : saves_) {
    const auto save = each.lock();
    for (auto& record : save && save->kept ? save->kept->records() : Records()) {
      if (++listings[record.get()] == record->listings()) {
        records.push_back(std::move(record));
      }
    }
  }
  return records;
}

bool Region::has_changed() const {
  ska::flat_hash_set<const Record*> only_ours;
  for (const auto& record : own_records()) {
    if (record->state() != State::kShared) {
      only_ours.insert(record.get());
    }
  }
  if (audit->inputs_have_changed([&](const Record& each) { return only_ours.count(&each) > 0; })) {
    return true;
  }
  ska::flat_hash_map<c10::TensorImpl*, size_t> loose;
  for (const auto& each : saves_) {
    const auto save = each.lock();
    if (!save || !save->kept) {
      continue;
    }
    // A small input that the program has replaced lives on in our saves of it.
    const at::Tensor& tensor = save->kept->peek();
    const bool is_replaced =
        save->kept->records().empty() && audit->must_last(storage_under(tensor)) &&
        compat::is_held_only_by(
            *tensor.unsafeGetTensorImpl(), ++loose[tensor.unsafeGetTensorImpl()]) &&
        compat::is_held_only_by(*storage_under(tensor).unsafeGetStorageImpl(), 1);
    if (is_replaced || save->kept->was_modified() || save->watch.was_written()) {
      return true;
    }
  }
  return false;
}

bool Region::may_stay(int pass) {
  // A region runs again once in a pass, however many of those inside it ask for their inputs.
  if (!audit->is_in_doubt() && (pass < 0 || std::exchange(checked_pass_, pass) != pass)) {
    if (is_open_) {
      audit->doubt(Cause::kUnfinished);
    } else if (is_spent_) {
      audit->doubt(Cause::kSpent);
    } else if (has_changed()) {
      // Its inputs go with the region around it.
      audit->doubt(outer_ && !outer_->is_kept() ? Cause::kOuterRegion : Cause::kInputChanged);
    } else if (!(surroundings_ == Surroundings::now(ledger_ ? ledger_->device : c10::kCPU))) {
      audit->doubt(Cause::kOtherSettings);
    } else if (outer_ && !outer_->may_stay(pass)) {
      audit->doubt(Cause::kOuterRegion);
    }
  }
  return !audit->is_in_doubt();
}

double Region::seconds() const {
  return origins_.empty() ? 0 : origins_.back().forward_seconds - origins_.front().forward_seconds;
}

std::optional<plan::EvictionCost> Region::eviction_cost() {
  if (is_dropped_ || reading_pass_ == compat::backward_pass_id()) {
    return std::nullopt;
  }
  plan::EvictionCost cost{
      is_open_ ? plan::EvictionCost::Kind::kOpenRegion : plan::EvictionCost::Kind::kRegion,
      loose_bytes_};
  // The replays that a second run makes needless count against its time.
  double own_seconds = seconds();
  for (const auto& record : own_records()) {
    const State state = record->state();
    cost.nbytes += state == State::kIdle || state == State::kExpected || state == State::kArriving
                       ? record->nbytes
                       : 0;
    own_seconds -= state == State::kDropped ? record->rebuilder()->seconds() : 0;
    if (state == State::kArriving) {  // Its copy would have been wasted.
      cost.kind = plan::EvictionCost::Kind::kReturned;
      cost.refetched_bytes += record->nbytes;
    }
  }
  cost.rebuild_seconds = std::max(own_seconds, 0.0);
  cost.region_bytes = nbytes_;
  return cost.nbytes > 0 || is_open_ ? std::optional(cost) : std::nullopt;
}

void Region::drop() {
  if (std::exchange(is_dropped_, true)) {
    return;
  }
  ops_watch_ = nullptr;
  const Records own = own_records();
  // What is held only to rebuild one of them goes too.
  for (const auto& record : with_sources(own)) {
    const auto* lineage = record->attached<Lineage>();
    for (const Record* each : {record.get(), lineage ? lineage->stand_in() : nullptr}) {
      if (each && each->state() == State::kAway && each->copy()->holds_its_source()) {
        leaving_.push_back(each->copy());
      }
    }
  }
  for (const auto& record : own) {
    if (record->state() == State::kShared && is_open_) {
      counted_.push_back(record->storage().getWeakStorageImpl());
    }
    record->forgo();
  }
  if (ledger_) {
    forgone_.emplace(ledger_, int64_t(nbytes_));
  }
  *rebuilt_bytes_ = nbytes_;
  // Letting go of a tensor lets other threads in, so all the saves are emptied first.
  std::vector<std::pair<std::shared_ptr<SavedTensor>, WriteWatch>> dropped;
  for (const auto& each : std::exchange(saves_, {})) {
    if (const auto save = each.lock()) {
      dropped.emplace_back(std::move(save->kept), std::move(save->watch));
    }
  }
}

std::shared_ptr<SavedTensor> Region::read(const Save& save, bool reader_is_trusted) {
  if (is_dropped_) {
    return nullptr;
  }
  WriteWatch::restore_barriers();
  const int pass = compat::backward_pass_id();
  // Each read outside a pass has a second run of its own.
  const bool is_first = pass < 0 || reading_pass_ != pass;
  if ((is_first && !may_stay(pass)) || !save.kept || save.kept->was_modified()) {
    audit->doubt(Cause::kInputChanged);
    drop();
    return nullptr;
  }
  runs_saved_ += is_first;
  reading_pass_ = pass < 0 ? reading_pass_ : pass;
  is_spent_ |= !reader_is_trusted;
  return save.kept;
}

std::unique_ptr<Listener::Span> Region::begin_second_run() {
  forgone_.reset();
  std::exchange(leaving_, {});
  if (!ledger_) {
    return nullptr;
  }
  ledger_->listener->on_rebuilt(nbytes_);
  return ledger_->listener->time_rebuild(seconds());
}

Region::Origin Region::origin(size_t index) const {
  return origins_.empty() ? Origin{} : origins_[std::min(index, origins_.size() - 1)];
}

}  // namespace tse::offload
