"""The default routes of an encoded class.

An op that only reads runs on the decoded values. A view decodes when it is used. An op that copies,
places or manages memory runs on each inner tensor. Writes are in _writes.py.

`zeros_like` and the `new_` factories give plain tensors, because callers use them for new values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch import distributed, schemas, undeclared
from torch_storage_ext._torch.traceable import is_symbolic
from torch_storage_ext.storage import storage_id
from torch_storage_ext.subclass import _collectives, _writes
from torch_storage_ext.subclass._form import Form, LazyView, Route, form_of, is_encoded
from torch_storage_ext.subclass.aliasing import return_and_correct_aliasing

aten = torch.ops.aten


def choose(form: Form, func: Any, view_form: Form) -> Route:
    links = schemas.plan(func).links
    viewed = [link for link in links if not link.writes]
    route: Route = partial(_read, form, func)
    if viewed:
        route = partial(_view, form, view_form, func, viewed, route)
    if written := undeclared.written_arguments(func):
        write = _collectives.write if distributed.is_collective(func) else _writes.write
        route = partial(write, form, func, written, route)
    if func.overloadpacket in distributed.OPS_THAT_SHARD:
        route = partial(_unless_sharding, form, route)
    special = _ON_ANY.get(func) or (None if form.is_view else _ON_A_WHOLE_TENSOR.get(func))

    def run(args: Any, kwargs: Any) -> Any:
        out = NotImplemented if special is None else special(func, *args, **kwargs)
        if out is NotImplemented:
            out = route(args, kwargs)
        return return_and_correct_aliasing(func, args, kwargs, out)

    return run


def _read(form: Form, func: Any, args: Any, kwargs: Any) -> Any:
    return form.call_unwrapped(func, args, kwargs)[0]


def _unless_sharding(form: Form, route: Route, args: Any, kwargs: Any) -> Any:
    if sharder := distributed.sharder_in_progress():
        raise NotImplementedError(
            f"{sharder} would replace this {form.name} by shards of its decoded values, because it "
            "cannot shard an encoding. Keep the tensor whole (fully_shard has ignored_params), or "
            "replace it by its decode() first."
        )
    return route(args, kwargs)


def _view(
    form: Form, view_form: Form, func: Any, viewed: Any, read: Route, args: Any, kwargs: Any
) -> Any:
    for link in viewed:
        argument = undeclared.argument_of(link, args, kwargs)
        if not any(type(tensor) in form.kin for tensor in undeclared.tensors_in(argument)):
            continue
        if argument is args[0] and func.namespace == "aten":
            views = _lazy_views(view_form, func, args, kwargs)
            if views is not NotImplemented:
                return views
        # A view of a decoded copy would silently lose the next write through it.
        what = "a view of an encoded tensor" if form.is_view else f"a {form.name}"
        raise NotImplementedError(
            f"{func} reinterprets {what}. Call it on the result of decode(), or override it with "
            f"implements(torch.ops.{func})."
        )
    return read(args, kwargs)


def _lazy_views(view_form: Form, func: Any, args: Any, kwargs: Any) -> Any:
    """Runs a view op on a meta tensor, and returns encoded views with the resulting layouts."""
    wrapper, *rest = args
    base = wrapper.base if isinstance(wrapper, LazyView) else wrapper

    def view_like(layout: Tensor) -> Any:
        alias = base.detach()
        if _has_layout_of(layout, base):
            return alias
        parts = {"base": alias, "offset": layout.storage_offset()}
        return view_form.assemble(parts, layout.size(), layout.stride())

    elements = wrapper.untyped_storage().nbytes() // wrapper.element_size()
    stand_in = torch.empty(elements, dtype=wrapper.dtype, device="meta")
    stand_in = stand_in.as_strided(wrapper.size(), wrapper.stride(), wrapper.storage_offset())
    out = func(stand_in, *rest, **kwargs)
    if not isinstance(out, Tensor):
        return [view_like(part) for part in out]
    same_elements = out.dtype == wrapper.dtype and not (out.is_conj() or out.is_neg())
    return view_like(out) if same_elements else NotImplemented


def _has_layout_of(a: Tensor, b: Tensor) -> bool:
    """Whether two layouts are known to be equal. Symbolic ones are not compared."""
    if is_symbolic(a) or is_symbolic(b):
        return False
    return (a.size(), a.stride(), a.storage_offset()) == (b.size(), b.stride(), b.storage_offset())


# The functions in the two tables at the end are built-in overrides. They take the op and its
# arguments, and return NotImplemented to get the default.


def _each_inner(func: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return form_of(wrapper).map_inner(wrapper, lambda inner: func(inner, *args, **kwargs))


def _is_pinned(func: Any, wrapper: Any, *args: Any, **kwargs: Any) -> bool:
    inner_tensors = form_of(wrapper).inner_tensors(wrapper).values()
    return all(func(inner, *args, **kwargs) for inner in inner_tensors)


def _record_stream(func: Any, wrapper: Any, stream: Any) -> None:
    for inner in form_of(wrapper).inner_tensors(wrapper).values():
        func(inner, stream)


def _is_set_to(func: Any, a: Tensor, b: Tensor) -> bool:
    return storage_id(a) == storage_id(b) and _has_layout_of(a, b)


def _refuse_as_source(func: Any, target: Tensor, source: Any, *args: Any, **kwargs: Any) -> Any:
    if is_encoded(target):
        return NotImplemented
    raise NotImplementedError(
        f"{func} cannot make a plain tensor share the memory of a {type(source).__name__}, which "
        "holds no decoded values. Use copy_, or pass the result of decode()."
    )


def _copy_to(
    func: Any, wrapper: Any, non_blocking: bool = False, pin_memory: Any = None, **options: Any
) -> Any:
    def copy(inner: Tensor, **changes: Any) -> Tensor:
        return inner.to(non_blocking=non_blocking, copy=True, **changes)

    return _convert(copy, wrapper, **options)


def _empty_like(func: Any, wrapper: Any, **options: Any) -> Any:
    has_own_format = options.get("memory_format") not in (None, torch.preserve_format)
    if has_own_format or not undeclared.is_called_from_python(options):
        return NotImplemented  # The caller wants scratch space, as dropout does for its mask.
    allocate = partial(torch.empty_like, pin_memory=options.pop("pin_memory"))
    return _convert(allocate, wrapper, **options)


def _convert(
    make: Callable[..., Tensor],
    wrapper: Any,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
) -> Any:
    """Makes a new tensor for each inner one.

    A new dtype goes to the inner tensors that have the wrapper's dtype, and a new memory format to
    those that have its layout. If the encoding cannot take the change, this returns
    `NotImplemented`, and the op gives a plain tensor.
    """
    form = form_of(wrapper)
    inner_tensors = form.inner_tensors(wrapper).values()
    if layout not in (None, torch.strided):
        return NotImplemented
    if dtype not in (None, wrapper.dtype):
        has_floats = any(tensor.is_floating_point() for tensor in (wrapper, *inner_tensors))
        if not (dtype.is_floating_point and has_floats):
            return NotImplemented

    def lies_like_wrapper(inner: Tensor) -> bool:
        return bool(inner.size() == wrapper.size() and inner.stride() == wrapper.stride())

    stride = None
    if memory_format not in (None, torch.preserve_format) and not wrapper.is_contiguous(
        memory_format=memory_format
    ):
        if not any(map(lies_like_wrapper, inner_tensors)):
            return NotImplemented
        stride = torch.empty(wrapper.size(), device="meta", memory_format=memory_format).stride()

    def convert(inner: Tensor) -> Tensor:
        restrided = stride is not None and lies_like_wrapper(inner)
        return make(
            inner,
            device=device,
            dtype=dtype if inner.dtype == wrapper.dtype else None,
            memory_format=memory_format if restrided else torch.preserve_format,
        )

    return form.map_inner(wrapper, convert, dtype, stride)


_ON_ANY: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _each_inner,
    aten.alias.default: _each_inner,
    aten.is_pinned.default: _is_pinned,
    aten.record_stream.default: _record_stream,
    aten.is_set_to.default: _is_set_to,
    aten.set_.source_Tensor: _refuse_as_source,
    aten.set_.source_Tensor_storage_offset: _refuse_as_source,
}
# These do not apply to views. A copy of a view is plain, because only the class knows how to cut a
# part out of its encoding.
_ON_A_WHOLE_TENSOR: dict[Any, Callable[..., Any]] = {
    aten.clone.default: _copy_to,
    aten._to_copy.default: _copy_to,
    aten.empty_like.default: _empty_like,
    aten._pin_memory.default: _each_inner,
    aten._lazy_clone.default: _each_inner,
    aten.copy_.default: _writes.copy_encoding,
}
