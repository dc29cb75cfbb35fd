#include "journal.h"

#include <unordered_set>

namespace tse::offload {
namespace {

constexpr size_t kMaxStorages = 1 << 14;
constexpr size_t kMaxTimelinePoints = 1 << 12;

// Null for no node. The text lives as long as the process.
const char* lasting_name(const torch::autograd::Node* node) {
  static auto* names = new std::unordered_set<std::string>;
  static auto* built_in = new std::unordered_map<const std::type_info*, const char*>;
  if (node == nullptr) {
    return nullptr;
  }
  if (const auto known = built_in->find(&typeid(*node)); known != built_in->end()) {
    return known->second;
  }
  const char* name = names->insert(node->name()).first->c_str();
  if (compat::is_built_in(*node)) {  // All Python functions share one type.
    built_in->emplace(&typeid(*node), name);
  }
  return name;
}

const char* maker_of(const at::Tensor& tensor) {
  const auto* node = (tensor.is_view() ? tensor._base() : tensor).grad_fn().get();
  const char* name = lasting_name(node);
  // `matmul` reshapes its result with a view that autograd does not track as one.
  const bool is_view = name != nullptr && std::strcmp(name, "UnsafeViewBackward0") == 0;
  return is_view && node->next_edge(0).function ? lasting_name(node->next_edge(0).function.get())
                                                : name;
}

// What all saves of one storage have in common, and keep alive. Null if there is no such thing.
const void* identity_of(const at::Tensor& tensor) {
  if (const auto& storage = tensor.unsafeGetTensorImpl()->unsafe_storage()) {
    return storage.unsafeGetStorageImpl();
  }
  return tensor.grad_fn() ? nullptr : tensor.unsafeGetTensorImpl();
}

size_t minus(size_t nbytes, size_t less) {
  return nbytes - std::min(nbytes, less);
}

Interval merged(const Interval& first, const Interval& second) {
  Interval both = first.peak_bytes >= second.peak_bytes ? first : second;
  both.end_seconds = second.end_seconds;
  both.held_bytes = std::min(first.held_bytes, second.held_bytes);
  return both;
}

}  // namespace

Ticket::~Ticket() {
  count_as(nullptr);
  if (key_ != nullptr) {
    journal_->unrecorded_.erase(key_);
  }
}

SavedStorage* Ticket::entry() const {
  return journal_->is_open_ && step_ == journal_->step_number_ ? entry_.get() : nullptr;
}

void Ticket::count_as(size_t* total) {
  if (total_ != nullptr) {
    *total_ -= nbytes_;
  }
  if ((total_ = total) != nullptr) {
    *total_ += nbytes_;
  }
}

void Ticket::note_reason(Reason reason) {
  if (reason == Reason::kInUse) {
    return;
  }
  count_as(nullptr);
  if (auto* saved = entry(); saved && saved->reason == Reason::kInUse) {
    saved->reason = reason;
    saved->let_go_at = journal_->step_->count;
  }
}

void Ticket::note_departure(Fate fate) {
  count_as(nullptr);
  if (auto* saved = entry(); saved && saved->fate == Fate::kKept) {
    saved->fate = fate;
    journal_->step_->bytes_by_fate[size_t(Fate::kKept)] -= nbytes_;
    journal_->step_->bytes_by_fate[size_t(fate)] += nbytes_;
  }
}

// What is lost inside a replay, to the disk or to the replays of its sources, is counted there.
Journal::Replay::Replay(Journal& journal, double estimated_seconds)
    : journal_(journal),
      estimated_seconds_(estimated_seconds),
      began_seconds_(now_seconds()),
      lost_seconds_(
          journal.is_open_ ? journal.stats_.stall_seconds() + journal.step_->replay_seconds : 0) {}

void Journal::Replay::finish() {
  if (!journal_.is_open_) {
    return;
  }
  const double stalled = journal_.stats_.stall_seconds();
  double& total = journal_.step_->replay_seconds;
  const double own = now_seconds() - began_seconds_ - (stalled + total - lost_seconds_);
  total += journal_.device_.is_cpu() ? std::max(own, 0.0) : estimated_seconds_;
}

void Journal::begin_step(size_t base_bytes, std::shared_ptr<WaitTimer> waits) {
  disk_seconds_before_ = stats_.stall_seconds();
  failed_bytes_before_ = stats_.failed_write_bytes();
  step_ = std::make_shared<StepFacts>();
  step_->state_bytes = base_bytes;
  step_->waits = std::move(waits);
  ++step_number_;
  is_open_ = true;
  began_seconds_ = now_seconds();
  interval_ = {};
  node_ = nullptr;
  intervals_ = 0;
  intervals_per_point_ = 1;
}

void Journal::end_step(Meter& meter) {
  const double stalled = stats_.stall_seconds();
  const int64_t failed = device_.is_cpu() ? stats_.failed_write_bytes() - failed_bytes_before_ : 0;
  if (!is_open_) {
    last_step = nullptr;  // The step ran on other devices.
    return;
  }
  end_interval(meter);
  is_open_ = false;
  step_->usage = meter.usage;
  step_->disk_seconds = std::max(stalled - disk_seconds_before_, 0.0);
  step_->failed_write_bytes = std::max<int64_t>(failed, 0);
  last_step = step_;
}

std::shared_ptr<Ticket> Journal::ticket_for(
    const at::Tensor& tensor, size_t nbytes, Record* record) {
  if (record != nullptr && record->ticket) {
    return record->ticket;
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
    record->ticket = ticket;
  } else if (known == unrecorded_.end()) {
    ticket->count_as(&unrecorded_bytes_);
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
  auto ticket = ticket_for(tensor, nbytes, record);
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

void Journal::note_read(const Ticket* ticket, bool reader_is_trusted) {
  const auto node = torch::autograd::get_current_node();
  if (!is_open_ || !node) {
    return;
  }
  node_ = lasting_name(node.get());
  if (!reader_is_trusted && !step_->uses_checkpointing) {
    step_->uses_checkpointing = compat::checkpoint_is_the_caller();
  }
  if (auto* saved = ticket != nullptr ? ticket->entry() : nullptr) {
    interval_.number = saved->number;
    saved->reader = node_;
    saved->reader_number = node->sequence_nr();
  }
}

void Journal::arrive(Meter& meter, Phase phase, const Holdings& holdings) {
  // A further backward pass over the same graph belongs to the same step.
  if (!is_open_ && phase == Phase::kBackward && step_) {
    step_ = std::make_shared<StepFacts>(*step_);
    is_open_ = true;
  }
  if (!is_open_) {
    return;
  }
  const size_t resident = holdings.resident_bytes + unrecorded_bytes_;
  if (phase != Phase::kBackward) {
    const size_t activations = minus(resident, outside_bytes_);
    step_->state_bytes = std::min(step_->state_bytes, minus(meter.used_bytes(), activations));
  }
  interval_.held_bytes = int64_t(meter.tensor_bytes() + holdings.shared_bytes) -
                         int64_t(resident + holdings.leaving_bytes + outside_bytes_);
  end_interval(meter);
  interval_.phase = phase;
  if (phase == Phase::kBetween) {
    node_ = nullptr;
  }
}

void Journal::depart(const Holdings& holdings) {
  interval_.saved_bytes =
      minus(holdings.resident_bytes + holdings.leaving_bytes + unrecorded_bytes_, outside_bytes_);
  interval_.freed_bytes = holdings.freed_bytes;
}

void Journal::end_interval(Meter& meter) {
  StepFacts& step = *step_;
  interval_.end_seconds = now_seconds() - began_seconds_;
  interval_.peak_bytes = meter.take_recent_peak_bytes();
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
