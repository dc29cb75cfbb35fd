#include "wrapper.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/flat_hash_map.h>

#include <mutex>

#include "storage.h"
#include "torch_compat.h"

namespace tse {
namespace {

constexpr const char* kAbsentData =
    "this storage belongs to a wrapper tensor, whose data is in its inner tensors: it has no "
    "memory to read or write. To save it with safetensors or save_pretrained, first pass the "
    "state dict through torch_storage_ext.flatten_state_dict. Less obvious ways to ask for its "
    "memory are `plain.data = wrapper`, "
    "is_alias_of (use shares_memory) and torch's own return_and_correct_aliasing (use "
    "torch_storage_ext's).";

// The storage is resizable, like those that torch gives to wrappers, because ops check that flag on
// their out= arguments before they dispatch.
c10::Storage dataless_storage(c10::SymInt nbytes, c10::DataPtr no_data) {
  return c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(),
      std::move(nbytes),
      std::move(no_data),
      c10::GetAllocator(c10::kMeta),
      /*resizable=*/true);
}

// See Note [Shadow storages]. A shadow's DataPtr has no data, and its context is the shadow's entry
// here, which its deleter removes.
class Shadows {
 public:
  static Shadows& instance() {
    static auto* shadows = new Shadows;  // Never destroyed: tensors may outlive static objects.
    return *shadows;
  }

  c10::Storage of(const c10::Storage& storage) {
    const std::lock_guard<std::mutex> lock(mutex_);
    Entry*& entry = entries_[storage.unsafeGetStorageImpl()];
    if (entry != nullptr) {
      if (auto shadow = entry->shadow.lock()) {
        return shadow;
      }
    }
    // The second field is a placeholder until the shadow exists.
    entry = new Entry{storage.getWeakStorageImpl(), storage.getWeakStorageImpl()};
    auto shadow =
        dataless_storage(storage.sym_nbytes(), {nullptr, entry, &forget, storage.device()});
    // Nothing reads a meta storage, and torch.compile needs to handle those of its fake tensors.
    if (storage.device_type() != c10::kMeta) {
      compat::forbid_data_access(*shadow.unsafeGetStorageImpl(), kAbsentData);
    }
    entry->shadow = shadow.getWeakStorageImpl();
    return shadow;
  }

  c10::Storage existing(const c10::Storage& storage) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = entries_.find(storage.unsafeGetStorageImpl());
    return found == entries_.end() ? c10::Storage() : c10::Storage(found->second->shadow.lock());
  }

  // Null unless `shadow` is the shadow of a live storage.
  static c10::Storage behind(const c10::Storage& shadow) {
    const auto& no_data = compat::peek_data_ptr(*shadow.unsafeGetStorageImpl());
    const auto* entry = no_data.cast_context<Entry>(&forget);
    return entry == nullptr ? c10::Storage() : c10::Storage(entry->original.lock());
  }

 private:
  struct Entry {
    // The entry's key is the address of `original`. A weak reference keeps that address from being
    // reused by a new storage.
    c10::weak_intrusive_ptr<c10::StorageImpl> original;
    c10::weak_intrusive_ptr<c10::StorageImpl> shadow;
  };

  static void forget(void* context) {
    // Destroyed after unlocking: a storage's destructor may run Python.
    const std::unique_ptr<Entry> entry(static_cast<Entry*>(context));
    Shadows& self = instance();
    const std::lock_guard<std::mutex> lock(self.mutex_);
    const auto found = self.entries_.find(entry->original._unsafe_get_target());
    // Another thread may have made a new shadow while this one was dying.
    if (found != self.entries_.end() && found->second == entry.get()) {
      self.entries_.erase(found);
    }
  }

  std::mutex mutex_;
  ska::flat_hash_map<const c10::StorageImpl*, Entry*> entries_;
};

