"""Turns a state dict with wrappers into plain tensors and text, and back.

Version 1 of the format is one JSON object, under the key `torch_storage_ext` of the metadata:

    version   1
    tensors   {key: [dtype, size]} for each plain tensor in the file
    entries   {name: value} in the state dict's order; values are as in _stored_values.py
    modules   the state dict's `_metadata`, which holds the versions of its modules

A tensor in a value is an object of one of three kinds:

    key, order                  a whole stored tensor, with its dimensions in that order in memory
    key, size, stride, offset   a view of a stored tensor that several entries share
    class, size, stride, dtype, inner, context
                                a wrapper, with what its `__tensor_flatten__` gave

Files outlive releases, so a change to any of this needs a new version and a reader for each.
"""

import json
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch import traceable
from torch_storage_ext.identity import alias_groups
from torch_storage_ext.storage import storage_id
from torch_storage_ext.subclass._form import is_dense
from torch_storage_ext.subclass._stored_values import (
    Classes,
    MissingClassError,
    from_json,
    name_of,
    to_json,
)
from torch_storage_ext.subclass.wrapper import EncodedView

_METADATA_KEY = "torch_storage_ext"
_VERSION = 1


def flatten_state_dict(state_dict: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Turns a state dict with wrappers into plain tensors and text, as safetensors takes them.

    >>> from torch_storage_ext import WrapperTensor
    >>> class Mine(WrapperTensor):
    ...     pass
    >>> weight = Mine(torch.ones(2))
    >>> tensors, metadata = flatten_state_dict({"embedding": weight, "head": weight})
    >>> tensors
    {'embedding.inner': tensor([1., 1.])}
    >>> unflatten_state_dict(tensors, metadata, [Mine])["head"]
    Mine(tensor([1., 1.]))

    Any wrapper with `__tensor_flatten__` will do. The tensors are contiguous, and no two overlap:
    memory that several entries share is stored once. They are not copies unless they have to be.

    Metadata and extra state may hold None, numbers, strings, bytes, dtypes, devices, containers,
    enums, named tuples and dataclasses. A DTensor, or a sparse or nested tensor, is refused.

    Raises:
        TypeError: An entry cannot be stored. The message names it.
        ValueError: Entries share memory in different dtypes, or through different storages.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping, not {type(state_dict).__name__}")
    writer, entries = _Writer(), {}
    for name, value in state_dict.items():
        try:
            if not isinstance(name, str):
                raise TypeError("its name is not a string")
            entries[name] = writer.value(name, value)
        except TypeError as error:
            raise TypeError(f"cannot store the entry {name!r}: {error}") from None
    modules = writer.value("_metadata", getattr(state_dict, "_metadata", None))
    tensors = writer.place_tensors()
    document = {
        "version": _VERSION,
        "tensors": {key: _summary(tensor) for key, tensor in tensors.items()},
        "entries": entries,
        "modules": modules,
    }
    return tensors, {"format": "pt", _METADATA_KEY: json.dumps(document, separators=(",", ":"))}


def unflatten_state_dict(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None, classes: Iterable[type] = ()
) -> dict[str, Any]:
    """The state dict that `flatten_state_dict` was given. Entries that were tied are tied again.

    Nothing is imported, and no code from the file is run. The tensors' names, sizes and dtypes are
    checked, but their values have no checksum, as in any safetensors file.

    Args:
        classes: The wrapper classes that may be built, and any enums, named tuples and dataclasses
            in their metadata.

    Raises:
        ValueError: The input is damaged, was not written by `flatten_state_dict`, has a newer
            version, or needs a class that is not among `classes`.
    """
    reader = _Reader(tensors, Classes([EncodedView, *classes]))
    if not isinstance(metadata, Mapping) or _METADATA_KEY not in metadata:
        raise ValueError(
            f"the metadata has no {_METADATA_KEY!r} key, so these tensors were not written by "
            "flatten_state_dict, or its metadata was not saved with them"
        )
    try:
        document = json.loads(metadata[_METADATA_KEY])
        if (version := document["version"]) == _VERSION:
            return reader.state_dict(document)
    except MissingClassError as error:
        raise ValueError(str(error)) from None
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, AssertionError) as e:
        cause = f"it lacks {e}" if isinstance(e, KeyError) else e
        raise ValueError(f"this flattened state dict is damaged: {cause}") from e
    raise ValueError(
        f"this state dict has format version {version!r}, and this release reads version "
        f"{_VERSION}. Upgrade torch_storage_ext."
    )


def _summary(tensor: Tensor) -> list[Any]:
    return [str(tensor.dtype), list(tensor.size())]


