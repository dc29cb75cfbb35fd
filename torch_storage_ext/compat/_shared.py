"""What torchtune's and TRL's interfaces have in common."""

import logging
import math
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from torch_storage_ext import _C
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.offload import ActivationOffloader

_Self = TypeVar("_Self", bound="CompatOffloader")
_EXEMPT_ATTRIBUTE = "_torch_storage_ext_exempt"
_log = logging.getLogger("torch_storage_ext.compat")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.offloaders: list[ActivationOffloader] = []
        self.pauses: list[tuple[nn.Module, AbstractContextManager[None]]] = []


_thread = _ThreadState()


class CompatOffloader(ActivationOffloader):
    """An `ActivationOffloader` with those libraries' arguments, which spares exempt modules."""

    def __init__(
        self,
        use_pin_memory: bool,
        use_streams: bool,
        max_fwd_stash_size: int,
        min_offload_size: int,
    ) -> None:
        # Both libraries ignore the stash size when there are no streams.
        if use_streams and max_fwd_stash_size < 1:
            raise ValueError(f"max_fwd_stash_size should be at least 1 but is {max_fwd_stash_size}")
        self.use_pin_memory = use_pin_memory
        self.use_streams = use_streams
        self.max_fwd_stash_size = max_fwd_stash_size
        self.min_tensor_size_bytes = min_offload_size
        super().__init__(
            min_bytes=max(math.ceil(min_offload_size), 0),
            window_count=max_fwd_stash_size if use_streams else 1,
            pin_memory=bool(use_pin_memory),
            use_streams=bool(use_streams),
        )

    @outside_dynamo
    def __enter__(self: _Self) -> _Self:  # type: ignore[override]
        super().__enter__()
        _thread.offloaders.append(self)
        return self

    @outside_dynamo
    def __exit__(self, *args: object) -> None:
        _thread.offloaders.pop()
        super().__exit__(*args)


class NoOpManager(saved_tensors_hooks):
    """A block that hides the saved-tensor hooks around it: its saved tensors stay where they are.

    >>> with ActivationOffloader() as offloader, NoOpManager():
    ...     loss = torch.ones(256, 256, requires_grad=True).exp().sin().sum()
    >>> offloader.stats.bytes_offloaded
    0
    """

    def __init__(self) -> None:
        super().__init__(_C.keep_hook, _C.unpack_hook)


def exempt_first(model: object, paths: Iterable[str], *, warn: bool) -> None:
    """Exempts the first module that one of the dotted attribute paths leads to."""
    for path in paths:
        found = model
        for name in path.split("."):
            found = getattr(found, name, None)
        if isinstance(found, nn.Module):
            exempt(found)
            return
    if warn:
        _log.warning(
            "Activation offloading: no output head was detected in %s, so its activations are sent "
            "away just before backward needs them. To spare them, make the head model.output, or "
            "run it under offloader.paused().",
            type(model).__name__,
        )


def exempt(module: nn.Module) -> None:
    """Pauses the current `CompatOffloader` while the module runs.

    The hooks are plain functions, so the module can still be copied and pickled, and they serve
    every later offloader, so one pair is enough.
    """
    if not vars(module).get(_EXEMPT_ATTRIBUTE):
        vars(module)[_EXEMPT_ATTRIBUTE] = True
        module.register_forward_pre_hook(_before_exempt_module)
        module.register_forward_hook(_after_exempt_module, always_call=True)


def _before_exempt_module(module: nn.Module, args: object) -> None:
    # A compiled graph saves all its tensors at its end, so there is nothing to pause inside it.
    if not torch.compiler.is_compiling() and _thread.offloaders:
        pause = _thread.offloaders[-1].paused()
        pause.__enter__()
        _thread.pauses.append((module, pause))


def _after_exempt_module(module: nn.Module, args: object, output: object) -> None:
    # This also runs if an earlier pre-hook raised before ours was reached.
    if not torch.compiler.is_compiling() and _thread.pauses and _thread.pauses[-1][0] is module:
        _thread.pauses.pop()[1].__exit__(None, None, None)
