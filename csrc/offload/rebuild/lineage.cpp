#include "lineage.h"

namespace tse::offload {

Lineage::~Lineage() {
  if (value_) {
    value_->retire();
  }
}

void Lineage::note_save(Record& record) {
  if (auto* lineage = record.attached<Lineage>()) {
    lineage->unsaved_.reset();
  }
}

void Lineage::link(Record& record, bool holds_stand_in) {
  const auto value = tracked_value(record.storage());
  // An in-place op saves its result before we have seen it, while the old value is still tracked.
  if (!value || value->record.lock().get() == &record || !value->is_intact()) {
    return;
  }
  auto& lineage = record.attach<Lineage>();
  value->record = record.weak_from_this();
  value->depth = 0;
  if (const auto overwritten = std::exchange(lineage.value_, value)) {
    overwritten->retire();
  }
  if (holds_stand_in && !lineage.unsaved_) {
    lineage.hold_smaller_source(record);
  }
}

// A cast to a wider type, or a repeat, is best rebuilt from its source, which autograd has not
// saved and which is about to die. This gives that source a record of its own.
void Lineage::hold_smaller_source(Record& record) {
  const auto recipe = value_->recipe;
  const auto source = recipe && recipe->operands.size() == 1 ? recipe->operands[0].value : nullptr;
  if (!source || 2 * source->nbytes > record.nbytes || !source->is_intact()) {
    return;
  }
  const c10::Storage storage = source->watch.storage();
  if (storage && !(stand_in_ = Record::holding(storage))) {
    stand_in_ = Record::make(record.ledger, storage);
    stand_in_->attach<Lineage>().unsaved_.emplace(record.ledger, -int64_t(storage.nbytes()));
    link(*stand_in_, /*holds_stand_in=*/false);
  }
}

void Lineage::note_dependents(const plan::Chain& chain) {
  dependents_ = {
      std::max(dependents_.nbytes, chain.nbytes), std::max(dependents_.length, chain.length)};
}

std::shared_ptr<SourcePin> Lineage::pin(const std::shared_ptr<Record>& record) {
  auto& weak = record->attach<Lineage>().pin_;
  auto pin = weak.lock();
  if (!pin) {
    weak = pin = std::make_shared<SourcePin>(SourcePin{record});
  }
  return pin;
}

void Lineage::on_sole_owner(Record& /*record*/) {
  if (value_) {
    value_->seal();
  }
}

void Lineage::on_release(Record& /*record*/) {
  std::exchange(stand_in_, nullptr);
}

void Lineage::on_surrender(Record& record) {
  if (const auto readers = pin_.lock()) {
    readers->record = Record::make(record.ledger, clone_storage(record.storage()));
    readers->record->attach<Lineage>().pin_ = std::exchange(pin_, {});
  }
  if (const auto value = std::exchange(value_, nullptr)) {
    value->spoil();
    value->retire();
  }
}

}  // namespace tse::offload
