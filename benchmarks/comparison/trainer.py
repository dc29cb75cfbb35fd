"""Takes and measures the training steps of one mode, in that mode's own process."""

import contextlib
import ctypes
import gc
import hashlib
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from comparison.modes import Mode
from comparison.results import Step
from torch_storage_ext import _C


class Workload(NamedTuple):
    model: torch.nn.Module
    compute_loss: Callable[[], torch.Tensor]
    enable_checkpointing: Callable[[], None]


class Trainer:
    """Loads a model and trains it. A budget may use `allowed_bytes` on top of the loaded model."""

    def __init__(
        self,
        make_workload: Callable[[], Workload],
        mode: Mode,
        threads: int | None,
        allowed_bytes: int | None,
    ) -> None:
        if threads:
            torch.set_num_threads(threads)
        torch.manual_seed(0)
        self._workload = make_workload()
        if mode.checkpointing:
            self._workload.enable_checkpointing()
        for parameter in self._workload.model.parameters():
            parameter.detach().sum()  # Pages in weights that are mapped from their file.
        gc.collect()
        # If malloc kept the memory that loading freed, training would reuse it and seem smaller.
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        self._loaded_bytes: int = psutil.Process().memory_info().rss
        self._hooks = mode.hooks(
            None if allowed_bytes is None else self._loaded_bytes + allowed_bytes
        )

    def take_turn(self, steps: int) -> list[Step]:
        taken = [self._step() for _ in range(steps)]
        if self._hooks is not None:
            # Left to itself, this clean-up would run in the background of another mode's step.
            self._hooks.synchronize()
            _C.trim_block_pool(0)
        return taken

    def _step(self) -> Step:
        model = self._workload.model
        model.zero_grad()
        torch.manual_seed(0)
        _reset_peak_rss()
        cached, totals = _page_cache_bytes(), self._totals()
        before, began = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
        with self._hooks or contextlib.nullcontext():
            loss = self._workload.compute_loss()
        cached = _page_cache_bytes() - cached
        loss.backward()
        seconds = time.perf_counter() - began
        after = resource.getrusage(resource.RUSAGE_SELF)
        system_share = (after.ru_stime - before.ru_stime) / (seconds * torch.get_num_threads())
        faults = after.ru_minflt - before.ru_minflt
        peak = _peak_rss() - self._loaded_bytes
        digest = hashlib.sha256()
        for parameter in model.parameters():
            if parameter.grad is not None:
                digest.update(parameter.grad.contiguous().numpy().data)
        written, recomputed = (new - old for old, new in zip(totals, self._totals(), strict=True))
        return Step(
            peak, seconds, system_share, faults, cached, written, recomputed, digest.hexdigest()
        )

    def _totals(self) -> tuple[int, int]:
        if self._hooks is None:
            return 0, 0
        return self._hooks.stats.bytes_to_disk, self._hooks.stats.bytes_recomputed


def _reset_peak_rss() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _peak_rss() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS cannot reset this peak.


def _page_cache_bytes() -> int:
    return getattr(psutil.virtual_memory(), "cached", 0)
