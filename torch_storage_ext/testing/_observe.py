"""Runs one call, and records what it did to its tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch import opinfo
from torch_storage_ext._torch.pytree import tree_leaves
from torch_storage_ext.testing._calls import Arguments, Call, tensors_in
from torch_storage_ext.testing._contents import storage_of


@dataclass(frozen=True)
class Observation:
    """The state after a call. Inputs come first in each mapping, then results."""

    tensors: dict[str, Tensor]
    other_results: dict[str, Any]
    version_bumps: dict[str, int]
    storages_before: dict[str, int | None]


def observe(call: Call, arguments: Arguments, *, compiled: bool = False) -> Observation:
    inputs = dict(zip(call.input_names(), tensors_in(arguments), strict=True))
    versions = {name: opinfo.version(tensor) for name, tensor in inputs.items()}
    storages = {name: storage_of(tensor) for name, tensor in inputs.items()}
    result = call.run(arguments, compiled=compiled)
    if result is NotImplemented:  # `__rsub__` and its like return this for a TypeError.
        raise NotImplementedError(f"{call.info.name} returned NotImplemented")
    if isinstance(result, tuple | list):
        leaves = tree_leaves(list(result))
        results = {f"result[{index}]": leaf for index, leaf in enumerate(leaves)}
    else:
        results = {"result": result}
    return Observation(
        tensors=inputs | {name: r for name, r in results.items() if isinstance(r, Tensor)},
        other_results={name: r for name, r in results.items() if not isinstance(r, Tensor)},
        version_bumps={name: opinfo.version(inputs[name]) - versions[name] for name in inputs},
        storages_before=storages,
    )


def metadata(tensor: Tensor) -> dict[str, Any]:
    """A tensor's metadata, without the strides and offset that affect no element's position."""
    fields: dict[str, Any] = {
        "shape": tuple(tensor.shape),
        "dtype": tensor.dtype,
        "device": tensor.device,
        "layout": tensor.layout,
        "conjugate bit": tensor.is_conj(),
        "negative bit": tensor.is_neg(),
    }
    if tensor.layout == torch.strided and tensor.numel() > 0:
        dims = zip(tensor.shape, tensor.stride(), strict=False)
        fields["strides"] = tuple(stride if size > 1 else None for size, stride in dims)
        fields["storage offset"] = tensor.storage_offset()
    return fields
