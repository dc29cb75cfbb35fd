"""A simulated accelerator with a race detector and a virtual clock.

    >>> import sim_device, torch
    >>> sim_device.load()
    >>> x = torch.ones(4, device="sim")
    >>> with torch.Stream():  # does not wait for the stream that fills x
    ...     y = x + 1
    >>> bool(sim_device.take_reports())
    True

docs/simulated-device.md says what it models.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import warnings
from typing import NamedTuple

import torch

from . import _build

__all__ = [
    "NO_COSTS",
    "Costs",
    "Counters",
    "Rates",
    "allocator_scale",
    "capacity",
    "costs",
    "counters",
    "empty_caches",
    "expandable_segments",
    "failing_pinning",
    "free_leftovers",
    "host_access",
    "ignoring",
    "launch",
    "library_memory",
    "load",
    "move_home",
    "no_expandable_segments",
    "no_statistics",
    "no_streams",
    "now",
    "other_processes",
    "rates",
    "reset_counters",
    "take_reports",
    "touched_devices",
    "unset_allocator_options",
]

_SIGNATURES = {  # name: (result, arguments), as in csrc/module.cpp
    "sim_allow_expandable_segments": (ctypes.c_bool, [ctypes.c_bool]),
    "sim_allow_observers": (ctypes.c_bool, [ctypes.c_bool]),
    "sim_allow_pinning": (ctypes.c_bool, [ctypes.c_bool]),
    "sim_allow_statistics": (ctypes.c_bool, [ctypes.c_bool]),
    "sim_allow_streams": (ctypes.c_bool, [ctypes.c_bool]),
    "sim_begin_capture": (ctypes.c_int64, []),
    "sim_drain_autograd_threads": (ctypes.c_char_p, []),
    "sim_end_capture": (ctypes.c_char_p, []),
    "sim_host_access": (None, [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool]),
    "sim_ignore_orderings": (ctypes.c_int, [ctypes.c_int]),
    "sim_is_capturing": (ctypes.c_bool, []),
    "sim_list_blocks": (ctypes.c_char_p, []),
    "sim_memory_fraction": (ctypes.c_double, [ctypes.c_int]),
    "sim_now_seconds": (ctypes.c_double, []),
    "sim_read_allocator_options": (ctypes.c_char_p, [ctypes.c_void_p]),
    "sim_read_counters": (None, [ctypes.c_void_p]),
    "sim_read_memory_info": (None, [ctypes.c_int, ctypes.c_void_p]),
    "sim_release_graph": (None, [ctypes.c_int64]),
    "sim_release_pinned_cache": (ctypes.c_char_p, []),
    "sim_reset_counters": (None, []),
    "sim_set_allocator_options": (None, [ctypes.c_bool, ctypes.c_char_p]),
    "sim_set_allocator_scale": (ctypes.c_int64, [ctypes.c_int64]),
    "sim_set_capacity": (ctypes.c_int64, [ctypes.c_int64]),
    "sim_set_memory_fraction": (None, [ctypes.c_int, ctypes.c_double]),
    "sim_set_others_bytes": (ctypes.c_int64, [ctypes.c_int64]),
    "sim_swap_costs": (None, [ctypes.c_void_p]),
    "sim_swap_rates": (None, [ctypes.c_void_p]),
    "sim_take_library_memory": (ctypes.c_bool, [ctypes.c_int, ctypes.c_int64]),
    "sim_take_reports": (ctypes.c_char_p, []),
    "sim_touched_devices": (ctypes.c_int, []),
}

# In the order of Ordering in csrc/machine.h.
_ORDERINGS = ["side stream waits", "default stream waits", "record_stream", "event synchronize"]


class Counters(NamedTuple):
    """What has happened since `reset_counters()`."""

    bytes_to_host: int
    bytes_to_device: int
    host_blocks: int  # waits for unfinished work, by threads that launch kernels
    pinned_bytes: int  # reserved now: rounded up, and with the freed blocks that are cached
    peak_pinned_bytes: int
    pinned_allocations: int  # requests, whether or not the cache served them
    bytes_pinned: int  # by the driver, for the requests that the cache did not serve
    bytes_unpinned: int
    segments_reserved: int  # fixed ones
    segments_released: int
    maps: int  # calls, each for a run of an expandable segment's pages
    unmaps: int
    failed_allocations: int  # the driver said no, whether or not releasing the cache then helped
    peak_reserved_bytes: int  # on the fuller device, even if torch's peak has been reset since
    snapshots: int
    kernel_link_bytes: int  # what kernels, not copies, added to the first two

    @property
    def driver_calls(self):
        """How often the allocator has reserved or released device memory."""
        return self.segments_reserved + self.segments_released + self.maps + self.unmaps


class Rates(NamedTuple):
    """How fast the device is. The defaults compute so slowly that tiny models hide their copies."""

    flops_per_second: float = 0.5e12
    memory_bytes_per_second: float = 1e12
    link_bytes_per_second: float = 25e9  # each way
    kernel_seconds: float = 2e-6  # what each kernel or copy takes on the device, beyond its work
    launch_seconds: float = 1e-6  # what each takes on the host
    tile_length: float = (
        128  # how often a product uses an element for each time it reads it; assumed
    )


class Costs(NamedTuple):
    """What the driver takes of the host's time. The device charges none until `costs()` is used."""

    # 11.6 ms for 32 MB, in https://github.com/rapidsai/dask-cuda/issues/106
    pin_seconds_per_byte: float = 0.36e-9
    segment_seconds: float = 1e-3  # to reserve or release a fixed segment; assumed
    page_seconds: float = 0.2e-3  # to map or unmap one page of an expandable one; assumed
    snapshot_seconds_per_block: float = 2e-6  # for `memory_snapshot()`; assumed


