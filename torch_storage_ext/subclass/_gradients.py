"""Derivatives across the boundary of a wrapper. _views.py has those of a transparent one.

An encoded tensor shares no history with other tensors: its inner tensors get no gradients, and its
`unwrap()` is a copy.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_storage_ext import _C
from torch_storage_ext._torch import transforms, views
from torch_storage_ext.subclass import _compiled_views
from torch_storage_ext.subclass._form import decoded, form_of


def has_tangent(tensor: Tensor) -> bool:
    return transforms.in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def without_history(tensor: Tensor) -> Tensor:
    """`tensor`, fit to be an inner tensor of an encoded one."""
    if not (tensor.requires_grad or has_tangent(tensor)):
        return tensor
    # A write to the encoded tensor cannot enter the history of an activation, so it must not reach
    # that activation's memory.
    is_activation = views.root_of(tensor).grad_fn is not None
    return tensor.detach().clone() if is_activation else tensor.detach()


def values_of(wrapper: Any) -> Tensor:
    """The values that an op would see. Autocast is off inside an op, so it is off here too."""
    if form_of(wrapper).is_transparent:
        inner: Tensor = wrapper.decode()
        return inner
    with transforms.no_autocast():
        values = decoded(wrapper)
    # `decode` may return an inner tensor itself, and a write to that would bypass `encode`.
    return values.clone() if _C.hold_a_common_storage(values, wrapper) else values


def unwrap(wrapper: Tensor) -> Tensor:
    if transforms.in_transform():
        # A transform replaces its inputs by tensors of its own, which have no `unwrap`. So this
        # wrapper came from outside, and is a constant to the transform.
        with transforms.outside_transforms():
            return unwrap(wrapper)
    if form_of(wrapper).is_transparent:
        return _compiled_views.unwrap(wrapper)
    # torch.compile cannot trace a Function that has a jvp, so that one is used only when needed.
    values: Tensor = (_DecodeDual if transforms.in_forward_mode() else _Decode).apply(wrapper)
    return values


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: Any) -> Tensor:
        ctx.form = form_of(wrapper)
        return values_of(wrapper).detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad


class _DecodeDual(_Decode):
    @staticmethod
    def jvp(ctx: Any, tangent: Any) -> Any:
        return tangent.unwrap() if isinstance(tangent, ctx.form.cls) else tangent
