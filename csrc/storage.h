// The storage ops, written once for all devices. They have two front ends: the Python functions in
// python/storage_bindings.cpp and the dispatcher ops in ops.cpp.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/TensorImpl.h>

#include <cstdint>

namespace tse {

enum class Access { kRead, kWrite };

// The tensor's storage. Throws, naming the cause, for a tensor that has none, such as a sparse one.
const c10::Storage& storage_of(const c10::TensorImpl& tensor);

// The size of the smallest storage that holds every element of a tensor with concrete sizes.
size_t bytes_needed(const c10::TensorImpl& tensor);

// Use this in place of Storage::is_alias_of. That reads both data pointers, which throws for a
// guarded wrapper's storage.
inline bool is_same_storage(const c10::Storage& a, const c10::Storage& b) {
  return a.unsafeGetStorageImpl() == b.unsafeGetStorageImpl();
}

// The storage's C++ owners. Its Python object is left out: merely looking at a storage from
// Python creates that object, which then lives as long as the storage.
int64_t use_count(const c10::Storage& storage);

// A number that no other storage of this process has had or will have.
uint64_t storage_id(const c10::Storage& storage);

// False on MPS, where a storage's data pointer is the handle of a Metal buffer: torch casts it to
// id<MTLBuffer> in ATen/native/mps/OperationUtils.h, and passes a tensor's offset beside it.
inline bool data_pointer_is_address(const c10::Storage& storage) {
  return storage.device_type() != c10::kMPS;
}

// The address of the first element, or 0 if there are no elements. Throws if there is no address.
uint64_t address(const c10::TensorImpl& tensor, Access access);
uint64_t address(const c10::Storage& storage, Access access);

// Says that the program has been given the storage's address, and may keep it for as long as the
// storage lives. The engine then leaves its bytes where they are. Both need a `StorageLock`, or the
// GIL.
void note_address_escape(const c10::Storage& storage);
bool address_has_escaped(const c10::Storage& storage);

// Note [Tensors that never read their storage]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// The storage of a wrapper subclass or a fake tensor only records who aliases whom. No kernel
// reads it, so any storage will do, and its sizes (which may be symbolic, or nested ints) need not
// fit. Such a tensor is recognised by having __torch_dispatch__ and no data. When it takes a
// storage that does have data it is marked, so that it is not taken for the data's owner later.
bool is_dataless_subclass(const c10::TensorImpl& tensor);

// Whether this is a wrapper that was promised never to crash. See Note [Guarded storages].
bool is_guarded_wrapper(const c10::TensorImpl& tensor);

// Replaces the storage and nothing else, with no check and no version bump. The caller vouches
// that the tensor fits the storage or never reads it.
void swap_storage(c10::TensorImpl& tensor, const c10::Storage& source);

// The checked form of swap_storage. A tensor that reads its storage refuses a source that it could
// not safely read, and otherwise has its version bumped. For a guarded wrapper, see
// `storage_safe_for`. If this throws, nothing has changed.
void set_storage(c10::TensorImpl& tensor, const c10::Storage& source);

// Note [Storage ops stay out of graphs]
// ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
// A compiler is free to fuse, reorder and reuse buffers, so inside a graph a use count or an
// address describes the compiler's plan rather than the program, and a swap loses its aliasing.
// Evaluating them while tracing is no better: the answer would be frozen into the graph. So they
// refuse. torch.compile responds by running them eagerly between two graphs; export fails.
[[noreturn]] void refuse_to_trace(const char* op);

}  // namespace tse
