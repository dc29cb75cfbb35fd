"""What torch.compile needs from a wrapper, beyond the flatten protocol."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_storage_ext._torch import callers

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

    def _alike_view_of(self, base: Tensor) -> Tensor | None:
        """A view of `base` from which `as_strided` gives a tensor like this one, or None."""
        raise NotImplementedError

    def _view_func_unsafe(self: Any, base: Any, to_symbol: Any = None, to_fake: Any = None) -> Any:
        """Makes the fake of a view from its base's, with `as_strided`, as for a plain tensor.

        For a subclass torch would replay the view ops with symbolic arguments, and then fail on
        the guards that a slice leaves on those.
        """
        inner = self._inner_with_same_layout()
        alike = self._alike_view_of(base) if to_fake and inner is not None else None
        if alike is None:
            return Tensor._view_func_unsafe(self, base, to_symbol, to_fake)
        inner = to_fake(inner)
        return alike.as_strided(inner.size(), inner.stride(), inner.storage_offset())

    def __coerce_same_metadata_as_tangent__(self: Any, context: Any, cls: Any = None) -> Any:
        """Lets a compiled backward take this gradient where it expected a plain one."""
        return self.decode() if cls is Tensor else None


def bypass_disk_cache(wrapper: Any) -> NoReturn:
    """Keeps the graph that takes this wrapper out of AOTAutograd's disk cache.

    That cache's key is made before the wrapper's code is traced, and no key can cover all that the
    code may call or read. Inductor's cache, which saves most of the time, still serves: its key is
    the traced graph.
    """
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

    raise BypassAOTAutogradCache(f"the code of {type(wrapper).__name__} may have been edited")


def is_making_a_cache_key() -> bool:
    """For `__reduce_ex__`: older torches make that key by pickling the graph's inputs."""
    return callers.outside_caller() == ("torch._inductor.codecache", "dumps")


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_empty_fake(inner: Tensor, size: Any) -> bool:
    """Whether a wrapper of this size is an empty fake. torch.compile resizes such a storage."""
    is_empty = size is not None and any(type(length) is int and length == 0 for length in size)
    return is_empty and is_fake(inner)


def equate_layouts(inner: Tensor, size: Any, stride: Any) -> None:
    """Tells torch 2.6, one symbol at a time, that a wrapper's fake has its inner tensor's layout.

    That version does not conclude this by itself, and would lose track of the sizes of a view.
    """
    if _IS_TORCH_2_6 and size is not None and stride is not None:
        for outer, own in zip((*size, *stride), (*inner.size(), *inner.stride()), strict=True):
            if isinstance(outer, torch.SymInt):
                torch._check(outer == own)
