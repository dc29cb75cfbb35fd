"""Describes tensors' storages and shared memory as text, for snapshot tests."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, product

import torch
from torch import Tensor

from torch_storage_ext._torch.wrappers import without_torch_function
from torch_storage_ext.identity import shares_memory
from torch_storage_ext.testing._contents import holders, named_parts, storage_of


def _with_parts(name: str, tensor: Tensor, outer: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    yield name, tensor
    outer = (*outer, id(tensor))
    for attribute, part in (named_parts(tensor) or {}).items():
        if id(part) not in outer:
            yield from _with_parts(f"{name}.{attribute}", part, outer)


def _layout(tensor: Tensor) -> str:
    # A jagged dimension would print with a process-wide counter, as in `j7`, so it becomes `?`.
    def numbers(values: tuple[int, ...]) -> str:
        return ", ".join(str(value) if type(value) is int else "?" for value in values)

    words = [] if type(tensor) is Tensor else [type(tensor).__name__]
    dtype = str(tensor.dtype).removeprefix("torch.")
    if torch.nn.parameter.is_lazy(tensor):  # It has no shape yet.
        return " ".join([*words, dtype])
    if tensor.is_nested and tensor.layout == torch.strided:
        return " ".join([*words, dtype, "nested"])
    words.append(f"{dtype}[{numbers(tensor.shape)}]")
    if tensor.layout == torch.strided:
        words.append(f"strides ({numbers(tensor.stride())})")
        words.append(f"offset {numbers((tensor.storage_offset(),))}")  # type: ignore[arg-type]
    else:
        words.append(str(tensor.layout).removeprefix("torch."))
    return " ".join(words + ["conj"] * tensor.is_conj() + ["neg"] * tensor.is_neg())


def _contents(members: list[Tensor]) -> str:
    for tensor in members:
        if named_parts(tensor) is None:
            with without_torch_function():
                size = tensor.untyped_storage().nbytes()
            return f"{size if type(size) is int else '?'} bytes"
    return "no data"


def describe_aliasing(**tensors: Tensor) -> str:
    """Says which tensors use which storage, and which of them share memory.

    >>> x = torch.ones(2, 2)
    >>> print(describe_aliasing(x=x, top=x[0], bottom=x[1], copy=x.clone()), end="")
    storage 0, 16 bytes
      x: float32[2, 2] strides (2, 1) offset 0
      top: float32[2] strides (1) offset 0
      bottom: float32[2] strides (1) offset 2
    storage 1, 16 bytes
      copy: float32[2, 2] strides (2, 1) offset 0
    x shares memory with top, bottom

    The text has no address, device or process-wide number, so one `expecttest` snapshot serves
    every run. A wrapper is followed by its inner tensors. No data is read.
    """
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}")
    by_storage: dict[int | None, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        for path, part in _with_parts(name, tensor, ()):
            by_storage[storage_of(part)][path] = part

    lines = []
    numbers = {storage: n for n, storage in enumerate(s for s in by_storage if s is not None)}
    for storage, members in by_storage.items():
        if storage is None:
            lines.append("no storage")
        else:
            lines.append(f"storage {numbers[storage]}, {_contents(list(members.values()))}")
        first_names: dict[int, str] = {}
        for name, tensor in members.items():
            first = first_names.setdefault(id(tensor), name)
            lines.append(f"  {name}: {_layout(tensor) if first == name else f'is {first}'}")

    sharers = defaultdict(list)
    for a, b in combinations(tensors, 2):
        if any(shares_memory(*pair) for pair in product(holders(tensors[a]), holders(tensors[b]))):
            sharers[a].append(b)
    sharing = [f"{name} shares memory with {', '.join(rest)}" for name, rest in sharers.items()]
    return "".join(f"{line}\n" for line in lines + (sharing or ["no memory is shared"]))
