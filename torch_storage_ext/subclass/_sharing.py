"""Checks on the memory that the inner tensors of a wrapper share with other tensors.

A write replaces the contents of the inner tensors. That is right only if every alias of the tensor
shares them, and no other tensor does. An override can break the first condition by copying in a
view op, and the second by reusing an argument's memory, or another result's, in a new result.
"""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage, nn

from torch_storage_ext import _C
from torch_storage_ext._torch import traceable, undeclared
from torch_storage_ext.storage import storage_id
from torch_storage_ext.subclass._form import form_of, is_dense, is_encoded

# The storages of inner tensors that the override of a view op copied where it should have viewed.
_copies: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def has_values(tensor: Tensor) -> bool:
    """False for meta tensors, and for those that a compiler traces."""
    leaves = traceable.leaves(tensor)
    return all(type(t) in (Tensor, nn.Parameter) and not t.is_meta for t in leaves)


def note_copies(out: Any, args: Any, kwargs: Any) -> Any:
    """Remembers which inner tensors the override of a view op copied. It returns `out`."""
    shared = _storages_in(args)
    for view in filter(is_encoded, undeclared.tensors_in(out)):
        for leaf in traceable.leaves(view):
            if type(leaf) is Tensor and storage_id(leaf) not in shared:
                _copies.add(leaf.untyped_storage())
    return out


def unshare(out: Any, args: Any, kwargs: Any) -> Any:
    """The result of any other override, with copies of what it shares with another tensor."""
    others = [args, [*kwargs.values()]] if kwargs else args
    if isinstance(out, Tensor) and not _C.hold_a_common_storage(out, others):
        return out
    return _unshared(out, [others])


def _unshared(value: Any, others: list[Any]) -> Any:
    """`value`, with copies of the tensors that `others` use. It then joins `others` itself."""
    if type(value) in (list, tuple):
        return type(value)([_unshared(item, others) for item in value])
    if _C.hold_a_common_storage(value, others):
        if is_encoded(value) and not form_of(value).is_view:
            value = form_of(value).map_inner(value, lambda inner: _unshared(inner, [*others]))
        else:
            value = value.clone()
    others.append(value)
    return value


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
