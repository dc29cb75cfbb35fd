#include "saved_tensor.h"

#include <unordered_map>

#include "offload/base/python_calls.h"
#include "storage.h"

namespace tse::offload {
namespace {

// All the saves of a tensor share one `Contents`, so that we hold it exactly once.
struct Followed {
  std::unordered_map<const c10::TensorImpl*, std::weak_ptr<Contents>> by_tensor;
  Watchlist<Contents> watchlist;
};

Followed& followed() {
  static auto* all = new Followed;
  return *all;
}

// A new tensor with the same metadata and version counter, which no dispatch mode gets to see.
c10::intrusive_ptr<c10::TensorImpl> alias_on(
    const c10::TensorImpl& tensor, const c10::Storage& storage) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
  auto alias = tensor.shallow_copy_and_detach(
      tensor.version_counter(), /*allow_tensor_metadata_change=*/true);
  compat::replace_storage(*alias, storage);
  return alias;
}

// Whether the node that is saving the tensor is the one that made it.
bool is_result(const at::Tensor& tensor) {
  const auto& maker = tensor.grad_fn();
  if (!maker) {
    return false;
  }
  // A custom Function's forward may have made nodes that are newer than its own.
  return compat::key_of(*maker) == compat::newest_node() ||
         (!compat::is_built_in(*maker) && compat::function_is_saving(maker));
}

}  // namespace

bool is_plain_dense(const c10::TensorImpl& tensor) {
  constexpr c10::DispatchKeySet kOtherKinds(
      {c10::DispatchKey::Python,
       c10::DispatchKey::NestedTensor,
       c10::DispatchKey::Quantized,
       c10::DispatchKey::ZeroTensor,
       c10::DispatchKey::Functionalize,
       c10::DispatchKey::FuncTorchBatched,
       c10::DispatchKey::FuncTorchGradWrapper,
       c10::DispatchKey::Batched});
  const auto& storage = tensor.unsafe_storage();
  return !tensor.key_set().has_any(kOtherKinds) && storage && storage.device_type() != c10::kMeta;
}

std::pair<size_t, size_t> byte_range(const c10::TensorImpl& tensor) {
  const size_t stop = bytes_needed(tensor);
  return {stop == 0 ? 0 : tensor.storage_offset() * tensor.itemsize(), stop};
}

std::shared_ptr<Contents> Contents::kept(const at::Tensor& tensor) {
  auto contents = std::make_shared<Contents>();
  contents->tensor_ = is_result(tensor) ? tensor.tensor_data() : tensor;
  return contents;
}

std::shared_ptr<Contents> Contents::on_record(
    const at::Tensor& tensor, std::shared_ptr<Record> record) {
  auto contents = following(tensor);
  if (contents->record_ != record) {
    const auto before_the_exchange = std::exchange(contents->record_, std::move(record));
  }
  if (!contents->is_following_) {
    contents->layout_ = alias_on(*tensor.unsafeGetTensorImpl(), {});
  }
  return contents;
}

std::shared_ptr<Contents> Contents::of_wrapper(const at::Tensor& wrapper, py::object parts) {
  auto contents = following(wrapper);
  std::swap(contents->parts_, parts);
  return contents;
}

std::shared_ptr<Contents> Contents::following(const at::Tensor& tensor) {
  if (is_result(tensor)) {
    return std::make_shared<Contents>();
  }
  auto& known = followed().by_tensor[tensor.unsafeGetTensorImpl()];
  auto contents = known.lock();
  if (!contents) {
    known = contents = std::make_shared<Contents>();
    contents->tensor_ = tensor;
    contents->is_following_ = true;
    followed().watchlist.add(contents);
  }
  return contents;
}

void Contents::collect(size_t extra_scans) {
  const auto is_ours = [](const Contents& contents) {
    return compat::is_only_holder(*contents.tensor_.unsafeGetTensorImpl());
  };
  // A view holds its base, and a wrapper its parts, so letting go of one may free another.
  for (bool again = true; again;) {
    again = false;
    for (const auto& contents : followed().watchlist.take(extra_scans, is_ours)) {
      again |= contents->parts_ || contents->tensor_.is_view();
      contents->stop_following();
    }
  }
}

void Contents::stop_following() {
  const auto& impl = *tensor_.unsafeGetTensorImpl();
  followed().by_tensor.erase(&impl);
  is_following_ = false;
  if (parts_) {
    if (parts_.attr(interned("stands_for"))(tensor_).cast<bool>()) {
      std::exchange(tensor_, {});
    }
  } else if (is_plain_dense(impl) && is_same_storage(impl.unsafe_storage(), record_->storage)) {
    layout_ = alias_on(impl, {});
    std::exchange(tensor_, {});
  }
}

Contents::~Contents() {
  if (is_following_) {
    followed().by_tensor.erase(tensor_.unsafeGetTensorImpl());
  }
}

at::Tensor Contents::unpack(bool reader_is_trusted) const {
  if (at::Tensor tensor = tensor_; tensor.defined()) {
    return tensor;
  }
  if (parts_) {
    return parts_.attr(interned("unpack"))().cast<at::Tensor>();
  }
  return at::Tensor(alias_on(*layout_, reader_is_trusted ? record_->load() : record_->surrender()));
}

SavedTensor::SavedTensor(const at::Tensor& tensor, std::shared_ptr<Contents> saved)
    : contents(std::move(saved)),
      node(compat::newest_node()),
      device(tensor.device()),
      counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      version_(counter_.enabled() ? counter_.current_version() : 0),
      listed_record_(contents->record()) {
  if (listed_record_) {
    auto& saves = listed_record_->ledger->saves;
    listing_ = saves.emplace_hint(saves.end(), node, listed_record_.get());
  }
}

SavedTensor::~SavedTensor() {
  if (listed_record_) {
    listed_record_->ledger->saves.erase(listing_);
  }
}

at::Tensor SavedTensor::unpack(bool reader_is_trusted) const {
  at::Tensor tensor = contents->unpack(reader_is_trusted);
  // Programs match on the start of autograd's message.
  TORCH_CHECK(
      !counter_.enabled() || counter_.current_version() == version_,
      "one of the variables needed for gradient computation has been modified by an inplace "
      "operation: a ",
      tensor.scalar_type(),
      tensor.is_nested() ? " nested tensor" : c10::str(" tensor of shape ", tensor.sym_sizes()),
      " is at version ",
      counter_.current_version(),
      "; expected version ",
      version_,
      " instead. To find the op that saved it, run under torch.autograd.set_detect_anomaly(True).");
  return tensor;
}

}  // namespace tse::offload