NO_COSTS = Costs(0, 0, 0, 0)

_loaded = None


def load():
    """Makes "sim" this process's accelerator, for good. Call it before the first backward pass."""
    global _loaded
    if _loaded:
        return
    if torch.__version__ < "2.9":
        raise RuntimeError(
            f"the simulated device needs torch 2.9 or later, not {torch.__version__}"
        )
    from . import _compiled_rng, _device_module  # their imports do not exist on an older torch

    path = _build.build()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _device_module)
    library = ctypes.CDLL(str(path))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    _swap_numbers(library.sim_swap_rates, Rates())
    indices = range(_device_module.device_count())
    _device_module.default_generators = tuple(map(torch.ops.sim_device.default_generator, indices))
    _compiled_rng.register()
    _let_parameters_move_in_place()
    # Autograd counts the devices once, when it starts its threads.
    if error := library.sim_drain_autograd_threads():
        raise RuntimeError(
            f"load the simulated device before the first backward pass ({error.decode()})"
        )
    atexit.register(library.sim_drain_autograd_threads)
    _loaded = library


@functools.cache
def _let_parameters_move_in_place():
    """torch lets `parameter.data` change between the CPU and CUDA, but not for a new backend."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            library.impl(
                "_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, key
            )
    return library


def _library():
    if not _loaded:
        raise RuntimeError("the simulated device is not loaded: call sim_device.load() first")
    return _loaded


def take_reports():
    """Returns the distinct races, unsafe frees and unsafe reuses found since the last call."""
    return list(dict.fromkeys(_library().sim_take_reports().decode().splitlines()))


def counters():
    values = (ctypes.c_int64 * len(Counters._fields))()
    _library().sim_read_counters(values)
    return Counters(*values)


def reset_counters():
    _library().sim_reset_counters()


def touched_devices():
    """The indices of the devices on which CUDA would have a context.

    Only what has happened since `reset_counters()` counts. See Note [Contexts] in csrc/contexts.h.
    """
    bits = _library().sim_touched_devices()
    return {index for index in range(bits.bit_length()) if bits >> index & 1}


def empty_caches():
    """Releases the freed device and pinned blocks that the allocators keep."""
    torch.accelerator.empty_cache()
    if error := _library().sim_release_pinned_cache():
        raise RuntimeError(error.decode())


def free_leftovers():
    """Gives back all that earlier steps have left on the accelerator, which may be a real one.

    A backward pass that fails raises its error while autograd's thread still holds the graph. An
    empty pass through that thread ends only after it has let go.
    """
    nothing = torch.empty(0, device=torch.accelerator.current_accelerator(), requires_grad=True)
    nothing.backward(nothing.detach())
    gc.collect()
    torch.accelerator.empty_cache()


def now():
    """The host's virtual time, in seconds. Synchronize first to include what is queued."""
    return _library().sim_now_seconds()


def host_access(tensor, *, write):
    """Tells the detector that host code reads or writes a CPU tensor now.

    The detector cannot see CPU ops or system calls by itself. It ignores memory that is not pinned,
    because copies from and to such memory always block.
    """
    if not tensor.is_cpu:
        raise ValueError(f"host code can only touch a CPU tensor, not one on {tensor.device}")
    if tensor.numel():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        _library().sim_host_access(tensor.data_ptr(), (last + 1) * tensor.itemsize, write)


def move_home(tensor):
    """Moves a device tensor's storage to pinned memory, where kernels reach it over the link.

    A lookup pays only for its rows, and a product reads it again for every `Rates.tile_length`
    uses. Returns a CPU tensor of the storage's bytes. Wait for its kernels before it is freed.
    """
    if tensor.device.type != "sim":
        raise ValueError(f"only a tensor on sim can move home, not one on {tensor.device}")
    home = torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8, pin_memory=True)
    home.untyped_storage().copy_(tensor.untyped_storage())
    torch.ops.sim_device.point_at(tensor, home)
    return home


