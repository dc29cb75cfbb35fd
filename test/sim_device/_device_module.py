"""`torch.sim`: what torch and other libraries expect of a module such as `torch.cuda`."""

import contextlib

import torch
from torch import Event, Stream
from torch.accelerator import current_device_index as current_device
from torch.accelerator import current_stream, empty_cache, set_stream, synchronize
from torch.accelerator import set_device_index as set_device

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "default_generators",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_rng_state",
    "is_available",
    "is_initialized",
    "manual_seed_all",
    "set_device",
    "set_rng_state",
    "set_stream",
    "stream",
    "synchronize",
]

_initialized = True  # checkpointing saves a device's random state only if this is set
default_generators = ()  # one for each device, once `load()` has run


def _lazy_init():
    """There is nothing left to set up."""


def _is_in_bad_fork():
    return False


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return 2


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def device(which):
    index = which if isinstance(which, int | None) else torch.device(which).index
    return torch.accelerator.device_index(index)


@contextlib.contextmanager
def stream(which):
    """Unlike `with which:`, this nests on every torch, and accepts None."""
    if which is None:
        yield
        return
    with device(which.device):
        previous = current_stream()
        set_stream(which)
        try:
            yield
        finally:
            set_stream(previous)


def _index(which):
    """Takes a device, its name or its index. With no index, it is the current device."""
    index = which if isinstance(which, int | None) else torch.device(which).index
    return current_device() if index is None else index


def get_rng_state(device=None):
    return default_generators[_index(device)].get_state()


def set_rng_state(state, device=None):
    default_generators[_index(device)].set_state(state)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)
