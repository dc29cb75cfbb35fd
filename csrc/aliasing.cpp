#include "aliasing.h"

#include "storage.h"
#include "torch_compat.h"
#include "wrapper.h"

namespace tse {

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
  const bool base_has_version = base.version_counter().enabled();
  if (C10_UNLIKELY(view.version_counter().enabled() != base_has_version)) {
    compat::set_inference(view, !base_has_version);
  }
  if (share_version && base_has_version) {
    view.set_version_counter(base.version_counter());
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
