"""Carries a `with` block into the second run of each checkpointed region that ran inside it.

Note [Blocks and second runs]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
A region must do in backward exactly what it did in the forward pass. A block that changes how a
module runs may have ended by then, and another may have begun. So a block has no effect in a
backward pass that begins inside it. Instead, a region in which it had an effect opens it again.
"""

import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

_module: Any = importlib.import_module("torch.utils.checkpoint")
Opener = Callable[[], AbstractContextManager[object]]


class Reach:
    """Where a block that is opening now has its effect. See Note [Blocks and second runs]."""

    def __init__(self, reopen: Opener) -> None:
        self._reopen = reopen
        self._graph_task = torch._C._current_graph_task_id()
        # The code of a region that is around the block opens the block itself.
        self._served = weakref.WeakSet(holder for holder, _ in _enclosing_regions())

    def includes_caller(self) -> bool:
        return torch._C._current_graph_task_id() == self._graph_task

    def extend_to_second_runs(self) -> None:
        """Of the regions that the caller is in."""
        for holder, name in _enclosing_regions():
            if holder not in self._served:
                self._served.add(holder)
                run = _Run(self._reopen, getattr(holder, name), weakref.ref(holder))
                setattr(holder, name, run)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.running_again: list[Any] = []


_thread = _ThreadState()


class _Run(NamedTuple):
    reopen: Opener
    function: Callable[..., object]
    holder: Callable[[], Any]

    def __call__(self, *args: object) -> object:
        _thread.running_again.append(self.holder())
        try:
            with self.reopen():
                return self.function(*args)
        finally:
            _thread.running_again.pop()


def second_run_ends_within(inputs: Sequence[Sequence[Tensor]]) -> bool:
    """Whether this is a second run that torch stops once regions with these inputs have begun."""
    frame: Any = _thread.running_again[-1] if _thread.running_again else None
    if not getattr(frame, "early_stop", False):
        return False
    # Older torch saves a placeholder with each region's inputs.
    saves = sum(len(each) + hasattr(frame, "input_saver") for each in inputs)
    done = frame.recomp_counter.get(torch._C._current_graph_task_id(), 0)
    return bool(len(frame.weak_holders) - done <= saves)


def in_unknown_function() -> bool:
    """Whether this is the forward of a custom Function, other than torch's reentrant checkpoint.

    It may be another library's checkpoint, whose second run is out of reach.
    """
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    return all(name != "run_function" for _, name in _enclosing_regions())


def _enclosing_regions() -> Iterator[tuple[Any, str]]:
    """The object that holds each one's second run, and the name of that attribute."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is vars(_module):
            if frame.f_code is _module.CheckpointFunction.forward.__code__:
                yield frame.f_locals["ctx"], "run_function"
            elif "gen" in frame.f_code.co_varnames and "gen" in frame.f_locals:
                yield frame.f_locals["gen"].gi_frame.f_locals["new_frame"], "recompute_fn"
        frame = frame.f_back
