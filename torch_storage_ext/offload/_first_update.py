"""Keeps an optimizer's state out of the segments that activations have left in the cache.

An optimizer makes its state in its first update, and keeps it for good. Each tensor of it would
take a cached segment that is too large, and strand the rest. A budget leaves more of those than
checkpointing does, so it releases them just before.
"""

import functools

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_storage_ext._torch.dynamo import called_while_tracing
from torch_storage_ext.offload._machine import release_cache

_waiting: set[torch.device] = set()


def release_cache_before_next_update(device: torch.device) -> None:
    _waiting.add(device)
    _watch_optimizers()


def awaits_update(device: torch.device) -> bool:
    return device in _waiting


@functools.cache
def _watch_optimizers() -> None:
    # The hook is never removed, since that is an error while torch is calling the hooks.
    register_optimizer_step_pre_hook(lambda *_: _release())


@called_while_tracing  # That is when a compiled optimizer makes its state.
def _release() -> None:
    while _waiting:
        release_cache(_waiting.pop())
