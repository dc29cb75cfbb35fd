#include "journal.h"

#include <c10/util/ScopeExit.h>

#include "offload/torch/callers.h"
#include "offload/torch/nodes.h"
#include "offload/torch/raw_tensors.h"

namespace tse::offload {
namespace {

using plan::less_by;

constexpr size_t kMaxStorages = 1 << 14;
constexpr size_t kMaxTimelinePoints = 1 << 12;

const char* maker_of(const at::Tensor& tensor) {
  const auto* node = (tensor.is_view() ? tensor._base() : tensor).grad_fn().get();
  const char* name = compat::lasting_name(node);
  // `matmul` reshapes its result with a view that autograd does not track as one.
  const bool is_view = name != nullptr && std::strcmp(name, "UnsafeViewBackward0") == 0;
  return is_view && node->next_edge(0).function
             ? compat::lasting_name(node->next_edge(0).function.get())
             : name;
}

// What all saves of one storage have in common, and keep alive. Null if there is no such thing.
const void* identity_of(const at::Tensor& tensor) {
  if (const auto& storage = tensor.unsafeGetTensorImpl()->unsafe_storage()) {
    return storage.unsafeGetStorageImpl();
  }
  return tensor.grad_fn() ? nullptr : tensor.unsafeGetTensorImpl();
}

Interval merged(const Interval& first, const Interval& second) {
  Interval both = first.peak_bytes >= second.peak_bytes ? first : second;
  both.end_seconds = second.end_seconds;
  both.held_bytes = std::min(first.held_bytes, second.held_bytes);
  const auto growing_bytes = [](const Interval& each) {
    return each.needed_bytes - int64_t(each.gradient_bytes);
  };
  const Interval& neediest = growing_bytes(first) >= growing_bytes(second) ? first : second;
  both.needed_bytes = neediest.needed_bytes;
  both.chunk_bytes = neediest.chunk_bytes;
  both.gradient_bytes = neediest.gradient_bytes;
  return both;
}

}  // namespace

// A record's part in the stats and in the step.
class Journal::Notes final : public Attachment {
 public:
  static constexpr Slot kSlot = kForTheReport;

  static Journal& journal_of(const Record& record) {
    return static_cast<Journal&>(*record.ledger->listener);
  }

  void on_sole_owner(Record& record) override {
    if (kept_as) {
      count_as(
          record,
          record.state() == State::kFixed ? Reason::kNotOwned : journal_of(record).idle_reason_);
    }
  }

  void on_release(Record& record) override {
    if (ticket) {
      ticket->note_departure(record.copy() ? Fate::kOffloaded : Fate::kRecomputed);
    }
    count_as(record, std::nullopt);
  }

  void on_forgone(Record& record) override {
    if (ticket) {
      ticket->note_departure(Fate::kRecomputed);
    }
    count_as(record, std::nullopt);
  }

  // Counts its bytes in `stats.bytes_kept` under this reason, in place of the last one.
  void count_as(const Record& record, std::optional<Reason> reason) {
    if (kept_as) {
      journal_of(record).stats_.add_kept(*kept_as, -int64_t(record.nbytes));
    }
    if ((kept_as = reason)) {
      journal_of(record).stats_.add_kept(*kept_as, int64_t(record.nbytes));
      if (ticket) {
        ticket->note_reason(*kept_as);
      }
    }
  }

