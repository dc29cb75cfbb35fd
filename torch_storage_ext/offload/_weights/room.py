"""How full a device is between steps, and how to make room on it. In a step, the planner does."""

import functools
import mmap
import re
from collections import deque
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torch_storage_ext import _C
from torch_storage_ext.offload._arguments import UNBOUNDED_BYTES
from torch_storage_ext.offload._machine import HostCapacity, accelerator_capacity

# The default limit. It leaves a tenth for what is allocated outside torch, and for stranded memory.
_USABLE_SHARE = Fraction(9, 10)
# Large tensors come with small ones that nobody counts, such as an optimizer's step counters.
_MARGIN_SHARE = 1 / 64


class Room:
    """One device's limit, and the weights that may leave it."""

    def __init__(
        self,
        device: torch.device,
        stated: int | Fraction | None,
        host: HostCapacity,
        weights: Iterable[_C.Weight],
    ) -> None:
        self.device, self._weights = device, weights
        if device.type == "cpu":
            capacity = host.read(self.used_bytes())
        else:
            capacity = accelerator_capacity(device) or UNBOUNDED_BYTES
        wanted = stated * capacity if isinstance(stated, Fraction) else stated
        self.limit_bytes = int(
            min(capacity if wanted is None else wanted, _USABLE_SHARE * capacity)
        )

    @functools.cached_property
    def next_to_leave(self) -> deque[_C.Weight]:
        """State goes first, as a step needs it only once, then tables, then the last layers."""
        weights = [weight for weight in self._weights if weight.device == self.device][::-1]
        return deque(
            sorted(weights, key=lambda each: ("state", "table", "weight").index(each.kind))
        )

    def used_bytes(self) -> int:
        """What the gauge of csrc/offload/observe/gauge.h would read."""
        if self.device.type != "cpu":
            module = torch.get_device_module(self.device)
            asked = module if hasattr(module, "memory_allocated") else torch.accelerator
            return int(asked.memory_allocated(self.device))
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * mmap.PAGESIZE - _C.block_pool_stats()[2]

    def free_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes()

    def make(self, nbytes: int) -> None:
        """Sends weights home until that many more bytes would fit, or none is left."""
        margin_bytes = _MARGIN_SHARE * self.limit_bytes if nbytes else 0
        missing = nbytes + margin_bytes - self.free_bytes()
        while missing > 0 and self.next_to_leave:
            weight = self.next_to_leave.popleft()
            missing -= weight.nbytes if takes_room(weight) else 0
            send_home(weight)

    def bytes_to_send(self, total_bytes: int, movable_bytes: int) -> int:
        """Nothing if all fits. Otherwise the weights and a first step share the room equally."""
        if total_bytes <= self.limit_bytes:
            return 0
        left_bytes = max(self.limit_bytes - (total_bytes - movable_bytes), 0)
        return movable_bytes - left_bytes // 2


def takes_room(weight: _C.Weight) -> bool:
    return weight.is_alive() and weight.place() != "at home"


def send_home(weight: _C.Weight) -> None:
    weight.start_leaving().finish()


class MappedFile(NamedTuple):
    """A file that is mapped privately, as safetensors and `torch.load(mmap=True)` do."""

    start: int
    stop: int
    unread_bytes: int  # They take no memory yet, and will once they are used.

    def holds(self, tensor: Tensor) -> bool:
        _, address, nbytes, _ = _C.describe_storage(tensor)
        return self.start <= address + nbytes // 2 < self.stop


def mapped_files(tensors: Iterable[Tensor]) -> list[MappedFile]:
    """Those in which one of the tensors lies."""
    foreign = [each for each in tensors if each.is_cpu and not each.untyped_storage().resizable()]
    if not foreign or not Path("/proc/self/smaps").exists():
        return []
    pattern = r"^(\w+)-(\w+) rw-p \w+ \S+ [1-9].*?^Rss: +(\d+)"
    text = Path("/proc/self/smaps").read_text(errors="replace")
    ranges = (
        (int(start, 16), int(stop, 16), int(resident_kib) << 10)
        for start, stop, resident_kib in re.findall(pattern, text, re.MULTILINE | re.DOTALL)
    )
    files = (MappedFile(start, stop, stop - start - resident) for start, stop, resident in ranges)
    return [file for file in files if any(map(file.holds, foreign))]
