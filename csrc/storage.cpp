#include "storage.h"

#include <c10/util/Exception.h>

#include "torch_compat.h"
#include "wrapper.h"

namespace tse {
namespace {

// Marks a wrapper that has taken a storage with data. See Note [Tensors that never read their
// storage]. A view does not inherit the mark, but gets its own when it takes its base's storage.
struct BorrowsStorage final : c10::BackendMeta {
  explicit BorrowsStorage(bool was_guarded) : was_guarded(was_guarded) {}
  const bool was_guarded;
};

bool has_data(const c10::Storage& storage) {
  return compat::peek_data_ptr(*storage.unsafeGetStorageImpl()).get() != nullptr;
}

const BorrowsStorage* borrower_mark(const c10::TensorImpl& tensor) {
  return dynamic_cast<BorrowsStorage*>(const_cast<c10::TensorImpl&>(tensor).get_backend_meta());
}

bool is_strided_nested(const c10::TensorImpl& tensor) {
  return tensor.key_set().has(c10::DispatchKey::NestedTensor);
}

int64_t elements_per_byte(c10::ScalarType dtype) {
  return dtype == c10::kQUInt4x2 ? 2 : dtype == c10::kQUInt2x4 ? 4 : 1;
}

const char* why_no_data(const c10::Storage& storage) {
  if (storage.device_type() == c10::kMeta) {
    return "it is on the meta device, as the storage of a meta or fake tensor is";
  }
  if (storage.sym_nbytes() == 0) {
    return "it is empty or was freed (resized to 0 bytes)";
  }
  return "it belongs to a wrapper tensor, whose data is in its inner tensors";
}

[[noreturn]] void throw_no_address(const c10::TensorImpl& tensor) {
  const auto& storage = tensor.unsafe_storage();
  const bool on_meta = storage.device_type() == c10::kMeta;
  if (is_dataless_subclass(tensor)) {
    TORCH_CHECK(
        !on_meta || tensor.device().is_meta(), "a fake tensor has no address: it holds no data");
    TORCH_CHECK(on_meta, "a wrapper tensor has no address: its data is in its inner tensors");
  }
  TORCH_CHECK(!on_meta, "a meta tensor has no address: it holds no data");
  TORCH_CHECK(!tensor._is_zerotensor(), "a zero tensor has no address: it holds no data");
  TORCH_CHECK(
      !tensor.key_set().has(c10::DispatchKey::Functionalize),
      "a functional wrapper tensor has no address: its data is in its inner tensor");
  TORCH_CHECK(
      false,
      "this tensor has no address: its storage was freed or shrunk, and holds ",
      storage.sym_nbytes(),
      " of the ",
      bytes_needed(tensor),
      " bytes that it needs");
}

uint64_t base_address(const c10::Storage& storage, Access access) {
  TORCH_CHECK(
      data_pointer_is_address(storage),
      "memory on an MPS device has no address: its data pointer is the handle of a Metal buffer. "
      "Use storage_id or shares_memory to compare tensors.");
  const void* data = access == Access::kWrite ? storage.mutable_data() : storage.data();
  return reinterpret_cast<uintptr_t>(data);
}

void check_readable(const c10::TensorImpl& tensor, const c10::Storage& source) {
  TORCH_CHECK(
      !tensor.key_set().has(c10::DispatchKey::Functionalize),
      "unsafe_set_storage_: a tensor under functionalization cannot change its storage");
  const c10::Device device = tensor.device();
  const bool on_meta = device.is_meta();
  const size_t needed = bytes_needed(tensor);
  TORCH_CHECK(
      on_meta || has_data(source) || (needed == 0 && source.sym_nbytes() == 0),
      "unsafe_set_storage_: the source storage has no data: ",
      why_no_data(source));
  TORCH_CHECK(
      source.device() == device,
      "unsafe_set_storage_: the source is on another device: ",
      source.device(),
      ", while the tensor is on ",
      device);
  TORCH_CHECK(
      source.nbytes() >= needed,
      "unsafe_set_storage_: the source storage is too small: it has ",
      source.nbytes(),
      " bytes and the tensor needs ",
      needed);
}

}  // namespace

const c10::Storage& storage_of(const c10::TensorImpl& tensor) {
  constexpr c10::DispatchKeySet kTransformKeys(
      {c10::DispatchKey::FuncTorchBatched,
       c10::DispatchKey::FuncTorchGradWrapper,
       c10::DispatchKey::BatchedNestedTensor,
       c10::DispatchKey::Batched});
  TORCH_CHECK(
      !tensor.key_set().has_any(kTransformKeys),
      "a tensor inside vmap, grad or another torch.func transform has no storage of its own");
  const auto& storage = tensor.unsafe_storage();
  if (C10_UNLIKELY(!storage)) {
    TORCH_CHECK(
        false,
        "a tensor with layout ",
        tensor.layout(),
        " has no storage; for a sparse tensor, pass its values or indices");
  }
  return storage;
}

size_t bytes_needed(const c10::TensorImpl& tensor) {
  if (tensor.numel() == 0) {
    return 0;
  }
  if (is_strided_nested(tensor)) {
    // A strided nested tensor has no strides of its own, and treats its storage as one buffer.
    return tensor.unsafe_storage().nbytes();
  }
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  int64_t elements = tensor.storage_offset() + 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    elements += (sizes[dim] - 1) * strides[dim];
  }
  if (C10_UNLIKELY(tensor.is_quantized())) {
    const int64_t packing = elements_per_byte(c10::typeMetaToScalarType(tensor.dtype()));
    elements = (elements + packing - 1) / packing;
  }
  return static_cast<size_t>(elements) * tensor.itemsize();
}

