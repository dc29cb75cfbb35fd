"""Saves a traceable wrapper subclass as its inner tensors, each of which may then leave."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext import _C
from torch_storage_ext._torch import traceable
from torch_storage_ext._torch.autograd import is_movable_part, no_dispatch, no_torch_function
from torch_storage_ext._torch.dynamo import outside_dynamo

# Saves an inner tensor, and says whether that may leave.
SavePart = Callable[[Tensor], tuple[object, bool]]


class SavedWrapper:
    """It holds neither the wrapper, which could be a reference cycle, nor the parts that move."""

    def __init__(self, wrapper: Tensor, save_part: SavePart) -> None:
        self._type = type(wrapper)
        self._size, self._stride = wrapper.size(), wrapper.stride()
        self._fixed, self._context = traceable.flatten(wrapper)
        self._saved: dict[str, object] = {}
        self._identities: dict[str, int] = {}
        self.may_leave = False
        for name, part in list(self._fixed.items()):
            if isinstance(part, Tensor) and is_movable_part(wrapper, name):
                self._fixed[name], self._identities[name] = None, id(part)
                self._saved[name], may_leave = save_part(part)
                self.may_leave |= may_leave
        with no_torch_function(), no_dispatch():
            self._counter = torch.empty(0, device="cpu")
        _C.share_version(self._counter, wrapper)

    @outside_dynamo
    def stands_for(self, wrapper: Tensor) -> bool:
        """Whether the wrapper still has the parts that were saved."""
        return all(id(getattr(wrapper, name)) == was for name, was in self._identities.items())

    @outside_dynamo
    def unpack(self) -> Tensor:
        parts: dict[str, Any] = dict(self._fixed)
        parts.update((name, _C.unpack_hook(saved)) for name, saved in self._saved.items())
        wrapper = traceable.unflatten(self._type, parts, self._context, self._size, self._stride)
        _C.share_version(wrapper, self._counter)
        return wrapper


def save_wrapper(tensor: Tensor, save_part: SavePart) -> SavedWrapper | None:
    """None if the tensor cannot be taken apart."""
    if not traceable.is_traceable_wrapper(tensor) or tensor.is_conj() or tensor.is_neg():
        return None
    return SavedWrapper(tensor, save_part)