void grow_dataless(c10::StorageImpl& storage, const c10::SymInt& needed_bytes) {
  const c10::SymInt nbytes = storage.sym_nbytes();
  if (!nbytes.is_same(needed_bytes)) {
    storage.set_nbytes(nbytes.max(needed_bytes));
  }
}

}  // namespace

void guard_storage(c10::TensorImpl& wrapper) {
  auto& storage = *storage_of(wrapper).unsafeGetStorageImpl();
  if (compat::peek_data_ptr(storage).get() == nullptr) {
    compat::forbid_data_access(storage, kAbsentData);
  }
}

void reset_storage(c10::TensorImpl& wrapper) {
  const c10::Storage old = storage_of(wrapper);
  swap_storage(wrapper, dataless_storage(0, {nullptr, old.device()}));
  if (compat::data_access_is_forbidden(*old.unsafeGetStorageImpl())) {
    guard_storage(wrapper);
  }
}

bool stores_its_layout(const c10::TensorImpl& tensor) {
  return !compat::has_python_sizes(tensor);
}

void take_layout(c10::TensorImpl& wrapper, const c10::TensorImpl& source) {
  if (&wrapper == &source) {
    return;
  }
  const auto sizes = source.sym_sizes();
  const auto strides = source.sym_strides();
  const auto offset = source.sym_storage_offset();
  const auto needed_bytes =
      at::detail::computeStorageNbytes(sizes, strides, c10::SymInt(wrapper.itemsize()), offset);
  const auto& storage = storage_of(wrapper);
  const bool borrowed = compat::peek_data_ptr(*storage.unsafeGetStorageImpl()).get() != nullptr;
  if (borrowed && needed_bytes > storage.sym_nbytes()) {
    // Real memory is not ours to grow, and the wrapper must not describe more than there is.
    reset_storage(wrapper);
    guard_storage(wrapper);
  }
  wrapper.set_sizes_and_strides(sizes, strides, offset);
  auto& current = *storage_of(wrapper).unsafeGetStorageImpl();
  if (compat::peek_data_ptr(current).get() == nullptr) {
    grow_dataless(current, needed_bytes);
  }
}

void shadow_inner(c10::TensorImpl& wrapper, const c10::TensorImpl& inner) {
  const auto& storage = storage_of(inner);
  if (C10_LIKELY(!is_same_storage(wrapper.unsafe_storage(), storage))) {
    const auto shadow = Shadows::instance().of(storage);
    shadow.set_nbytes(storage.sym_nbytes());
    swap_storage(wrapper, shadow);
  }
  compat::set_math_bits(wrapper, inner.is_conj(), inner.is_neg());
}

c10::Storage existing_shadow(const c10::Storage& storage) {
  return Shadows::instance().existing(storage);
}

c10::Storage storage_safe_for(const c10::TensorImpl& wrapper, const c10::Storage& source) {
  auto& impl = *source.unsafeGetStorageImpl();
  // No kernel reads a wrapper that is on the meta device, or that is being traced.
  if (!is_guarded_wrapper(wrapper) || wrapper.is_meta() || wrapper.has_symbolic_sizes_strides() ||
      compat::data_access_is_forbidden(impl)) {
    return source;
  }
  TORCH_CHECK(
      source.device_type() != c10::kMeta,
      "a guarded wrapper on ",
      wrapper.device(),
      " cannot take the storage of a meta or fake tensor, which it would crash by reading");
  const bool is_readable = compat::peek_data_ptr(impl).get() != nullptr &&
                           source.device() == wrapper.device() && stores_its_layout(wrapper) &&
                           bytes_needed(wrapper) <= source.nbytes();
  return is_readable ? source : Shadows::instance().of(source);
}

c10::Storage storage_behind(const c10::Storage& storage) {
  if (auto original = Shadows::behind(storage)) {
    return original;
  }
  TORCH_CHECK(!compat::data_access_is_forbidden(*storage.unsafeGetStorageImpl()), kAbsentData);
  return storage;
}

}  // namespace tse
