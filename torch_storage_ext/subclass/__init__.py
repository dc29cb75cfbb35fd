"""Wrapper subclasses that alias like plain tensors and cannot crash."""

from torch_storage_ext.subclass._state_dict import flatten_state_dict, unflatten_state_dict
from torch_storage_ext.subclass.aliasing import return_and_correct_aliasing
from torch_storage_ext.subclass.guarded import make_wrapper_subclass
from torch_storage_ext.subclass.patch import Patch, patch_torch
from torch_storage_ext.subclass.wrapper import WrapperTensor

__all__ = [
    "Patch",
    "WrapperTensor",
    "flatten_state_dict",
    "make_wrapper_subclass",
    "patch_torch",
    "return_and_correct_aliasing",
    "unflatten_state_dict",
]
