"""The copies that `torch.distributed.checkpoint.async_save` makes before it returns.

Its stagers allocate a wrapper's copy with an ordinary op, whose ordinary result would not do: that
of an encoded tensor is plain, and that of `new_empty` is contiguous.
"""

from typing import Any

import torch

from torch_storage_ext._torch import distributed
from torch_storage_ext.subclass._form import Route
from torch_storage_ext.subclass.guarded import make_wrapper_subclass

aten = torch.ops.aten


def _without_attributes(wrapper: Any, device: torch.device) -> Any:
    """The stager goes on to give this a copy of each of the wrapper's attributes."""
    layout = wrapper.size(), wrapper.stride(), wrapper.storage_offset()
    return make_wrapper_subclass(type(wrapper), *layout, dtype=wrapper.dtype, device=device)


def _encoded_alike(wrapper: Any, device: torch.device) -> Any:
    """The stager keeps this, and fills it with `copy_` for each checkpoint."""
    return aten._to_copy.default(wrapper, device=device)


ALLOCATORS = {aten.new_empty.default: _without_attributes, aten.zeros_like.default: _encoded_alike}


def allocate_if_staging(func: Any, route: Route, args: Any, kwargs: Any) -> Any:
    if distributed.is_called_by_stager():
        return ALLOCATORS[func](args[0], kwargs["device"])
    return route(args, kwargs)
