"""Wrappers whose absent data cannot be reached. See Note [Guarded storages] in csrc/wrapper.h."""

import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.types import Device

from torch_storage_ext import _C
from torch_storage_ext._torch import distributed, traceable, wrappers
from torch_storage_ext._torch.compile_hooks import bypass_disk_cache, is_refaking
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.subclass.aliasing import relayout

_Wrapper = TypeVar("_Wrapper", bound=Tensor)
_Function = TypeVar("_Function")
_TENSOR_DATA: Any = Tensor.data


def make_wrapper_subclass(
    cls: type[_Wrapper],
    size: Sequence[int],
    strides: Sequence[int] | None = None,
    storage_offset: int | None = None,
    memory_format: torch.memory_format | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    device: Device = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    dispatch_sizes_strides_policy: str | None = None,
    dispatch_device: bool = False,
    dispatch_layout: bool = False,
    _extra_dispatch_keys: Any = None,
    storage_size: int | None = None,
) -> _Wrapper:
    """`Tensor._make_wrapper_subclass`, for a tensor that raises where that one would crash.

    >>> class Hollow(torch.Tensor):
    ...     __torch_dispatch__ = classmethod(lambda *args: NotImplemented)
    >>> make_wrapper_subclass(Hollow, (2, 3)).untyped_storage().data_ptr()  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    RuntimeError: this storage belongs to a wrapper tensor, whose data is in its inner tensors...

    The first call for a class puts a base between it and `Tensor`, with versions of pickling,
    `deepcopy`, `share_memory_` and `.data =` that work on the inner tensors. The class's own
    definitions of those still win. Its first complex instance turns lazy conjugation back on in its
    `__torch_dispatch__`.

    An unpickled instance is guarded only if the class has that base by then, and uses its
    `__setstate__`: the pickle names only torch's functions, which `weights_only=True` trusts.
    Use our `return_and_correct_aliasing` with it, because torch's asks for the address.

    Raises:
        TypeError: `cls` is not a subclass of `Tensor` that defines `__torch_dispatch__`.
        ValueError: A size, stride or offset is negative, or together they overflow.
    """
    if not (isinstance(cls, type) and issubclass(cls, GuardedTensor)):
        _insert_guarded_base(cls)
    _C.check_layout(size, strides, storage_offset, dtype or torch.get_default_dtype(), storage_size)
    wrapper: _Wrapper = wrappers.make_unguarded(
        cls,
        size,
        strides,
        storage_offset,
        memory_format,
        dtype,
        layout,
        device,
        pin_memory,
        requires_grad,
        dispatch_sizes_strides_policy,
        dispatch_device,
        dispatch_layout,
        _extra_dispatch_keys,
        storage_size,
    )
    _C.guard_storage(wrapper)
    if dtype is not None and dtype.is_complex:
        _dispatch_with_math_bits(cls)
    return wrapper


def _dispatch_with_math_bits(cls: Any) -> None:
    """Makes lazy conjugation work inside the class's `__torch_dispatch__`.

    torch switches it off there, so a kernel that conjugates for its own use gives wrong values.
    """
    own = inspect.getattr_static(cls, "__torch_dispatch__")
    if not isinstance(own, classmethod | staticmethod) or hasattr(own.__func__, "has_math_bits"):
        return

    @functools.wraps(own.__func__)
    def dispatch(actual: type, *args: Any, **kwargs: Any) -> Any:
        bound = own.__get__(None, actual)
        return _C.call_with_math_bits(lambda args, kwargs: bound(*args, **kwargs), args, kwargs)

    cls.__torch_dispatch__ = classmethod(with_math_bits(dispatch))


def with_math_bits(dispatch: _Function) -> _Function:
    """Marks a `__torch_dispatch__` that runs its ops through `call_with_math_bits`."""
    dispatch.has_math_bits = True  # type: ignore[attr-defined]
    return dispatch


def _insert_guarded_base(cls: Any) -> None:
    # The methods come from a base class, and are not set on `cls`, so that the class's own
    # `__deepcopy__` can still reach ours through `super()`.
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"cls must be a subclass of Tensor, not {cls!r}")
    if not wrappers.defines_torch_dispatch(cls):
        raise TypeError(f"{cls.__name__} must define __torch_dispatch__ to be a wrapper subclass")
    bases = [base for base in cls.__bases__ if base is not GuardedTensor]
    if Tensor in bases:
        bases[bases.index(Tensor)] = GuardedTensor
    else:
        bases.append(GuardedTensor)
    cls.__bases__ = tuple(bases)


class GuardedTensor(Tensor):
    """Replaces the methods of `Tensor` that use a wrapper's own storage."""

    __slots__ = ()

    _stable_hash_for_caching = bypass_disk_cache

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_conj() or self.is_neg():
            # The pickle of a wrapper has no place for these bits.
            resolved = self.detach().resolve_conj().resolve_neg()
            return wrappers.reduce_wrapper(resolved.requires_grad_(self.requires_grad))
        return wrappers.reduce_wrapper(self)

    @outside_dynamo
    def __setstate__(self, state: Any) -> None:
        wrappers.set_state(self, state)
        _C.guard_storage(self)

    @outside_dynamo
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            raise RuntimeError("only leaf tensors support deepcopy; detach this one first")
        rebuild, (*recipe, state) = GuardedTensor.__reduce_ex__(self, None)
        duplicate = memo[id(self)] = rebuild(*recipe, copy.deepcopy(state, memo))
        _C.guard_storage(duplicate)
        if self.grad is not None:
            duplicate.grad = copy.deepcopy(self.grad, memo)
        return duplicate

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        if is_refaking(args):
            # torch's kernel would run on the wrapper itself, and ask the storage for its address.
            relayout(torch.ops.aten.set_.source_Storage_storage_offset, (self, *args), None, None)
            return self
        return super().set_(*args, **kwargs)

    def data_ptr(self) -> int:
        try:
            return super().data_ptr()
        except RuntimeError as error:
            if distributed.is_called_by_stager():
                return 0  # It only wants to know whether this is a wrapper.
            # This is still a RuntimeError, and libraries such as peft take it to mean that the
            # tensor has no address.
            raise NotImplementedError(str(error)) from None

    def share_memory_(self: _Wrapper) -> _Wrapper:
        for inner in _inner_tensors(self):
            inner.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(inner.is_shared() for inner in _inner_tensors(self))

    @property
    def data(self) -> Tensor:
        detached: Tensor = _TENSOR_DATA.__get__(self)
        return detached

    @data.setter
    def data(self, other: Tensor) -> None:
        if type(other) is not type(self):
            raise TypeError(
                f"the data of a {type(self).__name__} must be another {type(self).__name__}, "
                f"not a {type(other).__name__}"
            )
        # Detached, so that the two wrappers do not share tensors whose layout one may change.
        source = other.detach()
        _TENSOR_DATA.__set__(self, source)
        wrappers.copy_attributes(source, self)


def _inner_tensors(wrapper: Tensor) -> list[Tensor]:
    if traceable.is_traceable_wrapper(wrapper):
        return traceable.leaves(wrapper)
    if held := _C.held_tensors(wrapper):
        return held
    raise RuntimeError(
        f"found no tensor inside this {type(wrapper).__name__}; define __tensor_flatten__"
    )
