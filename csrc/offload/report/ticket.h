// A saved storage's link to the journal. Its saves and its record own it, and it owns no tensor.
#pragma once

#include "facts.h"

namespace tse::offload {

class Journal;

class Ticket {
 public:
  Ticket(std::shared_ptr<Journal> journal, size_t nbytes)
      : journal_(std::move(journal)), nbytes_(nbytes) {}
  ~Ticket();

  void note_reason(Reason reason);
  void note_departure(Fate fate);

 private:
  friend class Journal;
  // Null unless it belongs to the step that is under way.
  SavedStorage* entry() const;
  void count_as(size_t* total);

  const std::shared_ptr<Journal> journal_;
  const size_t nbytes_;
  const void* key_ = nullptr;  // Its address in `Journal::unrecorded_`.
  size_t* total_ = nullptr;    // The journal's total that has its bytes, if one does.
  int64_t step_ = -1;
  std::shared_ptr<SavedStorage> entry_;
};

}  // namespace tse::offload
