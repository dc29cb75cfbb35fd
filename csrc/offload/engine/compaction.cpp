#include "compaction.h"

#include "offload/torch/raw_tensors.h"

namespace tse::offload {
namespace {

uintptr_t start_of(const c10::Storage& storage) {
  return uintptr_t(compat::peek_data_ptr(*storage.unsafeGetStorageImpl()).get());
}

std::map<uintptr_t, std::shared_ptr<Record>> movable_records(const Ledger& ledger) {
  std::map<uintptr_t, std::shared_ptr<Record>> by_address;
  for (const auto& [node, save] : ledger.saves()) {
    if (save.record->can_move()) {
      by_address.emplace(start_of(save.record->storage()), save.record->shared_from_this());
    }
  }
  return by_address;
}

}  // namespace

std::vector<plan::Segment> segments_of(const Ledger& ledger, py::handle snapshot) {
  using Use = plan::Block::Use;
  const auto movable = movable_records(ledger);
  std::vector<plan::Segment> segments;
  for (const py::handle blocks : snapshot) {
    auto& segment = segments.emplace_back();
    for (const py::handle block : blocks) {
      const auto [address, nbytes, is_free] = block.cast<std::tuple<uintptr_t, size_t, bool>>();
      const Use use = is_free ? Use::kFree : movable.count(address) ? Use::kMovable : Use::kPinned;
      segment.push_back({address, nbytes, use});
    }
  }
  return segments;
}

void clear_stretch(const Ledger& ledger, const plan::Stretch& stretch) {
  Records records;
  for (const auto& [address, record] : movable_records(ledger)) {
    if (stretch.contains(address)) {
      records.push_back(record);
    }
  }
  std::stable_sort(records.begin(), records.end(), [](const auto& a, const auto& b) {
    return a->nbytes > b->nbytes;
  });
  // The allocator cannot be told where to put a block. So whatever it offers in the stretch is
  // held to the end, and so are the places that the records have left.
  std::vector<c10::Storage> held;
  for (const auto& record : records) {
    try {
      do {
        held.push_back(allocate_storage(ledger.device, record->nbytes));
      } while (stretch.contains(start_of(held.back())));
    } catch (const c10::OutOfMemoryError&) {
      return;
    }
    record->trade_places_with(held.back());
  }
}

}  // namespace tse::offload
