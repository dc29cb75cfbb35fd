"""Finds a model's output head, and pauses offloading while it runs.

Backward begins with the head's activations, so offloading them gains nothing.

Note [Exempt modules]
~~~~~~~~~~~~~~~~~~~~~
An exempt module is one during which offloading pauses. A sparing block is the `with` block of a
`compat` offloader, which is the only kind that honours exemptions.

Forward hooks do the pausing. But a module that has our hooks cannot be scripted, and its pickle
needs this package. So exempt modules are remembered here by weak references, and have the hooks
only while some thread is inside a sparing block. At other times they are exactly as their owner
made them. The hooks do nothing on a thread that is not inside such a block.
"""

import logging
import threading
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import nn

from torch_storage_ext._torch.modules import put_forward_hooks, take_forward_hooks
from torch_storage_ext.offload import ActivationOffloader

_log = logging.getLogger("torch_storage_ext.compat")


class _ExemptModules:
    """See Note [Exempt modules]."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Keyed by id, because a module that defines __eq__ may have no hash.
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()
        self._open_blocks = 0

    def add(self, module: nn.Module) -> None:
        with self._lock:
            self._modules[id(module)] = module
            if self._open_blocks:
                put_forward_hooks(module, pause_for_module, resume_after_module)

    def open_block(self) -> None:
        with self._lock:
            self._open_blocks += 1
            if self._open_blocks == 1:
                for module in self._modules.values():
                    put_forward_hooks(module, pause_for_module, resume_after_module)

    def close_block(self) -> None:
        with self._lock:
            self._open_blocks -= 1
            if self._open_blocks == 0:
                for module in self._modules.values():
                    take_forward_hooks(module)


@dataclass
class _Block:
    offloader: ActivationOffloader
    pauses: list[tuple[nn.Module, AbstractContextManager[None]]] = field(default_factory=list)

    def end_last_pause(self) -> None:
        self.pauses.pop()[1].__exit__(None, None, None)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []


_exempt = _ExemptModules()
_thread = _ThreadState()


def exempt(module: nn.Module) -> None:
    """From now on, a sparing block is paused while the module runs."""
    if not isinstance(module, torch.jit.ScriptModule):  # A scripted module takes no hooks.
        _exempt.add(module)


def _exempt_first(model: object, paths: Iterable[str], *, warn: bool) -> None:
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
            "Activation offloading: no output head was detected in %s, so the head's activations "
            "are offloaded just before backward needs them. To avoid that, name the head "
            "model.output, or run it under offloader.paused().",
            type(model).__name__,
        )


def exempt_like_torchtune(model: nn.Module) -> None:
    # torchtune's tied head is not a module itself, but holds one as `linear`.
    heads = ["output", "output.linear", "decoder.output", "decoder.output.linear", "lm_head"]
    _exempt_first(model, heads, warn=True)


def exempt_like_trl(model: nn.Module, *, warn: bool) -> None:
    heads = [
        "output",
        "output.linear",
        "lm_head",
        "decoder.output",
        "decoder.lm_head",
        "final_layer_norm",
        "ln_f",
        "head",
    ]
    # DistributedDataParallel holds the model as `module`. PEFT's wrappers forward attributes.
    inner = getattr(model, "module", model)
    _exempt_first(inner, heads, warn=warn)
    for name, module in inner.named_modules():
        if "liger" in name.lower():
            exempt(module)


def begin_sparing(offloader: ActivationOffloader) -> None:
    """Makes the block of `offloader` that this thread has just entered a sparing one."""
    _thread.blocks.append(_Block(offloader))
    _exempt.open_block()


def end_sparing() -> None:
    block = _thread.blocks.pop()
    # torch calls no forward hook after a KeyboardInterrupt, so a pause may still be open.
    while block.pauses:
        block.end_last_pause()
    _exempt.close_block()


def pause_for_module(module: nn.Module, args: object) -> None:
    # A compiled graph saves all its tensors at its end, so there is nothing to pause inside it.
    if not torch.compiler.is_compiling() and _thread.blocks:
        block = _thread.blocks[-1]
        pause = block.offloader.paused()
        pause.__enter__()
        block.pauses.append((module, pause))


def resume_after_module(module: nn.Module, args: object, output: object) -> None:
    if not torch.compiler.is_compiling() and _thread.blocks:
        block = _thread.blocks[-1]
        # This also runs if an earlier pre-hook raised before ours was reached.
        if block.pauses and block.pauses[-1][0] is module:
            block.end_last_pause()