  std::optional<Reason> kept_as;
  std::shared_ptr<Ticket> ticket;  // Null if no forward pass has saved it.
};

void Journal::count_save(Record& record) {
  if (auto& notes = record.attach<Notes>(); !notes.kept_as) {
    notes.count_as(record, Reason::kInUse);
  }
}

void Journal::note_stuck(const Ledger& ledger) {
  // Those before one that has been marked were marked with it.
  for (auto entry = ledger.idle().rbegin(); entry != ledger.idle().rend(); ++entry) {
    auto& notes = entry->second->attach<Notes>();
    if (notes.kept_as != Reason::kFits) {
      break;
    }
    notes.count_as(*entry->second, Reason::kCannotLeave);
  }
}

std::unique_ptr<Listener::Span> Journal::time_wait(size_t copy_bytes) {
  return is_open_ && step_->waits ? step_->waits->time(copy_bytes) : nullptr;
}

std::unique_ptr<Listener::Span> Journal::time_wait_for_weight(size_t nbytes) {
  struct ByTheClock final : Span {
    explicit ByTheClock(std::shared_ptr<StepFacts> of) : step(std::move(of)) {}
    ~ByTheClock() override {
      step->weight_seconds += now_seconds() - began_seconds;
    }

    const std::shared_ptr<StepFacts> step;
    const double began_seconds = now_seconds();
  };
  if (!is_open_ || device_.is_cpu()) {
    return is_open_ ? std::make_unique<ByTheClock>(step_) : nullptr;
  }
  auto& waits = step_->weight_waits;
  return (waits ? waits : waits = std::make_shared<WaitTimer>(device_, 0))->time(nbytes);
}

void Journal::note_weight_trip(size_t nbytes, bool is_outward) {
  if (is_open_) {
    (is_outward ? step_->sent_weight_bytes : step_->fetched_weight_bytes) += nbytes;
  }
}

std::unique_ptr<Listener::Span> Journal::time_rebuild(double estimated_seconds) {
  // What is lost inside a rebuild, to the disk or to the rebuilding of sources, is counted there.
  struct ByTheClock final : Span {
    ByTheClock(std::shared_ptr<StepFacts> of, Stats totals)
        : step(std::move(of)), stats(std::move(totals)), began_seconds(own_clock()) {}
    ~ByTheClock() override {
      step->replay_seconds += std::max(own_clock() - began_seconds, 0.0);
    }
    double own_clock() const {
      return now_seconds() - stats.stall_seconds() - step->replay_seconds;
    }

    const std::shared_ptr<StepFacts> step;
    const Stats stats;
    const double began_seconds;
  };
  if (is_open_ && !device_.is_cpu()) {
    step_->replay_seconds += estimated_seconds;
  }
  return is_open_ && device_.is_cpu() ? std::make_unique<ByTheClock>(step_, stats_) : nullptr;
}

void Journal::begin_step(
    const Reading& reading, std::optional<Terms> terms, std::shared_ptr<WaitTimer> waits) {
  disk_seconds_before_ = stats_.stall_seconds();
  failed_bytes_before_ = stats_.failed_write_bytes();
  step_ = std::make_shared<StepFacts>();
  const plan::Weights& weights = reading.usage.weights;
  step_->state_bytes = less_by(reading.usage.used_bytes, weights.resident_bytes);
  step_->state_tensor_bytes = int64_t(tensor_bytes_ = reading.tensor_bytes);
  step_->managed_bytes = weights.resident_bytes + weights.away_bytes;
  step_->largest_weight_bytes = weights.largest_bytes;
  step_->terms = terms;
  step_->waits = std::move(waits);
  step_->number = ++step_number_;
  is_open_ = true;
  began_seconds_ = now_seconds();
  interval_ = {};
  interval_.weight_bytes = weights.resident_bytes;
  loss_after_.reset();
  loss_sum_bytes_ = 0;
  coming_gradients_.clear();
  evictable_bytes_ = 0;
  node_ = nullptr;
  intervals_ = 0;
  intervals_per_point_ = 1;
}

void Journal::end_step(const Reading& reading, double forward_seconds) {
  const double stalled = stats_.stall_seconds();
  const int64_t failed = device_.is_cpu() ? stats_.failed_write_bytes() - failed_bytes_before_ : 0;
  if (!is_open_) {
    last_step_ = nullptr;  // The step ran on other devices.
    return;
  }
  note_peak(reading);
  end_interval();
  is_open_ = false;
  step_->disk_seconds = std::max(stalled - disk_seconds_before_, 0.0);
  step_->forward_seconds = forward_seconds;
  step_->failed_write_bytes = std::max<int64_t>(failed, 0);
  last_step_ = step_;
  if (!fullest_step_ || step_->peak.peak_bytes >= fullest_step_->peak.peak_bytes) {
    fullest_step_ = step_;
  }
}

std::shared_ptr<Ticket> Journal::ticket_for(
    const at::Tensor& tensor, size_t nbytes, Record* record, Reason reason) {
  Notes* notes = record != nullptr ? &record->attach<Notes>() : nullptr;
  if (notes != nullptr && notes->ticket) {
    return notes->ticket;
  }
  const void* key = identity_of(tensor);
  const auto known = unrecorded_.find(key);
  auto ticket = known != unrecorded_.end() ? known->second.lock()
                                           : std::make_shared<Ticket>(shared_from_this(), nbytes);
  if (record != nullptr) {
    if (std::exchange(ticket->key_, nullptr) != nullptr) {
      unrecorded_.erase(known);
    }
    ticket->count_as(maker_of(tensor) == nullptr ? &outside_bytes_ : nullptr);
    notes->ticket = ticket;
  } else if (known == unrecorded_.end()) {
    ticket->count_as(reason == Reason::kSmall ? &small_bytes_ : &other_unrecorded_bytes_);
    if ((ticket->key_ = key) != nullptr) {
      unrecorded_.emplace(key, ticket);
    }
  }
  return ticket;
}

std::shared_ptr<Ticket> Journal::note_save(
    const at::Tensor& tensor, size_t nbytes, Record* record, Reason reason) {
  if (!is_open_ || compat::backward_pass_id() >= 0) {
    return nullptr;
  }
  auto ticket = ticket_for(tensor, nbytes, record, reason);
  // A storage that two offloaders save belongs to the first.
  if (ticket->journal_.get() == this && ticket->entry() == nullptr) {
    add_entry(*ticket, tensor, reason);
  }
  return ticket;
}

void Journal::add_entry(Ticket& ticket, const at::Tensor& tensor, Reason reason) {
  // Asking a subclass for its sizes could run Python, and a nested tensor has none.
  const auto& impl = *tensor.unsafeGetTensorImpl();
  const bool has_shape = !tensor.is_nested() && !impl.has_symbolic_sizes_strides();
  const char* maker = maker_of(tensor);
  StepFacts& step = *step_;
  interval_.number = step.count++;
  ticket.step_ = step_number_;
  ticket.entry_ = std::make_shared<SavedStorage>(SavedStorage{
      interval_.number,
      ticket.nbytes_,
      c10::DimVector(has_shape ? impl.sizes_default() : c10::IntArrayRef()),
      tensor.scalar_type(),
      reason,
      maker});
  step.bytes_by_fate[size_t(Fate::kKept)] += ticket.nbytes_;
  if (reason == Reason::kSmall) {
    ++step.small_count;
    step.small_bytes += ticket.nbytes_;
  }
  if (auto& all = step.storages; all.size() == kMaxStorages) {
    const auto middle = all.begin() + kMaxStorages / 2;
    std::nth_element(all.begin(), middle, all.end(), [](const auto& a, const auto& b) {
      return a->nbytes > b->nbytes;
    });
    all.erase(middle, all.end());
  }
  step.storages.push_back(ticket.entry_);
  // An offloader sees no ops, so the one that made what is being saved stands for them.
  node_ = maker != nullptr ? maker : node_;
}

void Journal::note_forgone(size_t nbytes) {
  if (is_open_) {
    step_->bytes_by_fate[size_t(Fate::kRecomputed)] += nbytes;
  }
}

void Journal::note_shape(const at::Tensor& tensor) {
  if (!is_open_ || !is_plain_dense(tensor) || tensor.dim() < 3 ||
      tensor.size(-1) != tensor.size(-2) || is_parameter(tensor)) {
    return;
  }
  // A batch of hidden states may be square by chance.
  const char* maker = maker_of(tensor);
  auto& shape = step_->square_shape;
  if ((tensor.dim() > 3 || (maker != nullptr && std::strstr(maker, "Softmax") != nullptr)) &&
      tensor.size(-1) > (shape.empty() ? 1 : shape.back())) {
    shape.assign(tensor.sizes().begin(), tensor.sizes().end());
  }
}

void Journal::note_region(bool is_kept) {
  if (is_open_) {
    step_->uses_checkpointing = true;
    ++step_->regions;
    step_->refused_regions += !is_kept;
  }
}

void Journal::note_second_run(int cause, const std::string& op) {
  if (is_open_) {
    ++step_->second_runs.try_emplace(cause, SecondRuns{0, op}).first->second.count;
  }
}

void Journal::note_gradients(const std::vector<GradientShare>& shares) {
  if (!is_open_) {
    return;
  }
  size_t old_bytes = 0;
  for (const GradientShare& share : shares) {
    old_bytes += share.is_first && share.is_added ? share.nbytes : 0;
  }
  // A later pass of the step finds what an earlier one has made.
  step_->old_gradient_bytes =
      std::max(step_->old_gradient_bytes, less_by(old_bytes, step_->new_gradient_bytes));
  coming_gradients_.insert(coming_gradients_.end(), shares.begin(), shares.end());
}

// A share that is added to a gradient lasts only for a moment. Of those that an interval makes,
// only one is certain to be there at its peak.
size_t Journal::take_gradient_bytes() {
  const size_t earlier_bytes = step_->new_gradient_bytes + (loss_after_ ? loss_sum_bytes_ : 0);
  size_t largest_bytes = 0;
  const auto node = coming_gradients_.empty() ? nullptr : torch::autograd::get_current_node();
  for (auto& shares = coming_gradients_;
       !shares.empty() && (!node || shares.back().node_number > node->sequence_nr());
       shares.pop_back()) {
    const GradientShare& share = shares.back();
    step_->new_gradient_bytes += share.is_first && !share.is_added ? share.nbytes : 0;
    largest_bytes = std::max(largest_bytes, share.nbytes);
  }
  return earlier_bytes + largest_bytes;
}

void Journal::note_chunked_loss(double growth, size_t sum_bytes) {
  if (is_open_) {
    loss_sum_bytes_ = std::max(loss_sum_bytes_, sum_bytes);
    step_->chunk_growth = std::max(step_->chunk_growth, growth);
    loss_after_ = loss_after_.value_or(step_->count);
  }
}

void Journal::note_chunked_mlp() {
  if (is_open_) {
    step_->chunks_mlp = true;
  }
}

void Journal::note_read(const Ticket* ticket, bool reader_is_trusted) {
  const auto node = torch::autograd::get_current_node();
  if (!is_open_ || !node) {
    return;
  }
  node_ = compat::lasting_name(node.get());
  if (!reader_is_trusted && !step_->uses_checkpointing) {
    step_->uses_checkpointing = compat::checkpoint_is_the_caller();
  }
  if (auto* saved = ticket != nullptr ? ticket->entry() : nullptr) {
    interval_.number = saved->number;
    read_bytes_ = saved->fate == Fate::kKept ? saved->nbytes : 0;
    loss_after_ = saved->number < loss_after_ ? std::nullopt : loss_after_;
    saved->reader = node_;
    saved->reader_number = node->sequence_nr();
  }
}

void Journal::arrive(Phase phase, const Reading& reading) {
  // A further backward pass over the same graph belongs to the same step.
  if (!is_open_ && phase == Phase::kBackward && step_) {
    step_ = std::make_shared<StepFacts>(*step_);
    is_open_ = true;
  }
  if (!is_open_) {
    return;
  }
  const plan::Usage& usage = reading.usage;
  if (phase != Phase::kBackward) {
    note_state(reading);
  }
  step_->stranded_bytes = std::max(step_->stranded_bytes, usage.stranded_bytes);
  note_peak(reading);
  end_interval();
  interval_.phase = phase;
  if (phase == Phase::kBetween) {
    node_ = nullptr;
  }
}

void Journal::depart(const Reading& reading) {
  const plan::Usage& usage = reading.usage;
  if (is_open_) {
    // What the engine itself needed meanwhile says nothing of a step in which it does otherwise.
    interval_.peak_bytes = std::max(interval_.peak_bytes, reading.peak.nbytes);
    step_->certain_peak_bytes = std::max(step_->certain_peak_bytes, reading.peak.certain_bytes);
  }
  interval_.saved_bytes =
      less_by(usage.resident_bytes + usage.leaving_bytes + unrecorded_bytes(), outside_bytes_);
  interval_.freed_bytes = usage.freed_bytes;
  interval_.weight_bytes = usage.weights.resident_bytes;
  evictable_bytes_ = reading.evictable_bytes;
  tensor_bytes_ = reading.tensor_bytes;
}

void Journal::note_state(const Reading& reading) {
  const plan::Usage& usage = reading.usage;
  const size_t activations = less_by(usage.resident_bytes + unrecorded_bytes(), outside_bytes_);
  step_->state_bytes = std::min(
      step_->state_bytes, less_by(usage.used_bytes, activations + usage.weights.resident_bytes));
  // The CPU's smallest tensors are not counted as such, so only records may be taken away.
  const size_t record_bytes = less_by(usage.resident_bytes, outside_bytes_);
  step_->state_tensor_bytes =
      std::min(step_->state_tensor_bytes, int64_t(less_by(reading.tensor_bytes, record_bytes)));
}

void Journal::note_peak(const Reading& reading) {
  StepFacts& step = *step_;
  const Gauge::Peak& peak = reading.peak;
  const plan::Weights& weights = reading.usage.weights;
  const size_t saved_bytes =
      reading.usage.resident_bytes + reading.usage.leaving_bytes + unrecorded_bytes();
  interval_.held_bytes =
      int64_t(reading.tensor_bytes + reading.shared_bytes) - int64_t(saved_bytes + outside_bytes_);
  interval_.peak_bytes = std::max(interval_.peak_bytes, peak.nbytes);
  step.certain_peak_bytes = std::max(step.certain_peak_bytes, peak.certain_bytes);
  step.plain_peak_bytes = size_t(
      std::max(
          int64_t(step.plain_peak_bytes),
          int64_t(peak.nbytes + weights.away_bytes) + interval_.freed_bytes));
  const size_t movable_bytes = less_by(weights.resident_bytes, weights.largest_bytes);
  step.least_peak_bytes =
      std::max(step.least_peak_bytes, less_by(peak.likely_bytes, evictable_bytes_ + movable_bytes));

  const int64_t untracked_bytes = int64_t(reading.usage.used_bytes) - int64_t(reading.tensor_bytes);
  const int64_t peak_tensor_bytes = int64_t(peak.likely_bytes) - untracked_bytes;
  step.other_bytes = std::max(step.other_bytes, untracked_bytes - int64_t(weights.resident_bytes));
  // In a larger step, small saves could leave too, and a read may or may not need a source.
  interval_.needed_bytes = peak_tensor_bytes + int64_t(std::exchange(read_bytes_, 0) / 2) -
                           int64_t(evictable_bytes_ + (device_.is_cpu() ? 0 : small_bytes_));
  interval_.gradient_bytes = take_gradient_bytes();
  const int64_t made_bytes = peak_tensor_bytes - int64_t(tensor_bytes_ + loss_sum_bytes_);
  interval_.chunk_bytes = loss_after_ ? std::max<int64_t>(made_bytes, 0) : 0;
}

void Journal::end_interval() {
  StepFacts& step = *step_;
  interval_.end_seconds = now_seconds() - began_seconds_;
  const auto starts_the_next = c10::make_scope_exit([&] { interval_.peak_bytes = 0; });
  if (interval_.peak_bytes > step.peak.peak_bytes) {
    step.peak = interval_;
    const char* op = op_ != nullptr ? op_ : node_;
    step.peak_op = op != nullptr ? op : "";
  }

  auto& timeline = step.timeline;
  if (intervals_++ % intervals_per_point_ != 0) {
    timeline.back() = merged(timeline.back(), interval_);
    return;
  }
  if (timeline.size() == kMaxTimelinePoints) {
    for (size_t i = 0; i < kMaxTimelinePoints / 2; ++i) {
      timeline[i] = merged(timeline[2 * i], timeline[2 * i + 1]);
    }
    timeline.resize(kMaxTimelinePoints / 2);
    intervals_per_point_ *= 2;
  }
  timeline.push_back(interval_);
}

}  // namespace tse::offload
