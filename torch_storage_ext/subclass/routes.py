"""How an op runs on a `WrapperTensor`.

A *route* is a function from an op's args and kwargs to its result. One is chosen for each class and
overload at the first call, and cached. The defaults are in _transparent.py and _encoded.py.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch_storage_ext._torch import schemas, undeclared
from torch_storage_ext.subclass import _encoded, _sharing, _staging, _transparent
from torch_storage_ext.subclass._form import Form, Override, Route
from torch_storage_ext.subclass.aliasing import return_and_correct_aliasing

_Check = Callable[[Any, Any, Any], Any]  # From a result, args and kwargs to the result.


def choose(form: Form, func: Any, view_form: Form) -> Route:
    """The route of `func` for one class.

    It tries the class's own override, then those of its bases, and then the default. Each override
    passes the call on by returning `NotImplemented`. `view_form` describes the class of an encoded
    tensor's views.
    """
    overrides = form.overrides()
    route: Route
    if schemas.is_composite(func) and (any(overrides) or not form.is_transparent):
        # Inference mode leaves composite ops whole. Split them as the other modes do, so that
        # overrides of the parts apply, and so that a view among the parts stays a view.
        route = partial(_decompose, func)
    elif form.is_transparent:
        route = _transparent.choose(form, func)
    else:
        route = _encoded.choose(form, func, view_form)
    for table in overrides:
        for op in (func.overloadpacket, func):
            if op in table:
                route = partial(_run_override, table[op], _check_of(form, func), route, func)
    if func in _staging.ALLOCATORS:
        route = partial(_staging.allocate_if_staging, func, route)
    return route


def _check_of(form: Form, func: Any) -> _Check | None:
    """What keeps later writes to an override's result right. See _sharing.py."""
    plan = schemas.plan(func)
    if undeclared.written_arguments(func):
        return None
    if form.is_transparent:
        # What a composite op such as `einsum` shares is made a view, as it is for plain tensors.
        return None if plan.links or plan.may_copy else _sharing.unshare
    if not plan.links:  # The schema promises a new result.
        return _sharing.unshare
    # An op such as `reshape` or `to` is free to return either a view or a copy.
    return None if plan.may_copy else _sharing.note_copies


def _decompose(func: Any, args: Any, kwargs: Any) -> Any:
    return return_and_correct_aliasing(func, args, kwargs, schemas.decompose(func, args, kwargs))


def _run_override(
    override: Override, check: _Check | None, default: Route, func: Any, args: Any, kwargs: Any
) -> Any:
    out = override(func, *args, **kwargs)
    if out is NotImplemented:
        return default(args, kwargs)
    if check is not None:
        out = check(out, args, kwargs)
    return return_and_correct_aliasing(func, args, kwargs, out)


def _retired(*args: Any) -> Any:
    raise RuntimeError("this route was pickled by an earlier release, and is no longer used")


# A class that release 0.1.0 pickled by value, as the checker's repro scripts do, holds a cache of
# routes that names these functions. The cache is ignored, but the pickle has to load.
_call_unwrapped = _convert = _copy = _map_inner = _read_only = _retired
_relayout_inner = _wrap = _write_to_inner = _retired
