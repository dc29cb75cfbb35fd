"""`torch.sim`: what torch and other libraries expect of a module such as `torch.cuda`."""

import contextlib
import ctypes

import torch
from torch import Event, Stream
from torch.accelerator import current_device_index as current_device
from torch.accelerator import current_stream, empty_cache, set_stream, synchronize
from torch.accelerator import set_device_index as set_device

from . import _library

__all__ = [
    "Event",
    "Stream",
    "addresses_pinned_memory",
    "current_device",
    "current_stream",
    "default_generators",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_per_process_memory_fraction",
    "get_rng_state",
    "is_available",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "set_device",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_stream",
    "stream",
    "synchronize",
]

_initialized = True  # checkpointing saves a device's random state only if this is set
addresses_pinned_memory = True  # see Note [Tensors at home] in csrc/machine.h
default_generators = ()  # one for each device, once `load()` has run


def _lazy_init():
    """There is nothing left to set up."""


def _is_in_bad_fork():
    return False


def is_available():
    return True


def is_initialized():
    return True


def is_current_stream_capturing():
    return _library().sim_is_capturing()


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
    if index is not None and not 0 <= index < device_count():
        raise ValueError(f"the simulated devices are sim:0 and sim:1, not {which!r}")
    return current_device() if index is None else index


def get_rng_state(device=None):
    return default_generators[_index(device)].get_state()


def set_rng_state(state, device=None):
    default_generators[_index(device)].set_state(state)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def _as_on_cuda(function):
    """torch.accelerator's functions take their device by position only."""
    return lambda device=None: function(_index(device))


max_memory_allocated = _as_on_cuda(torch.accelerator.max_memory_allocated)
max_memory_reserved = _as_on_cuda(torch.accelerator.max_memory_reserved)
memory_allocated = _as_on_cuda(torch.accelerator.memory_allocated)
memory_reserved = _as_on_cuda(torch.accelerator.memory_reserved)
memory_stats = _as_on_cuda(torch.accelerator.memory_stats)
reset_accumulated_memory_stats = _as_on_cuda(torch.accelerator.reset_accumulated_memory_stats)
reset_peak_memory_stats = _as_on_cuda(torch.accelerator.reset_peak_memory_stats)


def mem_get_info(device=None):
    """Free and total bytes. Cached memory is not free, and the fraction changes neither."""
    values = (ctypes.c_int64 * 2)()
    _library().sim_read_memory_info(_index(device), values)
    return tuple(values)


def memory_snapshot():
    """Each segment's device, address, kind and blocks, in the same order on every run."""
    segments = {}
    lines = map(str.split, _library().sim_list_blocks().decode().splitlines())
    rows = sorted((*map(int, numbers), kind, state) for *numbers, kind, state in lines)
    for index, _, start, address, size, expandable, graph, kind, state in rows:
        new = {
            "device": index,
            "address": start,
            "segment_type": kind,
            "is_expandable": bool(expandable),
            "segment_pool_id": (0, graph),
            "blocks": [],
        }
        block = {"address": address, "size": size, "state": state}
        segments.setdefault(start, new)["blocks"].append(block)
    return list(segments.values())


def get_per_process_memory_fraction(device=None):
    return _library().sim_memory_fraction(_index(device))


def set_per_process_memory_fraction(fraction, device=None):
    """Lets the process reserve no more than this share of the capacity, from now on."""
    if not isinstance(fraction, float):
        raise TypeError(f"the fraction must be a float, not {fraction!r}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"the fraction must be from 0 to 1, not {fraction!r}")
    _library().sim_set_memory_fraction(_index(device), fraction)
