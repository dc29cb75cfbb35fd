"""How torch makes, pickles and looks past wrapper subclasses."""

from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch.compile_hooks import bypass_disk_cache, is_making_a_cache_key

make_unguarded: Any = Tensor._make_wrapper_subclass
# A `with` block in which no subclass's __torch_function__ runs.
without_torch_function: Any = torch._C.DisableTorchFunctionSubclass


def defines_torch_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def reduce_wrapper(wrapper: Any) -> tuple[Any, tuple[Any, ...]]:
    """What `Tensor.__reduce_ex__` gives for a wrapper, without asking for the wrapper's address.

    `torch.load(weights_only=True)` trusts both of the functions that this names, so the user has
    to allow only the class.
    """
    if is_making_a_cache_key():
        bypass_disk_cache(wrapper)
    wrapper._clear_non_serializable_cached_data()
    layout = (tuple(wrapper.size()), wrapper.stride(), wrapper.storage_offset(), wrapper.layout)
    args = (type(wrapper), wrapper.dtype, *layout, wrapper.device, wrapper.requires_grad)
    rebuild = torch._utils._rebuild_wrapper_subclass
    state = torch._utils._get_obj_state(wrapper)
    return torch._tensor._rebuild_from_type_v2, (rebuild, type(wrapper), args, state)


def set_state(wrapper: Tensor, state: Any) -> None:
    torch._utils._set_obj_state(wrapper, state)


def copy_attributes(source: Tensor, target: Tensor) -> None:
    """Sets each attribute and slot of `source` on `target`, whose other ones stay."""
    source._clear_non_serializable_cached_data()
    target._clear_non_serializable_cached_data()
    set_state(target, torch._utils._get_obj_state(source))
