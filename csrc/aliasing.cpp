#include "aliasing.h"

#include "storage.h"
#include "torch_compat.h"
#include "wrapper.h"

namespace tse {
namespace {

void follow_inference(c10::TensorImpl& tensor, const c10::TensorImpl& source) {
  const bool source_has_version = source.version_counter().enabled();
  if (C10_UNLIKELY(tensor.version_counter().enabled() != source_has_version)) {
    compat::set_inference(tensor, !source_has_version);
  }
}

}  // namespace

void follow_version(c10::TensorImpl& tensor, const c10::TensorImpl& source) {
  follow_inference(tensor, source);
  if (source.version_counter().enabled()) {
    tensor.set_version_counter(source.version_counter());
  }
}

void make_alias(c10::TensorImpl& view, const c10::TensorImpl& base, bool share_version) {
  const c10::Storage& storage = base.unsafe_storage();
  // The base may have a storage with real memory, and as_strided can make a view that reaches past
  // its end. Such a view must not get that storage.
  const bool is_real = compat::peek_data_ptr(*storage.unsafeGetStorageImpl()).get() != nullptr;
  if (C10_UNLIKELY(is_real)) {
    swap_storage(view, storage_safe_for(view, storage));
  } else {
    swap_storage(view, storage);
  }
  if (share_version) {
    follow_version(view, base);
  } else {
    follow_inference(view, base);
  }
}

void record_write(c10::TensorImpl& tensor) {
  if (tensor.version_counter().enabled()) {
    tensor.bump_version();
  }
}

LayoutChange compare_layouts(const c10::TensorImpl& before, const c10::TensorImpl& after) {
  if (before.has_symbolic_sizes_strides() || after.has_symbolic_sizes_strides()) {
    return LayoutChange::kUnknown;
  }
  if (before.sizes() != after.sizes()) {
    return LayoutChange::kSizes;
  }
  const bool same =
      before.strides() == after.strides() && before.storage_offset() == after.storage_offset();
  return same ? LayoutChange::kNone : LayoutChange::kStrides;
}

}  // namespace tse
