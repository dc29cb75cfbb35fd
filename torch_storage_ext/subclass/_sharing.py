"""Checks on the memory that the inner tensors of an encoded tensor share with other tensors.

A write replaces the contents of the inner tensors. That is right only if every alias of the tensor
shares them, and no other tensor does. An override can break the first condition by copying in a
view op, and the second by reusing an argument's inner tensors in a new result.
"""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage, nn

from torch_storage_ext._torch import traceable, undeclared
from torch_storage_ext.storage import storage_id
from torch_storage_ext.subclass._form import Override, form_of, is_dense, is_encoded

# The storages of inner tensors that the override of a view op copied where it should have viewed.
_copies: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def has_values(tensor: Tensor) -> bool:
    """False for meta tensors, and for those that a compiler traces."""
    leaves = traceable.leaves(tensor)
    return all(type(t) in (Tensor, nn.Parameter) and not t.is_meta for t in leaves)


def share_a_storage(a: Any, b: Any) -> bool:
    """Whether any tensor in `a` has a storage in common with one in `b`, inner tensors included."""
    return not _storages_in(a).isdisjoint(_storages_in(b))


def noting_copies(override: Override) -> Override:
    """Wraps the override of a view op, to remember which inner tensors it copied."""

    def run(func: Any, *args: Any, **kwargs: Any) -> Any:
        out = override(func, *args, **kwargs)
        shared = _storages_in(args)
        for view in filter(is_encoded, undeclared.tensors_in(out)):
            for leaf in traceable.leaves(view):
                if type(leaf) is Tensor and storage_id(leaf) not in shared:
                    _copies.add(leaf.untyped_storage())
        return out

    return run


def unsharing(override: Override) -> Override:
    """Wraps the override of any other op, to copy a result that reuses an argument's memory."""

    def run(func: Any, *args: Any, **kwargs: Any) -> Any:
        out = override(func, *args, **kwargs)
        shared = _storages_in([*args, *kwargs.values()])

        def unshare(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(unshare, value))
            if is_encoded(value) and not form_of(value).is_view and shared & _storages_in(value):
                return form_of(value).map_inner(value, Tensor.clone)
            return value

        return unshare(out)

    return run


def why_unsafe_to_change(wrapper: Tensor, inner: Tensor) -> str | None:
    """Why new contents for one of the wrapper's inner tensors would give a wrong result, if so."""
    if any(leaf.untyped_storage() in _copies for leaf in traceable.leaves(inner)):
        return "is a copy that the override of a view op made, so the base would not see the write"
    # A slice covers some fraction of its base. An inner tensor that covers a larger fraction of its
    # own storage, such as the one scale of a whole matrix, also serves elements outside the slice.
    own_bytes, all_bytes = wrapper.nbytes, wrapper.untyped_storage().nbytes()
    fills_more = inner.nbytes * all_bytes > own_bytes * inner.untyped_storage().nbytes()
    if own_bytes < all_bytes and fills_more:
        return "the rest of the tensor uses too"
    return None


def _storages_in(value: Any) -> set[int]:
    tensors = undeclared.tensors_in(value)
    leaves = [leaf for tensor in tensors for leaf in traceable.leaves(tensor)]
    return {storage_id(leaf) for leaf in leaves if is_dense(leaf)}
