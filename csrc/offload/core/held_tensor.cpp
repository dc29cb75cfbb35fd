#include "held_tensor.h"

#include <c10/util/flat_hash_map.h>

#include "offload/base/python_side.h"
#include "offload/torch/raw_tensors.h"
#include "offload/torch/references.h"
#include "storage.h"
#include "wrapper.h"

namespace tse::offload {
namespace {

struct AllHeld {
  ska::flat_hash_map<const c10::TensorImpl*, HeldTensor*> by_tensor;
  Watchlist<HeldTensor> watchlist;
};

AllHeld& all_held() {
  static auto* all = new AllHeld;
  return *all;
}

// Only a walk over the heap, as by gc.get_objects, can find a hollow tensor. This makes its ops
// raise.
const c10::Storage& hollow_storage(c10::Device device) {
  static auto* storages = new std::unordered_map<c10::Device, c10::Storage>;
  c10::Storage& storage = (*storages)[device];
  if (!storage) {
    storage = c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device));
    compat::forbid_data_access(
        *storage.unsafeGetStorageImpl(),
        "only autograd holds this tensor, and a MemoryBudget or an ActivationOffloader keeps its "
        "data until backward needs it");
  }
  return storage;
}

}  // namespace

std::shared_ptr<HeldTensor> HeldTensor::of(const at::Tensor& tensor) {
  auto& all = all_held();
  if (const auto known = all.by_tensor.find(tensor.unsafeGetTensorImpl());
      known != all.by_tensor.end()) {
    return known->second->shared_from_this();
  }
  auto held = std::make_shared<HeldTensor>(tensor);
  all.by_tensor.emplace(tensor.unsafeGetTensorImpl(), held.get());
  all.watchlist.add(held);
  return held;
}

std::shared_ptr<HeldTensor> HeldTensor::data_of(
    const at::Tensor& tensor, std::shared_ptr<Record> record) {
  auto held = std::make_shared<HeldTensor>(alias_on(*tensor.unsafeGetTensorImpl(), {}));
  held->is_original_ = false;
  held->is_hollow_ = true;
  held->record_ = std::move(record);
  return held;
}

void HeldTensor::collect(size_t extra_scans) {
  const auto is_ready = [](const HeldTensor& held) { return held.is_ours_alone(); };
  for (bool again = true; again;) {
    again = false;
    for (const auto& held : all_held().watchlist.take(extra_scans, is_ready)) {
      again |= held->make_hollow();
    }
  }
}

HeldTensor::~HeldTensor() {
  if (is_original_) {
    all_held().by_tensor.erase(tensor_.unsafeGetTensorImpl());
  }
  let_go_of_parts();
}

bool HeldTensor::is_ours_alone() const {
  auto& impl = *tensor_.unsafeGetTensorImpl();
  return compat::is_held_only_by(impl, 1 + references_from_views_, references_from_wrappers_) &&
         !compat::has_python_weak_references(impl);
}

bool HeldTensor::make_hollow() {
  const auto inner_tensors = movable_parts(tensor_);
  const bool had_hidden_bases = is_ours_alone() && compat::cut_from_hidden_bases(tensor_);
  if (!is_ours_alone()) {  // Another thread has read it meanwhile.
    all_held().watchlist.add(shared_from_this());
    return false;
  }
  if (is_plain_dense(tensor_)) {
    // It has no record if it was given other data after its save, and then it stays.
    if (!(record_ = Record::holding(storage_under(tensor_)))) {
      return false;
    }
    compat::replace_storage(
        *tensor_.unsafeGetTensorImpl(), hollow_storage(record_->ledger->device));
  }
  is_hollow_ = true;
  for (const auto* view : compat::view_infos(tensor_)) {
    parts_.push_back({of(view->base_), &HeldTensor::references_from_views_});
  }
  for (const auto& inner : inner_tensors) {
    const auto shadow = existing_shadow(storage_under(inner));
    parts_.push_back(
        {of(inner),
         &HeldTensor::references_from_wrappers_,
         shadow && is_same_storage(shadow, storage_under(tensor_))});
  }
  for (const Part& part : parts_) {
    ++((*part.held).*part.references);
  }
  return had_hidden_bases || !parts_.empty();
}

at::Tensor HeldTensor::read(bool reader_is_trusted) {
  const auto record = record_;
  if (record && (reader_is_trusted || !is_original_)) {
    return alias_on(
        *tensor_.unsafeGetTensorImpl(), reader_is_trusted ? record->load() : record->surrender());
  }
  return fill();
}

at::Tensor HeldTensor::fill() {
  // Loading lets other threads in. While we hold a tensor, none of them can make it hollow again.
  at::Tensor tensor = tensor_;
  const auto record = record_;
  const auto parts = parts_;
  c10::SmallVector<at::Tensor, 1> filled_parts;
  for (const Part& part : parts) {
    filled_parts.push_back(part.held->fill());
    if (part.is_shadowed) {
      shadow_inner(*tensor.unsafeGetTensorImpl(), *filled_parts.back().unsafeGetTensorImpl());
    }
  }
  const c10::Storage storage = record ? record->surrender() : c10::Storage();
  if (std::exchange(is_hollow_, false)) {
    if (std::exchange(record_, nullptr)) {
      compat::replace_storage(*tensor.unsafeGetTensorImpl(), storage);
    }
    all_held().watchlist.add(shared_from_this());
    let_go_of_parts();
  }
  return tensor;
}

void HeldTensor::let_go_of_parts() {
  const auto parts = std::exchange(parts_, {});
  for (const Part& part : parts) {
    --((*part.held).*part.references);
  }
}

}  // namespace tse::offload
