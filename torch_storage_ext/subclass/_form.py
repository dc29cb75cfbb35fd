"""What a `WrapperTensor` subclass has declared, and how its instances are taken apart and built.

The routes know a class only through its `Form`. That lets wrapper.py import them without a cycle.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext import _C
from torch_storage_ext._torch.compile_hooks import is_fake
from torch_storage_ext._torch.traceable import is_symbolic
from torch_storage_ext._torch.wrappers import make_unguarded
from torch_storage_ext.subclass.guarded import make_wrapper_subclass

Route = Callable[[Any, Any], Any]  # From an op's args and kwargs to its result.
Override = Callable[..., Any]
_STRIDED = torch.strided


class Form:
    """The description of one class.

    Everything is worked out at its first use, because cloudpickle makes a class empty and fills
    in its attributes afterwards.
    """

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.name: str = cls.__name__
        self.routes: dict[Any, Route] = {}

    def __reduce__(self) -> Any:
        return Form, (self.cls,)  # The routes are a cache, and stay out of a pickled class.

    @cached_property
    def is_transparent(self) -> bool:
        return len(self.cls.inner_names) == 1 and not self._redefines("decode")

    @cached_property
    def is_view(self) -> bool:
        return issubclass(self.cls, LazyView)

    @property
    def can_encode(self) -> bool:
        return self._redefines("encode")

    @cached_property
    def kin(self) -> frozenset[type]:
        """The classes whose instances this class's ops unwrap.

        They are the class itself and those of its bases that are, like it, transparent or encoded.
        """
        forms = (vars(base).get("_form") for base in self.cls.__mro__)
        return frozenset(f.cls for f in forms if f and f.is_transparent == self.is_transparent)

    def _redefines(self, method: str) -> bool:
        root = next(base for base in reversed(self.cls.__mro__) if "_form" in vars(base))
        return getattr(self.cls, method) is not getattr(root, method)

    def overrides(self) -> list[dict[Any, Override]]:
        """The table of overrides of each base, ending with the class's own."""
        return [vars(base).get("_overrides", {}) for base in reversed(self.cls.__mro__)]

    def inner_tensors(self, wrapper: Tensor) -> dict[str, Tensor]:
        """The inner tensors by name, without those that are None."""
        names = self.cls.inner_names
        return {name: inner for name in names if (inner := getattr(wrapper, name)) is not None}

    def metadata(self, wrapper: Tensor) -> dict[str, Any]:
        names = self.cls.metadata_names
        return {name: getattr(wrapper, name) for name in names} if names else {}

    def bind(self, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments by name, checked and with their defaults."""
        cls = self.cls
        names = cls.inner_names + cls.metadata_names
        if len(values) == len(names) and not named:
            parts = dict(zip(names, values, strict=True))
        else:
            parts = self._with_defaults(names, values, named)
        # If every inner tensor is None, the first is reported.
        for name in [n for n in cls.inner_names if parts[n] is not None] or names[:1]:
            if not isinstance(parts[name], Tensor):
                kind = type(parts[name]).__name__
                raise TypeError(f"{self._usage()}: {name} must be a Tensor, not {kind}")
        if self.is_transparent and not is_dense(parts[names[0]]):
            kinds = "dense tensors, not sparse, nested or quantized ones"
            raise ValueError(f"{self._usage()} wraps {kinds}")
        return parts

    def _with_defaults(
        self, names: tuple[str, ...], values: tuple[Any, ...], named: dict[str, Any]
    ) -> dict[str, Any]:
        cls = self.cls
        if len(values) > len(names):
            raise TypeError(f"{self._usage()} got {len(values)} positional arguments")
        if extra := named.keys() - names[len(values) :]:
            problem = f"an unexpected or repeated argument {min(extra)!r}"
            raise TypeError(f"{self._usage()} got {problem}")
        parts = {name: getattr(cls, name) for name in cls.metadata_names if hasattr(cls, name)}
        # A class attribute of None makes an inner tensor optional.
        parts.update({name: None for name in cls.inner_names if getattr(cls, name, 0) is None})
        parts.update(zip(names, values, strict=False), **named)
        for name in names:
            if name not in parts:
                raise TypeError(f"{self._usage()} is missing {name!r}")
        return parts

    def _usage(self) -> str:
        return f"{self.name}({', '.join(self.cls.inner_names + self.cls.metadata_names)})"

    def assemble(
        self,
        parts: dict[str, Any],
        size: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Any:
        """Makes an instance without its constructor, whose signature a subclass may change."""
        first = parts[self.cls.inner_names[0]]
        if first is None:
            first = next(parts[name] for name in self.cls.inner_names if parts[name] is not None)
        if size is None:
            size, stride = first.size(), stride or first.stride()
        if self.is_transparent:
            wrapper = self.shadow(first, size, stride)
        else:
            offset = parts["offset"] if self.is_view else None
            wrapper = make_wrapper_subclass(
                self.cls, size, stride, offset, dtype=dtype or first.dtype, device=first.device
            )
        vars(wrapper).update(parts)
        return wrapper

    def around(self, inner: Tensor, metadata: dict[str, Any]) -> Any:
        """A transparent instance with the layout of `inner`."""
        cls = self.cls
        if type(inner) is Tensor:
            # Starting with no sizes and copying the layout in C++ is faster than passing it in.
            wrapper = make_unguarded(cls, (), None, None, None, inner.dtype, _STRIDED, inner.device)
            _C.follow_inner(wrapper, inner)
        else:
            wrapper = self.shadow(inner, inner.size(), inner.stride())
        setattr(wrapper, cls.inner_names[0], inner)
        if metadata:
            vars(wrapper).update(metadata)
        return wrapper

    def shadow(self, inner: Tensor, size: Any, stride: Any) -> Any:
        """An instance with no attributes yet. See Note [Shadow storages] in csrc/wrapper.h."""
        layout = (size, stride, inner.storage_offset(), None, inner.dtype, _STRIDED, inner.device)
        wrapper = make_unguarded(self.cls, *layout)
        if is_fake(inner):
            # torch.compile must see that the two alias, if it is to refuse a write to one of them.
            _C.take_storage(wrapper, inner)
        _C.shadow_inner(wrapper, inner)
        return wrapper

    def map_inner(
        self,
        wrapper: Tensor,
        function: Callable[[Tensor], Tensor],
        dtype: torch.dtype | None = None,
        stride: Sequence[int] | None = None,
    ) -> Any:
        """An encoded tensor like `wrapper`, with `function` applied to each inner tensor."""
        parts = dict.fromkeys(self.cls.inner_names) | self.metadata(wrapper)
        for name, inner in self.inner_tensors(wrapper).items():
            parts[name] = function(inner)
        stride = wrapper.stride() if stride is None else stride
        return self.assemble(parts, wrapper.size(), stride, dtype or wrapper.dtype)

    def call_unwrapped(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
        """Calls `func` on decoded arguments. Also returns the wrappers that were among them."""
        found: list[Any] = []
        args = tuple(self._unwrap_all(args, found))
        if kwargs:
            kwargs = dict(zip(kwargs, self._unwrap_all(kwargs.values(), found), strict=True))
        return func(*args, **kwargs), found

    def _unwrap_all(self, values: Iterable[Any], found: list[Any]) -> list[Any]:
        # Unrelated wrapper classes stay wrapped, and get their turn when the op is called again.
        unwrapped = []
        for value in values:
            kind = type(value)
            if kind is not Tensor:
                if kind in self.kin:
                    found.append(value)
                    value = value.decode() if self.is_transparent else decoded(value)
                elif kind is list or kind is tuple:
                    value = kind(self._unwrap_all(value, found))
            unwrapped.append(value)
        return unwrapped


class LazyView:
    """The part of `EncodedView` that the routes need: a layout over the values of `base`."""

    __slots__ = ()

    base: Any
    offset: int

    def decode(self) -> Tensor:
        values, stride = decoded(self.base), self.base.stride()
        if values.stride() != stride:
            values = values.new_empty_strided(values.size(), stride).copy_(values)
        return self.select_from(values)

    def select_from(self: Any, values: Tensor) -> Tensor:
        """This view of `values`, which has the sizes and strides of the base."""
        return values.as_strided(self.size(), self.stride(), values.storage_offset() + self.offset)


def form_of(wrapper: Any) -> Form:
    form: Form = type(wrapper)._form
    return form


def is_encoded(value: Any) -> bool:
    form = getattr(type(value), "_form", None)
    return isinstance(form, Form) and not form.is_transparent


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is _STRIDED and not tensor.is_quantized and not tensor.is_nested


def decoded(wrapper: Any) -> Tensor:
    """`wrapper.decode()`, after checking that it has what the wrapper declares."""
    values = wrapper.decode()
    if not isinstance(values, Tensor):
        raise TypeError(
            f"{type(wrapper).__name__}.decode() must return a Tensor, not {type(values).__name__}"
        )
    if values.dtype != wrapper.dtype or not same_size(values, wrapper):
        raise RuntimeError(
            f"{type(wrapper).__name__}.decode() returned size {list(values.size())} and "
            f"{values.dtype}, but the tensor has size {list(wrapper.size())} and {wrapper.dtype}. "
            "Pass size= and dtype= to the constructor, and make decode() return self.dtype."
        )
    return values


def same_size(a: Tensor, b: Tensor) -> bool:
    """Whether the sizes agree. Symbolic ones are not compared, because that adds guards."""
    if is_symbolic(a) or is_symbolic(b):
        return a.dim() == b.dim()
    return a.size() == b.size()
