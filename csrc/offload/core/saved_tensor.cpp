#include "saved_tensor.h"

#include "offload/base/raw_tensors.h"

namespace tse::offload {
namespace {

int64_t version_of(const at::Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

}  // namespace

SavedTensor::SavedTensor(const at::Tensor& tensor, bool result, Records its_records)
    : records(std::move(its_records)),
      is_result(result),
      node(compat::newest_node()),
      device(tensor.device()),
      version_(version_of(tensor)) {
  if (records.empty()) {
    kept_ = is_result ? tensor.tensor_data() : tensor;
  } else if (is_result && is_plain_dense(tensor)) {
    held_ = HeldTensor::data_of(tensor, records[0]);
  } else {
    held_ = HeldTensor::of(is_result ? tensor.tensor_data() : tensor);
  }
  for (const auto& record : records) {
    auto& saves = record->ledger->saves;
    listings_.push_back(saves.emplace_hint(saves.end(), node, record.get()));
  }
}

SavedTensor::~SavedTensor() {
  for (size_t i = 0; i < records.size(); ++i) {
    records[i]->ledger->saves.erase(listings_[i]);
  }
}

at::Tensor SavedTensor::unpack(bool reader_is_trusted) const {
  at::Tensor tensor = held_ ? held_->read(reader_is_trusted) : kept_;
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
  return tensor;
}

}  // namespace tse::offload