int64_t use_count(const c10::Storage& storage) {
  const bool python_owner = compat::python_object_holds_reference(*storage.unsafeGetStorageImpl());
  return static_cast<int64_t>(storage.use_count()) - (python_owner ? 1 : 0);
}

uint64_t address(const c10::TensorImpl& tensor, Access access) {
  const auto& storage = storage_of(tensor);
  if (C10_UNLIKELY(!has_data(storage) || is_dataless_subclass(tensor))) {
    if (tensor.sym_numel().maybe_as_int() == 0) {
      return 0;
    }
    throw_no_address(tensor);
  }
  const size_t needed = bytes_needed(tensor);
  if (needed == 0) {
    return 0;
  }
  if (C10_UNLIKELY(needed > storage.nbytes())) {
    throw_no_address(tensor);
  }
  return base_address(storage, access) + tensor.storage_offset() * tensor.itemsize();
}

uint64_t address(const c10::Storage& storage, Access access) {
  if (storage.sym_nbytes().maybe_as_int() == 0) {
    return 0;
  }
  TORCH_CHECK(has_data(storage), "this storage has no address: ", why_no_data(storage));
  return base_address(storage, access);
}

void note_address_escape(const c10::Storage& storage) {
  if (has_data(storage)) {
    compat::mark_storage(*storage.unsafeGetStorageImpl());
  }
}

bool address_has_escaped(const c10::Storage& storage) {
  return compat::is_marked(*storage.unsafeGetStorageImpl());
}

bool is_dataless_subclass(const c10::TensorImpl& tensor) {
  return tensor.is_python_dispatch() &&
         (!has_data(tensor.unsafe_storage()) || borrower_mark(tensor) != nullptr);
}

bool is_guarded_wrapper(const c10::TensorImpl& tensor) {
  if (!tensor.is_python_dispatch()) {
    return false;
  }
  const BorrowsStorage* mark = borrower_mark(tensor);
  return (mark != nullptr && mark->was_guarded) ||
         compat::data_access_is_forbidden(*tensor.unsafe_storage().unsafeGetStorageImpl());
}

void swap_storage(c10::TensorImpl& tensor, const c10::Storage& source) {
  if (C10_UNLIKELY(is_dataless_subclass(tensor) && has_data(source)) &&
      tensor.get_backend_meta() == nullptr) {
    tensor.set_backend_meta(c10::make_intrusive<BorrowsStorage>(is_guarded_wrapper(tensor)));
  }
  compat::replace_storage(tensor, source);
}

void set_storage(c10::TensorImpl& tensor, const c10::Storage& source) {
  if (is_same_storage(storage_of(tensor), source)) {
    return;
  }
  if (is_dataless_subclass(tensor)) {
    swap_storage(tensor, storage_safe_for(tensor, source));
    return;
  }
  check_readable(tensor, source);
  // Before the swap, as this throws for an inference tensor outside inference mode.
  tensor.bump_version();
  swap_storage(tensor, source);
}

void refuse_to_trace(const char* op) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false,
      "torch_storage_ext.",
      op,
      " cannot be traced or exported: a graph does not keep the storages of the program that it "
      "was made from. Call it outside the traced code.");
}

}  // namespace tse
