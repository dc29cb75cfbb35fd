"""The part of the `gradient` check that is about `wrap` and `unwrap` themselves.

An instance may share memory with the tensor that it was made from, or with its unwrapped values.
Autograd must then know the two as views of each other. If it does not, a write to one changes the
values of the other and not its history, and the gradients through that other are wrong.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from torch_storage_ext.testing._calls import Call, copy_with_layout, tensors_in
from torch_storage_ext.testing._contents import Convert, holders, unwrapping_methods
from torch_storage_ext.testing._outcome import Difference, Outcome
from torch_storage_ext.testing._subject import NothingToCompare, Subject
from torch_storage_ext.testing._values import close

# A leaf, and two tensors that come from it: the one to write to, and the one to read.
_Scene = tuple[Tensor, Tensor, Tensor]
# Each changes the derivative as it changes the values. A class may lack one of them.
_WRITES: tuple[Convert, ...] = (lambda tensor: tensor.mul_(2), lambda tensor: tensor.zero_())


def _wrapping(subject: Subject, values: Tensor) -> _Scene:
    leaf = values.clone().requires_grad_()
    tensor = leaf.clone()
    instance = subject.wrap(tensor)
    if not any(part.requires_grad for part in (instance, *holders(instance))):
        raise NothingToCompare  # `wrap` has detached the tensor, and is then like `detach()`.
    return leaf, tensor, instance


def _unwrapping(subject: Subject, values: Tensor, unwrap: Convert) -> _Scene:
    leaf = subject.wrap(copy_with_layout(values)).requires_grad_()
    instance = leaf.clone()
    unwrapped = unwrap(instance)
    if not unwrapped.requires_grad:
        raise NothingToCompare  # It is outside autograd, as `.data` is.
    return leaf, instance, unwrapped


def _state(subject: Subject, leaf: Tensor, tensor: Tensor) -> list[Tensor]:
    """Copies of the values of `tensor`, and of the gradient that it gives."""
    (gradient,) = torch.autograd.grad(tensor, leaf, torch.ones_like(tensor), retain_graph=True)
    return [next(subject.readings(each.detach())).detach().clone() for each in (tensor, gradient)]


def _misses_a_write(subject: Subject, make: Callable[[], _Scene], *, to_first: bool) -> bool:
    for write in _WRITES:
        # Any error will do, since it comes before a wrong gradient.
        with contextlib.suppress(Exception):
            leaf, *pair = make()
            written, read = pair if to_first else reversed(pair)
            old_values, old_gradient = _state(subject, leaf, read)
            write(written)
            values, gradient = _state(subject, leaf, read)
            return not close(values, old_values) and close(gradient, old_gradient)
    return False


def _scenes(
    op: str, subject: Subject, values: Tensor
) -> Iterator[tuple[Callable[[], _Scene], str, str]]:
    """Each way across the boundary, with names for the tensors before and after it."""
    if op == "wrap":
        yield partial(_wrapping, subject, values), "the tensor that was wrapped", "the instance"
        return
    methods = unwrapping_methods(type(subject.wrap(copy_with_layout(values))), "unwrap", "to_local")
    for unwrap in [*methods, *([subject.unwrap] if subject.unwrap else [])]:
        result = f"the result of {getattr(unwrap, '__name__', 'unwrap')}"
        yield partial(_unwrapping, subject, values, unwrap), "the instance", result


def check_history(call: Call, subject: Subject) -> Outcome:
    """It counts as no compared call, because it runs none of the ops that were asked for."""
    (values,) = tensors_in(subject.twins(call).plain)
    for make, first, second in _scenes(call.info.name, subject, values):
        for to_first, written, read in ((False, second, first), (True, first, second)):
            if _misses_a_write(subject, make, to_first=to_first):
                cause = "two tensors share memory but not history"
                detail = f"a write to {written} changes {read}, but not the gradient through it"
                return Outcome(compared=False, differences=[Difference("gradient", cause, detail)])
    return Outcome(compared=False)
