// The storage and layout of wrapper subclasses. Nothing here uses Python.
//
// Every `wrapper` below keeps its data in inner tensors.
// See Note [Tensors that never read their storage].
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/TensorImpl.h>

namespace tse {

// Note [Guarded storages]
// ~~~~~~~~~~~~~~~~~~~~~~~
// torch gives a wrapper a storage that has a size and a null address, and whatever gets past
// __torch_dispatch__ dereferences it. A guarded storage throws when it is asked for its address.
// The guard is on the storage rather than the tensor, so it also covers the storage's Python object
// and any plain tensor that is pointed at it. The price is that torch can no longer resize such a
// storage, or recognise a wrapper by its null address when it pickles one: we do both ourselves.
// Storage::is_alias_of also throws for a guarded storage, unless the two storages are the same.
void guard_storage(c10::TensorImpl& wrapper);

// Gives the wrapper an empty storage of its own, guarded if the old one was.
void reset_storage(c10::TensorImpl& wrapper);

// False for a subclass that computes its sizes in Python and ignores the stored ones.
bool stores_its_layout(const c10::TensorImpl& tensor);

// Copies sizes, strides and offset, and makes a storage without data large enough for them.
void take_layout(c10::TensorImpl& wrapper, const c10::TensorImpl& source);

// Note [Shadow storages]
// ~~~~~~~~~~~~~~~~~~~~~~
// A wrapper that stands for exactly one inner tensor uses the shadow of that tensor's storage: a
// guarded storage of the same size, of which there is at most one per storage. Two such wrappers
// therefore alias exactly when their inner tensors do, however they came to be: as views, by
// wrapping one tensor twice, or out of a checkpoint. Neither storage keeps the other alive.
//
// This also copies the conjugate and negative bits, which torch resolves before it calls
// __torch_dispatch__ and so must see on the wrapper. A wrapper that has been given its inner
// tensor's own storage keeps it.
void shadow_inner(c10::TensorImpl& wrapper, const c10::TensorImpl& inner);

// Null if the storage has no shadow now. A shadow holds one weak reference to its storage.
c10::Storage existing_shadow(const c10::Storage& storage);

// The storage that `wrapper` may take in order to alias `source`. That is `source` itself, unless
// the wrapper is guarded and would crash by reading it, because it is too small, absent or on
// another device. Such a wrapper gets the shadow of `source`.
c10::Storage storage_safe_for(const c10::TensorImpl& wrapper, const c10::Storage& source);

// The storage that `storage` is the shadow of, or else itself. Throws for other guarded storages.
c10::Storage storage_behind(const c10::Storage& storage);

}  // namespace tse
