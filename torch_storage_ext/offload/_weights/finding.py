"""Finds the tensors of a model, or of an optimizer, that a budget may move."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_storage_ext import _C
from torch_storage_ext._torch import pytree, traceable


class Found(NamedTuple):
    """A parameter or buffer."""

    tensor: Tensor
    holders: list[Tensor]
    kind: str  # "trained", or the kind of a `_C.Weight`.


def model_tensors(model: nn.Module) -> list[Found]:
    """In the model's order. Tensors that share a storage all get the most demanding kind."""
    found: dict[int, Found] = {}
    kinds: dict[int, set[str]] = {}
    for module in model.modules():
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            kind = "trained" if tensor.requires_grad else "table" if is_table else "weight"
            found[id(tensor)] = Found(tensor, holders(tensor), kind)
            for holder in found[id(tensor)].holders:
                kinds.setdefault(_C.storage_id(holder), set()).add(kind)

    def settled(each: Found) -> Found:
        tied = {each.kind}.union(*(kinds[_C.storage_id(holder)] for holder in each.holders))
        return each._replace(kind=min(tied, key=("trained", "weight", "table").index))

    return list(map(settled, found.values()))


def in_leaving_order(found: list[Found]) -> list[Found]:
    """The frozen ones: first the tables, and then the last layers."""
    return [each for kind in ("table", "weight") for each in reversed(found) if each.kind == kind]


def state_tensors(optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]) -> list[Tensor]:
    return [
        holder
        for parameter in parameters
        for value in pytree.tree_leaves(optimizer.state.get(parameter))
        if isinstance(value, Tensor) and not value.requires_grad
        for holder in holders(value)
    ]


def unwrapped(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """accelerate and Lightning wrap the one that has the state."""
    inner = getattr(optimizer, "optimizer", None)
    return unwrapped(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def holders(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold a tensor's data, with its scales if it is quantized."""
    if nn.parameter.is_lazy(tensor):
        return []
    parts = [tensor]
    if type(tensor) not in (Tensor, nn.Parameter):
        if not traceable.is_traceable_wrapper(tensor):
            parts += _attached(tensor)
        parts = [leaf for part in parts for leaf in traceable.leaves(part)]
    return [
        part
        for part in parts
        if part.layout is torch.strided and not part.is_nested and _C.describe_storage(part)[1]
    ]


def storage_bytes(tensors: Iterable[Tensor]) -> list[int]:
    """One size for each storage."""
    return list({name: size for name, _, size, _ in map(_C.describe_storage, tensors)}.values())


def _attached(owner: object) -> Iterator[Tensor]:
    for name, value in vars(owner).items():
        if isinstance(value, Tensor):
            yield value
        elif name in ("quant_state", "state2") and value is not None:  # bitsandbytes
            yield from _attached(value)
