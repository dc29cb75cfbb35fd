"""The weights of one budget."""

import functools
import mmap
import tempfile
import weakref
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import torch
from torch import Tensor

from torch_storage_ext import _C
from torch_storage_ext.offload._disk import spill_directory
from torch_storage_ext.offload._machine import HostCapacity
from torch_storage_ext.offload._weights.finding import storage_bytes
from torch_storage_ext.offload._weights.room import Room, mapped_files

_LEAST_FILE_BYTES = 2 * mmap.PAGESIZE  # Only whole pages can leave the CPU.


class Roster:
    """It keeps no tensor alive.

    Attributes:
        devices: Those of the managed models. Tensors on any other are left alone.
        has_changed: Whether the engine has yet to be told of the weights.
    """

    def __init__(
        self, limit: int | Fraction | None, min_bytes: int, directory: Path | None
    ) -> None:
        self.limit, self.min_bytes, self._directory = limit, min_bytes, directory
        self.devices: set[torch.device] = set()
        self.has_changed = False
        self._host = HostCapacity()
        # In the models' order. Each reference frees its weight's home when the storage dies.
        self.weights: dict[_C.Weight, object] = {}

    @functools.cached_property
    def directory(self) -> Path:
        return self._directory or spill_directory(None)

    def room(self, device: torch.device) -> Room:
        return Room(device, self.limit, self._host, self.weights)

    def newcomers(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Those that are worth managing, and are not managed yet."""
        return [
            tensor
            for tensor in tensors
            if _C.describe_storage(tensor)[2]
            >= max(self.min_bytes, _LEAST_FILE_BYTES * tensor.is_cpu)
            and tensor.device in self.devices
            and _C.Weight.of(tensor) not in self.weights
        ]

    def homes(
        self, device: torch.device, tensors: list[Tensor], later_bytes: Iterable[int] = ()
    ) -> _C.Homes:
        """For the tensors or their copies on `device`, and for more to come of these sizes."""
        if device.type != "cpu":
            sizes = [*storage_bytes(tensors), *later_bytes]
            return _C.PinnedHomes(device, [size for size in sizes if size >= self.min_bytes])
        with tempfile.TemporaryFile(dir=self.directory) as file:
            return _C.file_homes(file.fileno(), [each[:2] for each in mapped_files(tensors)])

    def add(self, tensor: Tensor, kind: str, homes: _C.Homes) -> _C.Weight | None:
        """None if the tensor's memory is not torch's to move."""
        weight = homes.manage(tensor, kind)
        if weight is not None:
            self.has_changed = True
            release = functools.partial(_release, weight)
            self.weights[weight] = weakref.ref(tensor.untyped_storage(), release)
        return weight

    def add_all(self, tensors: list[tuple[Tensor, str]]) -> None:
        """Takes each tensor with its kind, and leaves out those that are no newcomers."""
        kinds = {id(tensor): kind for tensor, kind in tensors}
        newcomers = self.newcomers(tensor for tensor, _ in tensors)
        for device in {tensor.device for tensor in newcomers}:
            there = [tensor for tensor in newcomers if tensor.device == device]
            homes = self.homes(device, there)
            for tensor in there:
                self.add(tensor, kinds[id(tensor)], homes)

    def put_last(self, tensors: Iterable[Tensor]) -> None:
        """Moves their weights to the end of the order."""
        for weight in dict.fromkeys(map(_C.Weight.of, tensors)):
            if weight is not None and weight in self.weights:
                self.weights[weight] = self.weights.pop(weight)
                self.has_changed = True

    def forget_the_dead(self) -> set[str]:
        """Returns their kinds."""
        dead = [weight for weight in self.weights if not weight.is_alive()]
        for weight in dead:
            self.has_changed = True
            del self.weights[weight]
        return {weight.kind for weight in dead}


def _release(weight: _C.Weight, _storage: object) -> None:
    weight.release()
