// What autograd holds in place of a tensor that it saved.
#pragma once

#include "held_tensor.h"

namespace tse::offload {

// One save of a tensor. Autograd skips its check for in-place edits when hooks are set, so this
// makes the check.
class SavedTensor {
 public:
  // The listings are of its storage's record, or of a wrapper's records. With none, the tensor
  // stays where it is. Of an op's own result, only the data is held: see Note [Hollow tensors].
  using Listings = c10::SmallVector<Ledger::Listing, 1>;
  SavedTensor(const at::Tensor& tensor, bool is_result, Listings listings);
  SavedTensor(const SavedTensor&) = delete;

  Records records() const;
  // For its metadata only, as it may be hollow.
  const at::Tensor& peek() const {
    return held_ ? held_->peek() : kept_;
  }
  bool was_modified() const;
  // Raises as plain autograd does.
  void require_unmodified() const;
  // See Note [Handing a storage back] for who may be trusted.
  at::Tensor read(bool reader_is_trusted) const;

  const bool is_result;
  const c10::Device device;

 private:
  at::Tensor kept_;  // Either this is set, or `held_` is.
  std::shared_ptr<HeldTensor> held_;
  const int64_t version_;
  const Listings listings_;
};

}  // namespace tse::offload
