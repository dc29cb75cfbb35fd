"""The protocol by which a wrapper subclass shows its inner tensors."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def is_traceable_wrapper(tensor: Tensor) -> bool:
    return is_traceable_wrapper_subclass(tensor)


def is_symbolic(tensor: Any) -> bool:
    """Whether a compiler has made the layout symbolic, so that comparing it would add a guard."""
    return bool(tensor._has_symbolic_sizes_strides)


def flatten(wrapper: Any) -> tuple[dict[str, Any], Any]:
    """A wrapper's parts by attribute name, and the context that `unflatten` needs.

    The parts are tensors, except for opaque objects such as a DTensor's mesh.
    """
    names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def unflatten(cls: Any, parts: dict[str, Any], context: Any, size: Any, stride: Any) -> Tensor:
    wrapper: Tensor = cls.__tensor_unflatten__(parts, context, size, stride)
    return wrapper


def leaves(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold `tensor`'s data: itself, unless it is a traceable wrapper."""
    if not is_traceable_wrapper(tensor):
        return [tensor]
    parts, _ = flatten(tensor)
    return [leaf for part in parts.values() if isinstance(part, Tensor) for leaf in leaves(part)]
