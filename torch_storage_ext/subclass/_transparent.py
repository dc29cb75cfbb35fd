"""The default routes of a transparent class: run the op on the inner tensor, and wrap again."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_storage_ext import _C
from torch_storage_ext._torch import schemas
from torch_storage_ext._torch.distributed import OPS_THAT_STORE_A_GRADIENT, is_storing_a_gradient
from torch_storage_ext._torch.wrappers import make_unguarded
from torch_storage_ext.subclass import _views
from torch_storage_ext.subclass._form import Form, Route, is_dense
from torch_storage_ext.subclass.aliasing import return_and_correct_aliasing

_STRIDED = torch.strided


def choose(form: Form, func: Any) -> Route:
    if schemas.is_inplace_view(func):
        return partial(_relayout_inner, form, func)
    written = [link for link in schemas.plan(func).links if link.writes]
    if written:
        return partial(_write_to_inner, form, func, written)

    def run(args: Any, kwargs: Any) -> Any:
        out, found = form.call_unwrapped(func, args, kwargs)
        return return_and_correct_aliasing(func, args, kwargs, _wrap(form, out, found))

    def run_view(args: Any, kwargs: Any) -> Any:
        if args and _C.has_long_replay(args[0]):
            _views.shorten_replay(args[0])
        return run(args, kwargs)

    route = run_view if schemas.plan(func).links else run
    return partial(_maybe_store_gradient, route) if func in OPS_THAT_STORE_A_GRADIENT else route


def _wrap(form: Form, value: Any, found: list[Any]) -> Any:
    if isinstance(value, Tensor):
        if not is_dense(value):
            return value
        cls = form.cls
        if type(value) is Tensor:
            # Starting with no sizes and copying the layout in C++ is faster than passing it in.
            wrapper = make_unguarded(cls, (), None, None, None, value.dtype, _STRIDED, value.device)
            _C.follow_inner(wrapper, value)
        else:
            wrapper = form.shadow(value, value.size(), value.stride())
        setattr(wrapper, cls.inner_names[0], value)
        for name in cls.metadata_names:
            setattr(wrapper, name, getattr(next(w for w in found if type(w) is cls), name))
        return wrapper
    if type(value) is list or type(value) is tuple:
        return type(value)([_wrap(form, item, found) for item in value])
    return value


def _maybe_store_gradient(route: Route, args: Any, kwargs: Any) -> Any:
    """Gives a parameter's `.grad` the real storage of its inner tensor, in a distributed program.

    DistributedDataParallel asks whether each gradient aliases its bucket, and that question raises
    for a guarded storage. The real storage cannot cause a crash either, because the wrapper has
    the layout of its inner tensor.
    """
    out = route(args, kwargs)
    if is_storing_a_gradient() and type(out) is not Tensor:
        _C.take_storage(out, out.decode())
    return out


def _write_to_inner(
    form: Form, func: Any, written: list[schemas.Link], args: Any, kwargs: Any
) -> Any:
    out, found = form.call_unwrapped(func, args, kwargs)
    resizes = any(link.is_out for link in written)
    for wrapper in found:
        inner = wrapper.decode()
        # While torch.compile traces, a wrapper has its own symbols for its sizes. Keep those,
        # unless the op may have resized the tensor.
        if resizes or type(inner) is Tensor:
            _C.follow_inner(wrapper, inner)
    only_result_is_argument = isinstance(out, Tensor) and written[0].result is not None
    return return_and_correct_aliasing(
        func, args, kwargs, out if only_result_is_argument else _wrap(form, out, found)
    )


def _relayout_inner(form: Form, func: Any, args: Any, kwargs: Any) -> Any:
    inner_args = [_C.storage_behind(x) if isinstance(x, UntypedStorage) else x for x in args]
    _, found = form.call_unwrapped(func, inner_args, kwargs)
    if found[0] is args[0]:
        _C.follow_inner(args[0], args[0].decode())
    return args[0]
