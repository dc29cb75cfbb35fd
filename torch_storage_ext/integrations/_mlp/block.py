"""Finds a model's feed-forward blocks, and puts itself in the place of each one's `forward`."""

import contextlib
import functools
import operator
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_storage_ext import _C
from torch_storage_ext._torch.deferral import is_compiled
from torch_storage_ext._torch.reruns import Reach
from torch_storage_ext.integrations._mlp.call import Call, tensors_among
from torch_storage_ext.integrations._mlp.chunks import chunk_count, run_in_chunks
from torch_storage_ext.integrations._mlp.trial import obstacle_to_chunking
from torch_storage_ext.integrations._patching import replaced, shared

# These only say what is worth a trial.
_CLASS_NAMES = re.compile(r"(mlp|feed_?forward|ffn|expert|actdense)(?!.*(norm|router))", re.I)
_ATTRIBUTE_NAMES = {"mlp", "ffn", "feed_forward", "experts"}


class _Opened(NamedTuple):
    reach: Reach
    is_second_run: bool  # Its first run was chunked, so it must be, whatever has changed since.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.opened: dict[int, list[_Opened]] = {}  # By the module's id.


_thread = _ThreadState()


@contextlib.contextmanager
def chunking_mlps(model: nn.Module, *others: nn.Module) -> Iterator[None]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel):
        raise ValueError("chunked_mlp cannot serve DataParallel. Start one process for each GPU.")
    found = dict(_feed_forward_blocks(model))
    if not found:
        _warn(model, "it has no feed-forward block that is a module of its own")
    found.update(pair for other in others for pair in _feed_forward_blocks(other))
    with ExitStack() as stack:
        for module, is_in_graph in found.items():
            if is_in_graph:
                _warn(module, "it is compiled")
            else:
                stack.enter_context(_opened(module))
        yield


def _feed_forward_blocks(module: nn.Module, name: str = "") -> list[tuple[nn.Module, bool]]:
    """The innermost ones, which leaves routers out. Each comes with whether it is compiled."""
    found = [each for pair in module.named_children() for each in _feed_forward_blocks(*pair[::-1])]
    is_named = name in _ATTRIBUTE_NAMES or _CLASS_NAMES.search(type(module).__name__)
    is_callable = type(module).forward is not nn.Module.forward
    if not found and is_named and is_callable and next(module.parameters(), None) is not None:
        found = [(module, False)]
    return [(each, True) for each, _ in found] if found and is_compiled(module) else found


@contextlib.contextmanager
def _opened(module: nn.Module, *, is_second_run: bool = False) -> Iterator[None]:
    reach = Reach(functools.partial(_opened, module, is_second_run=True))
    with shared(_with_our_forward, module):
        opened = _thread.opened.setdefault(id(module), [])
        opened.append(_Opened(reach, is_second_run))
        try:
            yield
        finally:
            opened.pop()
            if not opened:
                del _thread.opened[id(module)]


def _with_our_forward(module: nn.Module) -> AbstractContextManager[None]:
    return replaced(module, "forward", _Forward(module))


class _Forward:
    """The module's hooks stay outside this, so they see the whole input and the whole result."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.__wrapped__ = module, module.forward

    def __reduce__(self) -> Any:
        """A copy or a pickle of the module gets the module's own `forward`."""
        return operator.getitem, ((self.__wrapped__,), 0)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, forward = self._module, self.__wrapped__
        opened = None if torch.compiler.is_compiling() else _thread.opened.get(id(module))
        if not (opened and opened[-1].reach.includes_caller()):
            return forward(*args, **kwargs)
        tensors = tensors_among(args, kwargs)
        if not tensors or tensors[0].is_nested or tensors[0].dim() < 2:
            return forward(*args, **kwargs)
        _C.note_chunked_mlp(tensors[0].device)
        if (count := chunk_count(module, tensors[0])) == 1:
            return forward(*args, **kwargs)
        call = Call(forward, args, kwargs)
        if not opened[-1].is_second_run and (cause := obstacle_to_chunking(module, call, tensors)):
            _warn(module, cause)
            return forward(*args, **kwargs)
        opened[-1].reach.extend_to_second_runs()
        return run_in_chunks(module, call, tensors, count)


def _warn(module: nn.Module, cause: str) -> None:
    message = f"chunked_mlp leaves {type(module).__name__} as it is, because {cause}."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
