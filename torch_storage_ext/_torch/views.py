"""What autograd keeps about views."""

from collections.abc import Callable

import torch
from torch import Tensor


def root_of(tensor: Tensor) -> Tensor:
    """The tensor whose history a write to `tensor` enters."""
    base = tensor._base
    return tensor if base is None else base


def is_plain(tensor: Tensor) -> bool:
    """Whether this is a plain tensor, or a compiler's stand-in for one."""
    return type(tensor) in (Tensor, torch.nn.Parameter) or hasattr(type(tensor), "_mode_key")


def elements_of(tensor: Tensor) -> tuple[torch.dtype, bool, bool]:
    """How the tensor reads its storage. `as_strided` keeps this."""
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def starts_inside_its_storage(tensor: Tensor) -> bool:
    """False for a symbolic offset too, because asking about that would add a guard."""
    offset = tensor.storage_offset()
    return type(offset) is int and offset != 0


def apply_of(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its Python part, which is for torch.func and takes half the time."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def is_replaying_for_a_write() -> bool:
    """Whether backward is at the node that stands for a write to a view."""
    return type(torch._C._current_autograd_node()).__name__ == "CopySlices"
