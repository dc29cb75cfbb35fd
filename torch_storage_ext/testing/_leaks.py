"""Watches the ops in a block of code, and reports the storages that outlive the block."""

import contextlib
import functools
import gc
import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torch_storage_ext._torch.op_watcher import OpWatcher, WeakStorage, outside_modes
from torch_storage_ext._torch.pytree import tree_leaves
from torch_storage_ext._torch.wrappers import without_torch_function
from torch_storage_ext.storage import storage_id, storage_use_count
from torch_storage_ext.testing._contents import holders
from torch_storage_ext.testing._report import counted

# An error names the nearest caller outside these folders, since that is the code to mend.
_LIBRARY_PATHS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_MOST_ORIGINS_SHOWN = 20
_FEWEST_RECORDS_TO_SWEEP = 1024


class _Origin(NamedTuple):
    op: str
    file: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"from {self.op} at {self.file}:{self.line}" + (source and f"\n      {source}")


class _Made(NamedTuple):
    storage: WeakStorage
    origin: _Origin


def _origin_of(op: str) -> _Origin:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARY_PATHS):
        frame = frame.f_back
    if frame is None:  # Autograd's thread for an accelerator has no Python caller.
        return _Origin(op, "<backward>", 0)
    return _Origin(op, frame.f_code.co_filename, frame.f_lineno)


def _storages(objects: Iterable[object]) -> dict[int, UntypedStorage]:
    """The storages with which these objects hold data, by id."""
    found = {}
    with without_torch_function():
        for obj in objects:
            if isinstance(obj, UntypedStorage):
                found[storage_id(obj)] = obj
            elif isinstance(obj, Tensor):
                with contextlib.suppress(RuntimeError):  # An MKL-DNN tensor has no storage.
                    for holder in holders(obj):
                        found[storage_id(holder)] = holder.untyped_storage()
    return found


@functools.cache
def _owners_of_a_bare_storage(inference_mode: bool) -> int:
    """The use count that a watcher sees during `set_` when no tensor has the storage yet."""
    counts = []

    def watch(op: Any, args: Any, kwargs: Any, run: Callable[[], object]) -> object:
        counts.append(storage_use_count(args[1]))
        return run()

    with torch.inference_mode(inference_mode):
        tensor = torch.empty(0, dtype=torch.uint8, device="cpu")
        with OpWatcher(watch):
            tensor.set_(UntypedStorage(1), 0, (1,), (1,))
    return counts[0]


def _adopts_its_argument(op: Any, args: Any) -> bool:
    """Whether the op's argument is a new storage that was allocated outside the dispatcher.

    `torch.tensor` and `from_numpy` pass such a storage to `lift_fresh`. Loading and deep copying
    pass one to `set_`.
    """
    if op is torch.ops.aten.set_.source_Storage_storage_offset:
        bare = _owners_of_a_bare_storage(torch.is_inference_mode_enabled())
        return storage_use_count(args[1]) <= bare
    return op is torch.ops.aten.lift_fresh.default


def _with_gradients(objects: Iterable[object]) -> Iterator[object]:
    for obj in objects:
        yield obj
        if isinstance(obj, Tensor) and obj.is_leaf:
            yield obj.grad


def _reachable_from(roots: Iterable[object]) -> list[object]:
    """The roots, and everything in the modules, optimizers and containers among them."""
    found: dict[int, object] = {}
    pending = list(roots)
    while pending:
        obj = pending.pop()
        if id(obj) in found:  # A container may contain itself.
            continue
        found[id(obj)] = obj
        if isinstance(obj, torch.nn.Module):
            pending += [*obj.parameters(), *obj.buffers()]
        elif isinstance(obj, torch.optim.Optimizer):
            pending += [obj.state, obj.param_groups]
        elif isinstance(obj, Mapping):
            pending += obj.values()
        elif isinstance(obj, list | tuple | set):
            pending += obj
    return list(found.values())


_HOLDERS = (torch.nn.Module, torch.optim.Optimizer, Mapping, list, tuple, set)