def launch(kernel, *, reads=(), updates=(), writes=(), flops=0):
    """Runs `kernel(*reads, *updates, *writes)` as one kernel that torch cannot see, like Triton's.

    The kernel gets CPU tensors over the same bytes, and must put its results into them. The launch
    takes each tensor's mutable address, shows no op and bumps no version. It costs one pass over
    what it reads and one over what it writes, or `flops` if that takes longer. `updates` are both
    read and written.
    """
    tensors = [*reads, *updates, *writes]
    if not (updates or writes):
        raise ValueError(f"{kernel.__name__} must update or write at least one tensor")
    for tensor in tensors:
        if tensor.device.type != "sim":
            raise ValueError(f"{kernel.__name__} needs tensors on sim, not on {tensor.device}")
        tensor.data_ptr()
    with (
        _setting(_library().sim_allow_observers, False),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
    ):
        kernel(*torch.ops.sim_device.host_views(tensors))
        torch.ops.sim_device.launch(kernel.__name__, [*reads, *updates], [*updates, *writes], flops)


def rates(chosen):
    """A context manager that sets the given `Rates`, for every thread and device."""
    for name, value in chosen._asdict().items():
        if not value > 0:
            raise ValueError(f"{name} must be above 0, not {value!r}")
    return _setting(functools.partial(_swap_numbers, _library().sim_swap_rates), chosen)


def costs(chosen):
    """A context manager that sets the given `Costs`, for every thread and device."""
    for name, value in chosen._asdict().items():
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more, not {value!r}")
    return _setting(functools.partial(_swap_numbers, _library().sim_swap_costs), chosen)


def capacity(nbytes):
    """A context manager that gives each device this much memory, for reserved segments."""
    return _setting(_library().sim_set_capacity, _checked_bytes("a capacity", nbytes))


def other_processes(nbytes):
    """A context manager in which other processes hold this much of each device's capacity."""
    return _setting(_library().sim_set_others_bytes, _checked_bytes("what others hold", nbytes))


@contextlib.contextmanager
def library_memory(nbytes):
    """A context manager that takes memory of the current device outside torch, as NCCL does.

    Nothing releases torch's cache for it, so it raises `RuntimeError` unless that much is free.
    Entered early, it is ballast that makes a card smaller.
    """
    nbytes = _checked_bytes("a library's memory", nbytes)
    index = torch.accelerator.current_device_index()
    if not _library().sim_take_library_memory(index, nbytes):
        free = torch.sim.mem_get_info()[0]
        raise RuntimeError(f"a library needs {nbytes} bytes of sim:{index}, but {free} are free")
    try:
        yield
    finally:
        _library().sim_take_library_memory(index, -nbytes)


def allocator_scale(divisor):
    """A context manager that divides the allocator's sizes, for a model that is scaled down."""
    if divisor not in [2**power for power in range(15)]:
        raise ValueError(f"the divisor must be a power of two from 1 to 16384, not {divisor!r}")
    return _setting(_library().sim_set_allocator_scale, int(divisor))


def expandable_segments(enabled=True):
    """A context manager in which the user has set torch's option, or with `None` has not.

    It ends by putting torch's allocator options back, whoever has changed them meanwhile.
    """
    text = "" if enabled is None else f"expandable_segments:{bool(enabled)}"
    return _setting(_swap_allocator_options, (bool(enabled), text.encode()))


def unset_allocator_options():
    """Makes it as if nobody had set `expandable_segments`. A budget leaves that option on."""
    _swap_allocator_options((False, b""))


def no_expandable_segments():
    """A context manager in which torch's option has no effect, as on Windows."""
    return _setting(_library().sim_allow_expandable_segments, False)


def ignoring(ordering):
    """A context manager in which one kind of ordering has no effect, whoever asks for it.

    It shows that the race detector would notice if the code under test left that wait out. The
    kinds are "side stream waits", "default stream waits", "record_stream" and "event synchronize".
    """
    if ordering not in _ORDERINGS:
        raise ValueError(f"the ordering must be one of {_ORDERINGS}, not {ordering!r}")
    return _setting(_library().sim_ignore_orderings, 1 << _ORDERINGS.index(ordering))


def failing_pinning():
    """A context manager in which each request for pinned memory raises `RuntimeError`."""
    return _setting(_library().sim_allow_pinning, False)


def no_statistics():
    """A context manager in which the allocator gives no statistics, like CUDA's pluggable one."""
    return _setting(_library().sim_allow_statistics, False)


def no_streams():
    """A context manager in which creating a stream or recording an event raises `RuntimeError`."""
    return _setting(_library().sim_allow_streams, False)


def _checked_bytes(what, nbytes):
    if not 0 <= nbytes < 2**63:
        raise ValueError(f"{what} must be from 0 to 2**63 - 1 bytes, not {nbytes!r}")
    return int(nbytes)


def _swap_numbers(swap, chosen):
    values = (ctypes.c_double * len(chosen))(*chosen)
    swap(values)
    return chosen._make(values)


def _swap_allocator_options(chosen):
    expandable = ctypes.c_bool()
    text = _library().sim_read_allocator_options(ctypes.byref(expandable))
    _library().sim_set_allocator_options(*chosen)
    return expandable.value, text


@contextlib.contextmanager
def _setting(swap, value):
    previous = swap(value)
    try:
        yield
    finally:
        swap(previous)
