"""`patch_torch`: alias correction for classes whose source we cannot change."""

import contextlib
import functools
import gc
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext import _C
from torch_storage_ext._torch import patch_points
from torch_storage_ext._torch.compile_hooks import is_refaking
from torch_storage_ext._torch.dynamo import outside_dynamo, skip_frames
from torch_storage_ext._torch.wrappers import make_unguarded
from torch_storage_ext.storage import storage_id
from torch_storage_ext.subclass.aliasing import return_and_correct_aliasing

_lock = threading.Lock()
_active: set["Patch"] = set()
_changes = contextlib.ExitStack()


class Patch:
    """What `patch_torch` returns. It is a context manager, which calls `undo` at the end."""

    def undo(self) -> None:
        """Ends this patch. torch is restored when no other patch is left."""
        with _lock:
            _active.discard(self)
            if not _active:
                _changes.close()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_torch() -> Patch:
    """Makes torch's own subclasses, and those of other libraries, alias like plain tensors.

    >>> nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    >>> with patch_torch():
    ...     storage_id(nested.unsqueeze(-1)) == storage_id(nested)
    True

    Whoever calls torch's `return_and_correct_aliasing` gets ours, however long ago they imported
    it, and a jagged nested tensor has the storage of its values. The patch holds for the whole
    process, until the block ends or `undo()` is called on the result. Patches nest.

    It guards no subclass against crashes, and does nothing for one that never calls torch's
    function. Patching and undoing each search Python's heap for jagged tensors.

    Raises:
        RuntimeError: This torch is not built as expected. Nothing has been changed.
    """
    with _lock:
        if not _active:
            points = patch_points.find()
            with contextlib.ExitStack() as changes:
                _redirect_aliasing(changes, points)
                changes.enter_context(_alias_jagged_tensors(points.jagged_class))
                changes.enter_context(_refuse_mutated_jagged_aliases(points))
                _changes.push(changes.pop_all())
        patch = Patch()
        _active.add(patch)
        return patch


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    inherited = isinstance(owner, type) and name not in vars(owner)
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def _forward(func: Any, args: Any, kwargs: Any, out: Any, *, correct: Any) -> Any:
    # This code is put into torch's function, and runs with the globals of torch's module. So our
    # function has to come in as the default of `correct`.
    return correct(func, args, kwargs, out)


def _redirect_aliasing(changes: contextlib.ExitStack, points: patch_points.PatchPoints) -> None:
    # Replacing the function's code reaches every reference to it; rebinding names would not.
    theirs = points.aliasing_function
    # torch.compile's functionalization calls it too, and keeps a copy of the original.
    unpatched = FunctionType(theirs.__code__, theirs.__globals__)
    skip_frames(_forward)
    for owner, name, value in (
        (points.functional_module, theirs.__name__, unpatched),
        (theirs, "__kwdefaults__", {"correct": return_and_correct_aliasing}),
        (theirs, "__code__", _forward.__code__),
    ):
        changes.enter_context(_replaced(owner, name, value))


@contextlib.contextmanager
def _alias_jagged_tensors(cls: Any) -> Iterator[None]:
    """Gives each jagged tensor the storage of its values.

    Then views alias in all three directions, jagged to jagged, dense to jagged and jagged to dense,
    and no size has to be worked out from nested ints.
    """
    initialize = cls.__init__

    @outside_dynamo
    @functools.wraps(initialize)
    def initialize_and_alias(self: Tensor, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        _take_storage_of_values(self)

    with (
        # Callers recognise a wrapper by its address of 0, so that must not change.
        _replaced(cls, "data_ptr", lambda self: 0),
        _replaced(cls, "__deepcopy__", _deepcopy_jagged),
        _replaced(cls, "set_", _set_jagged),
        _replaced(cls, "__init__", initialize_and_alias),
    ):
        try:
            for jagged in _instances(cls):
                _take_storage_of_values(jagged)
            yield
        finally:
            _give_back_storages(cls)


def _refuse_mutated_jagged_aliases(points: patch_points.PatchPoints) -> Any:
    """Makes torch.compile give a clear error when it is to mutate aliased jagged inputs.

    It does not support that for any subclass, but here it would fail on a ragged size before it
    could say so.
    """
    find_overlaps = getattr(points.aot_module, patch_points.OVERLAP_CHECK)

    @functools.wraps(find_overlaps)
    def check_and_find_overlaps(*args: Any) -> Any:
        *_, inputs, aliased = args
        if any(isinstance(inputs[index], points.jagged_class) for index in aliased):
            raise RuntimeError(
                "torch.compile does not support aliased inputs that are mutated when one of them "
                "is a jagged tensor. Clone one, or take the view inside the compiled function."
            )
        return find_overlaps(*args)

    return _replaced(points.aot_module, patch_points.OVERLAP_CHECK, check_and_find_overlaps)


def _set_jagged(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if is_refaking(args):
        _C.take_storage(self, args[0])  # torch's kernel cannot size a storage from nested ints.
        return self
    return Tensor.set_(self, *args, **kwargs)


def _deepcopy_jagged(self: Tensor, memo: dict[int, Any]) -> Tensor:
    # torch copies a subclass as a wrapper only if its storage has no data.
    _C.take_storage(self, make_unguarded(type(self), (0,), device=self.device))
    try:
        twin: Tensor = Tensor.__deepcopy__(self, memo)
    finally:
        _take_storage_of_values(self)
    _take_storage_of_values(twin)
    return twin


def _take_storage_of_values(jagged: Tensor) -> None:
    values = patch_points.jagged_values(jagged)
    # Tensors that torch.compile is functionalizing are left alone. If it saw that a result aliases
    # an input, it would rebuild the result with as_strided, which jagged tensors lack. It still
    # learns from the fake tensors which inputs alias each other.
    if values is not None and not patch_points.is_functional(values):
        _C.take_storage(jagged, values)


def _give_back_storages(cls: Any) -> None:
    """Gives each jagged tensor a storage without data again, one for each group of aliases."""
    empty: dict[int, Tensor] = {}
    for jagged in _instances(cls):
        values = patch_points.jagged_values(jagged)
        if values is not None and type(values) is Tensor:
            key = storage_id(values)
            if key not in empty:
                size = (values.untyped_storage().nbytes(),)
                empty[key] = make_unguarded(cls, size, dtype=torch.uint8, device=values.device)
            _C.take_storage(jagged, empty[key])


def _instances(cls: type) -> list[Any]:
    # Tracking them instead would take weak references, which break Module.to.
    return [found for found in gc.get_objects() if issubclass(type(found), cls)]
