"""What torch.compile needs from a wrapper, beyond the flatten protocol."""

import hashlib
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch import traceable

_IS_TORCH_2_6 = torch.__version__.startswith("2.6.")


def is_refaking(args: tuple[Any, ...]) -> bool:
    """Whether `set_(*args)` is the call by which torch.compile makes two fake inputs alias."""
    python_key = torch._C.DispatchKey.Python
    return (
        len(args) == 4
        and isinstance(args[0], torch.UntypedStorage)
        and torch._C._dispatch_tls_is_dispatch_key_excluded(python_key)
    )


class CompileHooks:
    """The methods that only torch.compile calls. A wrapper must define the first three."""

    __slots__ = ()

    def decode(self) -> Tensor:
        """The wrapper's values."""
        raise NotImplementedError

    def _inner_with_same_layout(self) -> Tensor | None:
        """The one inner tensor, if the wrapper always has its sizes, strides and offset."""
        raise NotImplementedError

    def _traced_functions(self) -> list[Callable[..., Any]]:
        """The subclass's own code, which ends up in compiled graphs."""
        raise NotImplementedError

    def _view_func_unsafe(self: Any, base: Any, to_symbol: Any = None, to_fake: Any = None) -> Any:
        """Makes the fake of a view from its base's, with `as_strided`, as for a plain tensor.

        For a subclass torch would replay the view ops with symbolic arguments, and then fail on
        the guards that a slice leaves on those.
        """

        def elements(tensor: Tensor) -> Any:
            return type(tensor), tensor.dtype, tensor.is_conj(), tensor.is_neg()

        inner = self._inner_with_same_layout()
        if inner is None or not to_fake or elements(self) != elements(base):
            return Tensor._view_func_unsafe(self, base, to_symbol, to_fake)
        inner = to_fake(inner)
        return base.as_strided(inner.size(), inner.stride(), inner.storage_offset())

    def _stable_hash_for_caching(self: Any) -> str:
        """This tensor's part of the key for the compiler's disk cache.

        torch's default fails on symbolic sizes, and would go on using a cached graph after the
        user has edited `decode` or an override.
        """
        return hashlib.sha256(repr(_describe(self)).encode()).hexdigest()

    def __coerce_same_metadata_as_tangent__(self: Any, context: Any, cls: Any = None) -> Any:
        """Lets a compiled backward take this gradient where it expected a plain one."""
        return self.decode() if cls is Tensor else None


def _describe(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return type(value)
    layout = (value.size(), value.stride(), value.storage_offset(), value.layout)
    flags = (value.requires_grad, value.is_inference(), value.is_conj(), value.is_neg())
    description = [value.dtype, value.device, layout, flags]
    if traceable.is_traceable_wrapper(value):
        parts, context = traceable.flatten(value)
        description += [type(value), pickle.dumps(context), list(map(_describe, parts.values()))]
    if isinstance(value, CompileHooks):
        description += [_describe_code(function) for function in value._traced_functions()]
    return description


def _describe_code(function: Any) -> Any:
    code = getattr(function, "__code__", function)
    if not isinstance(code, CodeType):
        return code
    return code.co_code, code.co_names, list(map(_describe_code, code.co_consts))


def is_empty_fake(inner: Tensor, size: Any) -> bool:
    """Whether a wrapper of this size is an empty fake. torch.compile resizes such a storage."""
    is_empty = size is not None and any(type(length) is int and length == 0 for length in size)
    return is_empty and isinstance(inner, torch._subclasses.FakeTensor)


def equate_layouts(inner: Tensor, size: Any, stride: Any) -> None:
    """Tells torch 2.6, one symbol at a time, that a wrapper's fake has its inner tensor's layout.

    That version does not conclude this by itself, and would lose track of the sizes of a view.
    """
    if _IS_TORCH_2_6 and size is not None and stride is not None:
        for outer, own in zip((*size, *stride), (*inner.size(), *inner.stride()), strict=True):
            if isinstance(outer, torch.SymInt):
                torch._check(outer == own)
