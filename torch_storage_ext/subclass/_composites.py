"""Overrides of composite ops, such as `aten.linear`.

Autograd splits such an op into others before `__torch_dispatch__` can see it, except in inference
mode. A class that overrides one is therefore given a `__torch_function__`, which catches the call
earlier and sends it down whole. The override computes the values, and the derivatives are those of
torch's own op, as they are for any other override.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext import _C
from torch_storage_ext._torch import composites, transforms
from torch_storage_ext._torch.pytree import tree_leaves, tree_map
from torch_storage_ext._torch.wrappers import without_torch_function
from torch_storage_ext.subclass._form import Form
from torch_storage_ext.subclass._gradients import has_tangent


def intercept(form: Form) -> None:
    """Makes calls reach the class's overrides of composite ops, if it has any."""
    ops = [op for table in form.overrides() for op in table if composites.spellings(op)]
    if ops:
        form.cls._whole_ops = WholeOps(ops)
        if composites.has_no_torch_function(form.cls):
            form.cls.__torch_function__ = classmethod(torch_function)


class WholeOps:
    """The composite ops that a class overrides.

    One op has several *spellings*, such as `F.linear` and `aten.linear.default`. `runners` maps
    each spelling to a function that runs it without letting autograd split it.
    """

    def __init__(self, ops: list[Any]) -> None:
        self._ops = ops
        self.runners = {s: _make_runner(s, op) for op in ops for s in composites.spellings(op)}

    def __reduce__(self) -> Any:
        return WholeOps, (self._ops,)


def torch_function(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs, runners = kwargs or {}, cls._whole_ops.runners
    if others := tuple(t for t in types if t is not Tensor and not hasattr(t, "_whole_ops")):
        return _leave_to(others, func, args, kwargs)
    if func in runners and "out" not in kwargs:
        return runners[func](*args, **kwargs)
    return composites.pass_on(func, types, args, kwargs)


def _leave_to(others: Any, func: Any, args: Any, kwargs: Any) -> Any:
    """Calls what torch would have called if our classes had no `__torch_function__`."""
    for other in others:
        if (out := other.__torch_function__(func, others, args, kwargs)) is not NotImplemented:
            return out
    return NotImplemented


@functools.cache
def _make_runner(spelling: Any, op: Any) -> Callable[..., Any]:
    is_linear = composites.packet_of(op) is torch.ops.aten.linear
    has_side_effects = composites.has_side_effects(op)

    def run_whole(*args: Any, **kwargs: Any) -> Any:
        with without_torch_function():
            call = functools.partial(spelling, *args, **kwargs)
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            backward = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
            forward = any(map(has_tangent, tensors))
            # Derivatives come from a second run, which an op with side effects must not have.
            if transforms.in_transform() or (has_side_effects and (backward or forward)):
                return call()
            with transforms.below_autograd():
                values = call()
            # Some ops return a view without declaring it, as `einsum("ij->ji", x)` does. Only
            # their parts tell autograd of the view, so that it can follow a write through it.
            is_recording = forward or torch.is_grad_enabled()
            may_be_view = (
                is_recording and not is_linear and _C.hold_a_common_storage(values, tensors)
            )
            if may_be_view and _C.hold_a_common_storage(view := call(), tensors):
                return view
            if not (backward or forward):
                return values
            if is_linear and not (forward or kwargs) and _is_plain_linear(values, *args):
                return _Linear.apply([values], *args, *[None] * (3 - len(args)))
            return tree_map(_with_derivatives_of, call(), values)

    # Dynamo could not trace the runner. This makes it leave that to AOTAutograd, which runs it as
    # eager mode does.
    runner: Callable[..., Any] = torch.compiler.allow_in_graph(run_whole)
    return runner


def _with_derivatives_of(original: Any, values: Any) -> Any:
    if isinstance(original, Tensor) and (original.requires_grad or has_tangent(original)):
        function = _SubstituteDual if has_tangent(original) else _Substitute
        return function.apply([values], original)
    return values


class _Substitute(torch.autograd.Function):
    """Gives `values` the derivatives of `original`. A list hides `values` from autograd."""

    @staticmethod
    def forward(ctx: Any, values: list[Tensor], original: Tensor) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return None, grad


class _SubstituteDual(_Substitute):
    @staticmethod
    def jvp(ctx: Any, values: None, tangent: Tensor) -> Any:
        return tangent


def _is_plain_linear(values: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `_Linear` has the right formula for this call."""
    return (
        isinstance(values, Tensor)
        and values.is_floating_point()
        and x.layout is torch.strided
        and not x.is_nested
        and weight.dim() == 2
        and (bias is None or bias.shape == weight.shape[:1])
    )


class _Linear(torch.autograd.Function):
    """Gives `values` the gradient of `linear`, so that torch's op need not run to record it."""

    @staticmethod
    def forward(ctx: Any, values: list[Tensor], x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        _, needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        x, weight = ctx.saved_tensors
        rows = grad.unsqueeze(0).flatten(0, -2)
        # Under autocast the gradient has a narrower dtype than the arguments.
        return (
            None,
            None if weight is None else grad @ weight.to(grad.dtype),
            None if x is None else rows.t() @ x.unsqueeze(0).flatten(0, -2).to(grad.dtype),
            rows.sum(0) if ctx.needs_input_grad[3] else None,
        )
