#include "saved_tensor.h"

#include "offload/torch/raw_tensors.h"

namespace tse::offload {
SavedTensor::SavedTensor(const at::Tensor& tensor, bool result, Listings listings)
    : is_result(result),
      device(tensor.device()),
      version_(version_of(tensor)),
      listings_(std::move(listings)) {
  if (listings_.empty()) {
    kept_ = !is_result ? tensor
            : is_plain_dense(tensor)
                ? alias_on(*tensor.unsafeGetTensorImpl(), storage_under(tensor))
                : tensor.tensor_data();
  } else if (is_result && is_plain_dense(tensor)) {
    held_ = HeldTensor::data_of(tensor, listings_[0].record());
  } else {
    held_ = HeldTensor::of(is_result ? tensor.tensor_data() : tensor);
  }
}

Records SavedTensor::records() const {
  Records records;
  for (const auto& listing : listings_) {
    records.push_back(listing.record());
  }
  return records;
}

bool SavedTensor::was_modified() const {
  return version_of(peek()) != version_;
}

at::Tensor SavedTensor::read(bool reader_is_trusted) const {
  return held_ ? held_->read(reader_is_trusted) : kept_;
}

void SavedTensor::require_unmodified() const {
  const at::Tensor& tensor = peek();
  // Programs match on the start of autograd's message.
  TORCH_CHECK(
      version_of(tensor) == version_,
      "one of the variables needed for gradient computation has been modified by an inplace "
      "operation: a ",
      tensor.scalar_type(),
      tensor.is_nested() ? " nested tensor" : c10::str(" tensor of shape ", tensor.sym_sizes()),
      " is at version ",
      version_of(tensor),
      "; expected version ",
      version_,
      " instead. To find the op that saved it, run under torch.autograd.set_detect_anomaly(True).");
}

}  // namespace tse::offload
