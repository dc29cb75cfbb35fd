"""The simplest possible wrapper subclass, which uses only torch's own functions."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only


class BareWrapper(Tensor):
    """Passes every op to its inner tensor. Where even this class fails, torch is the cause."""

    held: Tensor

    def __new__(cls, inner: Tensor) -> "BareWrapper":
        wrapper = Tensor._make_wrapper_subclass(
            cls,
            inner.size(),
            inner.stride(),
            inner.storage_offset(),
            dtype=inner.dtype,
            device=inner.device,
        )
        wrapper.held = inner
        return wrapper

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BareWrapper({self.held!r})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> "BareWrapper":
        return BareWrapper(parts["held"])

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inner_args, inner_kwargs = tree_map_only(cls, lambda w: w.held, (args, kwargs))
        result = tree_map_only(Tensor, cls, func(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(func, args, kwargs, result)
