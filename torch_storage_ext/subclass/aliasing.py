"""`return_and_correct_aliasing`: planned here once per overload, and run in C++ on every call."""

# mypy: disable-error-code="empty-body"

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_storage_ext import _C
from torch_storage_ext._native import native
from torch_storage_ext._torch import schemas
from torch_storage_ext._torch.autograd import no_dispatch


@native
def return_and_correct_aliasing(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None, out: Any
) -> Any:
    """Makes the result of a `__torch_dispatch__` relate to its arguments as a plain tensor's does.

    >>> x, y = torch.ones(2), torch.ones(2)
    >>> return_and_correct_aliasing(torch.ops.aten.add_.Tensor, (x, 1), {}, y) is x
    True

    End `__torch_dispatch__` with it, in place of torch's function of the same name. Views get
    their base's storage. An argument that the op wrote to takes the place of its result, with the
    sizes and the version that it would have as a plain tensor. Custom ops get the same from their
    schemas. Where a schema cannot tell whether the op copied, as for `reshape` in inference mode,
    the result is a view if its largest inner tensor shares a storage with an argument's.

    Args:
        func, args, kwargs: What `__torch_dispatch__` was called with.
        out: The op's result on the inner tensors, wrapped again.

    Raises:
        TypeError, ValueError: The call does not fit `func`'s schema. Nothing has been changed.
    """


def relayout(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None, out: Any) -> None:
    """Gives a wrapper the layout and the storage that an in-place view op leaves a tensor with.

    The op runs on meta tensors with the same layouts, so the wrapper is untouched if it fails.
    """
    kwargs = kwargs or {}
    wrapper, *others = (*args, *kwargs.values())
    if not _C.is_wrapper_with_layout(wrapper):
        return
    with no_dispatch():
        stand_ins = [_on_meta(x) for x in (wrapper, *others)]
        stand_in = stand_ins[0]
        old_storage = stand_in.untyped_storage()
        func(*stand_ins[: len(args)], **dict(zip(kwargs, stand_ins[len(args) :], strict=True)))
    if stand_in.untyped_storage() is not old_storage:  # One of the overloads of set_.
        _C.take_storage(wrapper, others[0] if others else None)
    _C.take_layout(wrapper, stand_in)


def _on_meta(value: Any) -> Any:
    if isinstance(value, UntypedStorage):
        return torch.empty(value.nbytes(), dtype=torch.uint8, device="meta").untyped_storage()
    if isinstance(value, Tensor):
        storage = _on_meta(value.untyped_storage())
        empty = torch.empty(0, dtype=value.dtype, device="meta")
        return empty.set_(storage, value.storage_offset(), value.size(), value.stride())
    return value


_C.set_aliasing_planner(functools.partial(schemas.plan, relayout=relayout))