class LeakGuard:
    """The context manager that `assert_no_storage_leak` returns."""

    def __init__(self) -> None:
        self._allowed_ids: set[int] = set()
        self._allowed_holders: list[object] = []
        self._made: dict[int, _Made] = {}
        self._sweep_at = _FEWEST_RECORDS_TO_SWEEP
        self._undo: contextlib.ExitStack | None = None

    def allow(self, *survivors: object) -> None:
        """Lets these outlive the block: tensors, storages, modules, optimizers, or containers.

        What a module, an optimizer or a container holds is looked up when the block ends, and so
        is a parameter's gradient.
        """
        for survivor in survivors:
            if not isinstance(survivor, (Tensor, UntypedStorage, *_HOLDERS)):
                raise TypeError(
                    "expected a tensor, a storage, a module, an optimizer or a container of them, "
                    f"not {type(survivor).__name__}"
                )
            if isinstance(survivor, Tensor):
                self._allowed_ids.update(_storages([survivor]))
            # A reference to an op's result would keep its graph alive, and so cause a leak. Only
            # a parameter is kept, because its gradient is looked up at the end.
            if not isinstance(survivor, Tensor) or (survivor.is_leaf and survivor.requires_grad):
                self._allowed_holders.append(survivor)

    def __enter__(self) -> "LeakGuard":
        if self._undo is not None:
            raise RuntimeError("this block is already open: call assert_no_storage_leak() again")
        # These counts must be measured before the watcher is active. Doing so also runs the
        # process's first op under a mode, which imports much of torch and leaves reference cycles
        # through its callers' frames. Inside the block, those would look like leaks.
        for inference_mode in (False, True):
            with outside_modes():  # Under a fake mode, the probe would have no storage.
                _owners_of_a_bare_storage(inference_mode)
        self._made.clear()
        with contextlib.ExitStack() as undo:
            if gc.isenabled():
                # With the collector on, a cycle would be a leak in some runs and not in others.
                gc.disable()
                undo.callback(gc.enable)
            # Compiled kernels allocate without the dispatcher.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(OpWatcher(self._record))
            self._undo = undo.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        assert self._undo is not None
        undo, self._undo = self._undo, None
        with undo:  # The survivors are counted while the collector is still off.
            survivors = self._survivors() if kind is None else []
        if survivors:
            raise AssertionError(_describe(survivors))

    def _record(self, op: Any, args: Any, kwargs: Any, run: Callable[[], object]) -> object:
        adopted = _adopts_its_argument(op, args)
        given = set() if adopted else set(_storages(tree_leaves((args, kwargs))))
        result = run()
        for identity, storage in _storages(tree_leaves(result)).items():
            if identity not in given and identity not in self._made:
                self._made[identity] = _Made(WeakStorage(storage), _origin_of(str(op)))
        if len(self._made) >= self._sweep_at:
            self._made = {i: made for i, made in self._made.items() if not made.storage.expired()}
            self._sweep_at = max(_FEWEST_RECORDS_TO_SWEEP, 2 * len(self._made))
        return result

    def _survivors(self) -> list[tuple[_Made, int]]:
        """The storages that are alive and not allowed, each with its size in bytes."""
        held = _storages(_with_gradients(_reachable_from(self._allowed_holders)))
        return [
            (made, size_bytes)
            for identity, made in self._made.items()
            if identity not in self._allowed_ids and identity not in held
            if (size_bytes := made.storage.nbytes())
        ]


def _describe(survivors: list[tuple[_Made, int]]) -> str:
    gc.collect()  # A survivor that dies now was held only by a reference cycle.
    sizes: dict[tuple[_Origin, bool], list[int]] = defaultdict(list)
    for made, size_bytes in survivors:
        sizes[made.origin, made.storage.expired()].append(size_bytes)
    total_bytes = sum(map(sum, sizes.values()))
    lines = [f"{counted(len(survivors), 'storage')} of {total_bytes} bytes outlived the block:"]
    largest = sorted(sizes.items(), key=lambda item: -sum(item[1]))
    for (origin, by_cycle), group in largest[:_MOST_ORIGINS_SHOWN]:
        count = f" in {len(group)} storages" if len(group) > 1 else ""
        cycle = ", held by a reference cycle," if by_cycle else ""
        lines.append(f"  {sum(group)} bytes{count}{cycle} {origin}")
    if len(largest) > _MOST_ORIGINS_SHOWN:
        lines.append(f"  and smaller ones from {len(largest) - _MOST_ORIGINS_SHOWN} more places")
    return "\n".join(lines)


def assert_no_storage_leak(*, allow: object = ()) -> LeakGuard:
    """A block that raises `AssertionError` if a storage made in it is alive at its end.

    >>> model = torch.nn.Linear(4, 4)
    >>> with assert_no_storage_leak(allow=model) as guard:
    ...     loss = model(torch.ones(4)).sum()
    ...     loss.backward()
    ...     guard.allow(loss)

    The error names each storage's size, op and source line. A storage that only a reference cycle
    holds is a leak too: it stays until the collector happens to run. Inside the block the collector
    is off, and compiled functions run eagerly.

    It watches ops through a dispatch mode, and a mode belongs to one thread. So it does not see
    another thread's tensors, `torch.frombuffer`, or a bare storage until `set_` gives it a tensor.
    A storage from before the block is never a leak, even if it grows.

    Args:
        allow: What may survive, as for `guard.allow`.
    """
    guard = LeakGuard()
    guard.allow(allow)
    return guard
