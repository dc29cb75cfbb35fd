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

import torch
from torch import nn

from torch_storage_ext import _C
from torch_storage_ext._torch.modules import put_forward_hooks, take_forward_hooks

_log = logging.getLogger("torch_storage_ext.compat")


class _ExemptModules:
    """See Note [Exempt modules]."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Keyed by id, because a module that defines __eq__ may have no hash.
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()
        self.open_engines: frozenset[_C.Engine] = frozenset()

    def add(self, module: nn.Module) -> None:
        with self._lock:
            self._modules[id(module)] = module
            if self.open_engines:
                put_forward_hooks(module, pause_for_module, resume_after_module)

    def update(self, engine: _C.Engine) -> None:
        with self._lock:
            others = self.open_engines - {engine}
            self.open_engines = others | {engine} if engine.is_open() else others
            for module in self._modules.values():
                if self.open_engines:
                    put_forward_hooks(module, pause_for_module, resume_after_module)
                else:
                    take_forward_hooks(module)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.pauses: list[tuple[nn.Module, _C.Pause]] = []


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


def update_sparing(engine: _C.Engine) -> None:
    """Takes note that a sparing block has opened or closed. Calling it again does no harm."""
    _exempt.update(engine)
    # torch calls no forward hook after a KeyboardInterrupt, so the block has ended those pauses.
    if not _entered_engines():
        _thread.pauses.clear()


def _entered_engines() -> list[_C.Engine]:
    return [engine for engine in _exempt.open_engines if engine.is_entered()]


def pause_for_module(module: nn.Module, args: object) -> None:
    # A compiled graph saves all its tensors at its end, so there is nothing to pause inside it.
    if not torch.compiler.is_compiling():
        for pause in map(_C.Pause, _entered_engines()):
            pause.__enter__()
            _thread.pauses.append((module, pause))


def resume_after_module(module: nn.Module, args: object, output: object) -> None:
    # This also runs if an earlier pre-hook raised before ours was reached.
    if not torch.compiler.is_compiling():
        while _thread.pauses and _thread.pauses[-1][0] is module:
            _thread.pauses.pop()[1].__exit__(None, None, None)