class _Writer:
    """Describes the entries first. Where each plain tensor goes is decided when all are known."""

    def __init__(self) -> None:
        self._leaves: list[tuple[str, Tensor, dict[str, Any]]] = []

    def value(self, name: str, value: Any) -> Any:
        return to_json(value, lambda tensor: self._tensor(name, tensor))

    def _tensor(self, name: str, tensor: Tensor) -> dict[str, Any]:
        if not is_dense(tensor):
            raise TypeError("it holds a sparse, nested or quantized tensor")
        if traceable.is_traceable_wrapper(tensor):
            parts, context = traceable.flatten(tensor)
            return {
                "class": name_of(type(tensor)),
                "size": list(tensor.size()),
                "stride": list(tensor.stride()),
                "dtype": str(tensor.dtype),
                "inner": {part: self.value(f"{name}.{part}", t) for part, t in parts.items()},
                "context": self.value(name, context),
            }
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            raise TypeError(f"it holds a {type(tensor).__name__}, which has no __tensor_flatten__")
        node: dict[str, Any] = {}
        self._leaves.append((name, tensor.detach().resolve_conj().resolve_neg(), node))
        return node

    def place_tensors(self) -> dict[str, Tensor]:
        """Fills in the description of each plain tensor, and returns what is to be stored."""
        groups = alias_groups({index: leaf[1] for index, leaf in enumerate(self._leaves)})
        grouped = {index for group in groups for index in group}
        groups += [[index] for index in range(len(self._leaves)) if index not in grouped]
        stored: dict[str, Tensor] = {}
        for group in sorted(groups):
            names, members, nodes = zip(*(self._leaves[index] for index in group), strict=True)
            key = names[0]
            while key in stored:
                key += "_"
            stored[key], descriptions = _place(names, members)
            for node, description in zip(nodes, descriptions, strict=True):
                node.update(key=key, **description)
        return stored


def _place(names: tuple[str, ...], members: tuple[Tensor, ...]) -> tuple[Tensor, list[Any]]:
    """One contiguous tensor that holds all `members`, and how each of them is made from it."""
    first = members[0]
    if len({(storage_id(tensor), tensor.dtype) for tensor in members}) > 1:
        raise ValueError(
            f"cannot keep {', '.join(names)} tied: they share memory in different dtypes or "
            "through different storages. Clone all but one of them."
        )
    if len({(tensor.size(), tensor.stride(), tensor.storage_offset()) for tensor in members}) == 1:
        order = sorted(range(first.dim()), key=lambda dim: -first.stride()[dim])
        return first.contiguous(), [{"order": order}] * len(members)
    start = min(int(tensor.storage_offset()) for tensor in members)
    length = max(map(_end, members)) - start
    views = [
        {"size": list(t.size()), "stride": list(t.stride()), "offset": t.storage_offset() - start}
        for t in members
    ]
    if first.is_contiguous() and first.numel() == length:
        return first, views
    # A copy, because the gaps in this range may belong to other entries.
    return first.as_strided([length], [1], start).clone(), views


def _end(tensor: Tensor) -> int:
    reach = sum(
        (size - 1) * step for size, step in zip(tensor.size(), tensor.stride(), strict=True)
    )
    return int(tensor.storage_offset()) + reach + 1


class _Reader:
    def __init__(self, tensors: Mapping[str, Tensor], classes: Classes) -> None:
        if not isinstance(tensors, Mapping):
            raise TypeError(f"tensors must be a mapping, not {type(tensors).__name__}")
        # A lazy mapping would load a new copy at each lookup, which would untie the entries.
        self._tensors = dict(tensors)
        self._classes = classes
        self._made: dict[str, Tensor] = {}

    def state_dict(self, document: Any) -> dict[str, Any]:
        expected = document["tensors"]
        for key in expected.keys() | self._tensors.keys():
            if key not in expected:
                raise ValueError(f"the metadata does not describe the tensor {key!r}")
            if key not in self._tensors:
                raise ValueError(f"the tensor {key!r} is missing")
            if (found := _summary(self._tensors[key])) != expected[key]:
                raise ValueError(f"the tensor {key!r} is {found}, but was {expected[key]}")
            self._tensors[key] = self._tensors[key].contiguous()
        state: Any = OrderedDict((k, self._value(node)) for k, node in document["entries"].items())
        if (modules := self._value(document["modules"])) is not None:
            state._metadata = modules
        return state  # type: ignore[no-any-return]

    def _value(self, node: Any) -> Any:
        return from_json(node, self._classes, self._tensor)

    def _tensor(self, node: Any) -> Tensor:
        """Equal descriptions give aliases, as tied weights are in a module's `state_dict()`."""
        identity = json.dumps(node)
        if identity in self._made:
            return self._made[identity].detach()
        made = self._made[identity] = self._wrapper(node) if "class" in node else self._plain(node)
        return made

    def _plain(self, node: Any) -> Tensor:
        stored = self._tensors[node["key"]]
        if "order" in node:
            order = node["order"]
            return (
                stored.permute(order).contiguous().permute([*map(order.index, range(len(order)))])
            )
        start = int(stored.storage_offset())
        view = stored.as_strided(node["size"], node["stride"], start + node["offset"])
        if node["offset"] < 0 or _end(view) > start + stored.numel():
            raise ValueError(f"a view reaches outside the tensor {node['key']!r}")
        return view

    def _wrapper(self, node: Any) -> Tensor:
        cls = self._classes.find(node["class"])
        inner = {name: self._value(part) for name, part in node["inner"].items()}
        size, stride = torch.Size(node["size"]), tuple(node["stride"])
        wrapper = traceable.unflatten(cls, inner, self._value(node["context"]), size, stride)
        if _summary(wrapper) != [node["dtype"], node["size"]]:
            raise ValueError(
                f"a {cls.__name__} came back as {_summary(wrapper)}, "
                f"but was {[node['dtype'], node['size']]}"
            )
        return wrapper
