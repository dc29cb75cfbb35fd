"""Derivatives across the boundary of a wrapper: into it when it is made, and out of `unwrap`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_storage_ext._torch import transforms
from torch_storage_ext.subclass._form import Form, decoded, form_of
from torch_storage_ext.subclass._sharing import share_a_storage


def has_tangent(tensor: Tensor) -> bool:
    return transforms.in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def values_of(wrapper: Any) -> Tensor:
    """The values that an op would see. Autocast is off inside an op, so it is off here too."""
    if form_of(wrapper).is_transparent:
        inner: Tensor = wrapper.decode()
        return inner
    with transforms.no_autocast():
        values = decoded(wrapper)
    # `decode` may return an inner tensor itself. A later write to the wrapper would then change
    # values that autograd has saved, and autograd would not notice.
    return values.clone() if share_a_storage(values, wrapper) else values


def wrap(form: Form, tensor: Tensor, parts: dict[str, Any]) -> Any:
    """A transparent wrapper of `parts`, through which derivatives flow from and to `tensor`."""
    return _Wrap.apply(tensor, form, parts)


def unwrap(wrapper: Tensor) -> Tensor:
    if transforms.in_transform():
        # A transform replaces its inputs by tensors of its own, which have no `unwrap`. So this
        # wrapper came from outside, and is a constant to the transform.
        with transforms.outside_transforms():
            return unwrap(wrapper)
    # torch.compile cannot trace a Function that has a jvp, so that one is used only when needed.
    values: Tensor = (_UnwrapDual if transforms.in_forward_mode() else _Unwrap).apply(wrapper)
    return values


def _wrap_derivative(form: Form, metadata: dict[str, Any], derivative: Tensor) -> Any:
    if isinstance(derivative, form.cls) or transforms.is_transformed(derivative):
        return derivative
    parts = {**metadata, form.cls.inner_names[0]: derivative.detach()}
    if derivative.requires_grad or has_tangent(derivative):
        return wrap(form, derivative, parts)
    return form.assemble(parts)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, form: Form, parts: dict[str, Any]) -> Any:
        wrapper = form.assemble(parts)
        ctx.form, ctx.named = form, form.metadata(wrapper)
        return wrapper

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad.unwrap() if isinstance(grad, ctx.form.cls) else grad, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: None) -> Any:
        return _wrap_derivative(ctx.form, ctx.named, tangent)


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: Any) -> Tensor:
        ctx.form = form_of(wrapper)
        ctx.named = ctx.form.metadata(wrapper)
        return values_of(wrapper).detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return _wrap_derivative(ctx.form, ctx.named, grad) if ctx.form.is_transparent else grad


class _UnwrapDual(_Unwrap):
    @staticmethod
    def jvp(ctx: Any, tangent: Any) -> Any:
        return tangent.unwrap() if isinstance(tangent, ctx.form.cls) else tangent
