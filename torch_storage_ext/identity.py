"""Which tensors are the same memory: the questions that a serializer has to ask."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import chain, product
from typing import TypeVar

from torch import SymInt, Tensor, UntypedStorage

from torch_storage_ext import _C
from torch_storage_ext._overlap import (
    Footprint,
    Layout,
    connected_groups,
    footprint,
    links,
    overlap,
)
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext._torch.memory import element_holders
from torch_storage_ext.storage import storage_id

_Key = TypeVar("_Key")

# Stands in for a symbolic layout, which cannot be read without adding a guard to the trace.
_ALL_OF_A_STORAGE = Layout(item_bytes=2**63)


@outside_dynamo
def shares_memory(a: Tensor | UntypedStorage, b: Tensor | UntypedStorage) -> bool:
    """Whether a write to an element of one can be seen in the other.

    >>> x = torch.ones(4, 4)
    >>> shares_memory(x[0], x[:, 0]), shares_memory(x[:, 0], x[:, 1])
    (True, False)

    The answer is exact for any strides, offsets and dtypes, and no data is read. Separate storages
    over the same bytes share memory, but a tensor and its copy-on-write clone do not. A wrapper
    shares what the tensors that it holds share. Tensors with no address (meta,
    fake, freed, or on MPS) share memory when they overlap in one storage.

    An empty tensor shares with nothing. Sparse and jagged tensors are compared by all their values,
    and tensors with symbolic sizes by their storages. One memory at two addresses is not seen.

    Raises:
        RuntimeError: The strides interleave so irregularly that the solver gave up, which takes
            seconds at most. It never guesses.
    """
    for name, x in (("a", a), ("b", b)):
        if not isinstance(x, Tensor | UntypedStorage):
            raise TypeError(f"{name} must be a Tensor or an UntypedStorage, not {type(x).__name__}")
    return any(
        space_a == space_b and overlap(bytes_a, bytes_b)
        for (space_a, bytes_a), (space_b, bytes_b) in product(_locate(a), _locate(b))
    )


@outside_dynamo
def alias_groups(named: Mapping[_Key, object]) -> list[list[_Key]]:
    """The groups of two or more entries that are connected by `shares_memory`.

    >>> x = torch.ones(4)
    >>> alias_groups({"embedding": x, "bias": torch.ones(4), "head": x.detach()})
    [['embedding', 'head']]

    Groups and their keys are in the mapping's order. The relation is transitive: two halves of a
    buffer are in one group if the whole buffer is an entry too. Entries that are neither tensors
    nor storages, such as a module's extra state, are in no group.

    It takes O(n log n) for separate tensors, slices of a buffer, and columns or tiles of a matrix.
    Only entries that cross many others, or interleave with no common period, are compared in pairs.
    """
    if not isinstance(named, Mapping):
        raise TypeError(f"named must be a mapping of tensors, not {type(named).__name__}")
    # Keep the values alive, because a mapping that makes them on demand would reuse addresses.
    keys, values = list(named), list(named.values())
    spaces = defaultdict(list)
    for index, value in enumerate(values):
        if isinstance(value, Tensor | UntypedStorage):
            for space, region in _locate(value, owner=index):
                spaces[space].append(region)
    groups = connected_groups(chain.from_iterable(map(links, spaces.values())))
    return [[keys[index] for index in group] for group in groups]


class StorageContext:
    """Numbers the storages of one serialization 0, 1, 2... in the order in which it meets them.

    >>> context, x = StorageContext(), torch.ones(4)
    >>> context.key(x), context.key(torch.ones(4)), context.key(torch.ones(4)), context.key(x[1:])
    (0, 1, 2, 0)

    A storage made after another was freed gets a new key, even at the same address. No storage is
    kept alive. Threads may share a context.
    """

    def __init__(self) -> None:
        self._keys: dict[int, int] = {}
        self._lock = threading.Lock()

    @outside_dynamo
    def key(self, x: Tensor | UntypedStorage) -> int:
        """The key of `x`'s storage. It names the storage, and says nothing of its contents."""
        identity = storage_id(x)
        with self._lock:
            return self._keys.setdefault(identity, len(self._keys))


def _holders(tensor: Tensor, outer: tuple[int, ...] = ()) -> Iterator[Tensor]:
    """`element_holders`, and what is found in the wrappers that do not name their inner tensors."""
    for holder in element_holders(tensor):
        yield holder
        if type(holder) is not Tensor and _C.is_wrapper_with_layout(holder):
            path = (*outer, id(holder))  # A view may point back to its base, and the base to it.
            for held in _C.held_tensors(holder):
                if id(held) not in path:
                    yield from _holders(held, path)


def _locate(x: Tensor | UntypedStorage, owner: int = 0) -> Iterator[tuple[Hashable, Footprint]]:
    """The bytes of `x`'s elements, each set with the address space that it lies in.

    That space is the device, or for a storage with no address the storage itself.
    """
    for part in _holders(x) if isinstance(x, Tensor) else [x]:
        identity, address, storage_bytes, copy_on_write = _C.describe_storage(part)
        if (layout := _layout(part)) is None:
            continue
        twin = identity if copy_on_write else 0
        region = footprint(address, layout, owner, twin)
        _, end, *_ = region
        if address and end > address + storage_bytes:
            # The storage was shrunk, or several elements are packed into a byte. The memory past
            # its end belongs to other storages, so the tensor stands for just its own storage.
            region = footprint(address, Layout(storage_bytes), owner, twin)
        yield (part.device if address else identity), region


def _layout(x: Tensor | UntypedStorage) -> Layout | None:
    """None if there are no elements."""
    count = x.numel() if isinstance(x, Tensor) else x.nbytes()
    if not isinstance(count, int):
        return _ALL_OF_A_STORAGE
    if count == 0:
        return None
    if not isinstance(x, Tensor):
        return Layout(count)
    offset, strides = x.storage_offset(), x.stride()
    if not isinstance(offset, int) or SymInt in map(type, strides):
        return _ALL_OF_A_STORAGE
    return Layout(x.element_size(), offset, x.shape, strides)
