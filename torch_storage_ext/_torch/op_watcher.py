"""A look at each op that the dispatcher runs, and at how long the storages that it makes live."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from torch_storage_ext._torch.wrappers import defines_torch_dispatch


def _runs_its_own_ops(cls: type[Tensor]) -> bool:
    # The tensors of torch's tracing modes leave their ops to the mode that they belong to.
    is_traced = issubclass(cls, FakeTensor | FunctionalTensor)
    return defines_torch_dispatch(cls) and not is_traced


class OpWatcher(TorchDispatchMode):
    """Calls `watch(op, args, kwargs, run)` for each op of this thread and of its backward passes.

    `watch` must return `run()`. The ops that a subclass's `__torch_dispatch__` calls are watched
    too, inside the op that the subclass was given.
    """

    supports_higher_order_operators = True

    def __init__(self, watch: Callable[[Any, Any, Any, Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._watch = watch
        self._thread = threading.local()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if vars(self._thread).pop("handing_over", None) is func:
            return NotImplemented
        kwargs = kwargs or {}
        if any(map(_runs_its_own_ops, types)):
            return self._watch(func, args, kwargs, partial(self._hand_over, func, args, kwargs))
        return self._watch(func, args, kwargs, partial(func, *args, **kwargs))

    def _hand_over(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs an op on a subclass with this mode still active.

        torch switches a mode off while it handles an op, unless the mode declines the op. So the
        op is called once more, and this time it is declined.
        """
        self._thread.handing_over = func
        try:
            with self:
                return func(*args, **kwargs)
        finally:
            self._thread.handing_over = None


class WeakStorage:
    """A weak reference to the C++ storage.

    Before torch 2.10 the Python object must not be reached through `weakref` or `gc`: it may be
    owned by a storage that is already dead, and touching it then corrupts the heap.
    """

    def __init__(self, storage: UntypedStorage) -> None:
        self._reference = StorageWeakRef(storage)

    def expired(self) -> bool:
        return bool(self._reference.expired())

    def nbytes(self) -> int:
        """The size of the storage, or 0 once it has expired."""
        storage = UntypedStorage._new_with_weak_ptr(self._reference.cdata)
        return 0 if storage is None else storage.nbytes()


def outside_modes() -> AbstractContextManager[object]:
    """A block that runs as if no dispatch mode were set. New ones may be entered inside it."""
    block: AbstractContextManager[object] = _disable_current_modes()
    return block
