"""What the native engine is made from, and what it asks. See `PySetup` in python_side.h."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from torch_storage_ext._torch import traceable
from torch_storage_ext._torch.autograd import data_bytes
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.offload._arguments import UNBOUNDED_BYTES, format_bytes
from torch_storage_ext.offload._caller import Caller
from torch_storage_ext.offload._disk import Disk, spill_directory, start_new_files
from torch_storage_ext.offload._disk.spill_file import sweep_files
from torch_storage_ext.offload._machine import allocator_counts, available_host_bytes
from torch_storage_ext.offload._ranks import local_ranks
from torch_storage_ext.offload.stats import OffloadStats

_DISK_WINDOW_BYTES = 32 << 20
_ACCELERATOR_WINDOW_COUNT = 5
_MAX_WINDOW_COUNT = 32  # Bounds the work of one save or load, however small the storages are.


@dataclass
class EngineSetup:
    """Checked arguments, under the names that `ActivationOffloader` and `MemoryBudget` document.

    Attributes:
        directory: None if it has been left until the disk is first needed.
        serves_cpu: Whether the CPU's activations may leave.
        make_limit: Gives each device of a `MemoryBudget` its limit. None for an offloader.
        refresh_weights: Is called before each outermost block, and may call `Engine.manage`.
    """

    min_bytes: int
    host_bytes: int | None
    directory: Path | None
    serves_cpu: bool
    block_pool: bool
    keep_bytes: int = 0
    window_bytes: int | None = None
    window_count: int | None = None
    pin_memory: bool = True
    use_streams: bool = True
    offload: bool = True
    recompute: bool = False
    make_limit: Callable[[torch.device], object] | None = None
    refresh_weights: Callable[[], None] = lambda: None
    caller: Caller = field(default_factory=Caller)
    stats: OffloadStats = field(default_factory=OffloadStats)

    def __post_init__(self) -> None:
        # What may be in flight each way, in bytes and in storages. An accelerator's activations
        # range from kilobytes to gigabytes, so no default in bytes would suit it.
        count = self.window_count or _MAX_WINDOW_COUNT
        self.disk_window = self.window_bytes or _DISK_WINDOW_BYTES, count
        self.accelerator_window = (
            (self.window_bytes, count)
            if self.window_bytes
            else (UNBOUNDED_BYTES, self.window_count or _ACCELERATOR_WINDOW_COUNT)
        )
        self.is_cpu_only = not torch.accelerator.is_available()
        self._overflow_disk: Disk | None = None
        self._free_host_bytes = 0
        # MPS has no memory of its own, and its pinned tensors are on the device.
        self._shares_the_hosts_memory = _accelerator_type() == "mps"
        if self._shares_the_hosts_memory:
            self.pin_memory = self.use_streams = False

    @outside_dynamo
    def begin_block(self) -> None:
        self.caller.note()
        start_new_files()
        sweep_files()
        self.refresh_weights()

    @outside_dynamo
    def serves(self, device: torch.device) -> bool:
        if device.type == "cpu":
            return self.serves_cpu
        return device.type == _accelerator_type()

    @outside_dynamo
    def allocator_counts(self, device: torch.device) -> tuple[int, ...]:
        return allocator_counts(device)

    @outside_dynamo
    def cpu_disk(self) -> Disk:
        return Disk(self.directory or spill_directory(None), self.stats, holds_originals=True)

    @outside_dynamo
    def host_limit_bytes(self) -> int:
        if self.host_bytes is not None:
            return self.host_bytes
        if self._shares_the_hosts_memory:  # Only the disk frees any.
            return 0
        # Pinned memory cannot be swapped or reclaimed, and each rank on the machine pins its own.
        # What is free is read once, because our own pinning lowers it.
        self._free_host_bytes = self._free_host_bytes or available_host_bytes()
        return self._free_host_bytes // 2 // local_ranks()

    @outside_dynamo
    def overflow_disk(self) -> Disk:
        """Where an accelerator's activations go when the host holds as many as it may."""
        if self._overflow_disk is None:
            directory = self.directory or spill_directory(None)
            self._overflow_disk = Disk(directory, self.stats, holds_originals=False)
            if self.host_bytes is None and not self._shares_the_hosts_memory:
                self.caller.warn(
                    f"offloaded activations have reached {format_bytes(self.host_limit_bytes())}, "
                    "which is this process's share of half of the host's free memory. The rest go "
                    "on to the disk, which is much slower. Pass host_bytes= to set that limit "
                    "yourself."
                )
        return self._overflow_disk

    @outside_dynamo
    def data_bytes(self, tensor: Tensor) -> int:
        return sum(map(data_bytes, traceable.leaves(tensor)))


def _accelerator_type() -> str | None:
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else None
