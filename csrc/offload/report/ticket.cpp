#include "ticket.h"

#include "journal.h"

namespace tse::offload {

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
  } else if (saved && reason == Reason::kCannotLeave) {
    saved->reason = reason;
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

}  // namespace tse::offload
