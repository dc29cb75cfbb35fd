"""Measures one training step under several modes, each in a process of its own.

Modes cannot share a process, as each would inherit the last one's heap. The processes take their
steps in turn, so that a change in the machine's speed reaches them all alike.
"""

import contextlib
import ctypes
import gc
import hashlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from tqdm import tqdm

import torch_storage_ext as tse

MIB = 2**20


def cpu_offloader(**settings):
    """These models train on the CPU. Beside an accelerator, the disk has to be asked for."""
    if torch.accelerator.is_available():
        settings["host_bytes"] = 0
    return tse.ActivationOffloader(**settings)


def pool_alone():
    return cpu_offloader(min_bytes=1 << 50)


# name: (whether to checkpoint, what to run the forward pass under)
MODES = {
    "plain": (False, contextlib.nullcontext),
    "checkpointing": (True, contextlib.nullcontext),
    "offloading": (False, cpu_offloader),
    "block pool alone": (False, pool_alone),
    "offloading, no pool": (False, lambda: cpu_offloader(block_pool=False)),
    "block pool + checkpointing": (True, pool_alone),
    "offloading + checkpointing": (True, cpu_offloader),
}


class Workload(NamedTuple):
    model: torch.nn.Module
    compute_loss: Callable[[], torch.Tensor]
    enable_checkpointing: Callable[[], None]


class Step(NamedTuple):
    peak_bytes: int  # Resident memory above the loaded model.
    seconds: float
    system_share: float  # The process's time in the kernel, over seconds x compute threads.
    page_cache_bytes: int  # Its growth, in the whole machine, during the forward pass.
    written_bytes: int
    gradient_digest: str


class Trainer:
    """Lives in a mode's process."""

    def __init__(self, make_workload, mode, threads):
        if threads:
            torch.set_num_threads(threads)
        torch.manual_seed(0)
        self.workload = make_workload()
        checkpointing, make_context = MODES[mode]
        if checkpointing:
            self.workload.enable_checkpointing()
        self.context = make_context()
        for parameter in self.workload.model.parameters():
            parameter.detach().sum()  # Pages in weights that are mapped from their file.
        gc.collect()
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # Or what loading freed would hide later growth.
        self.loaded_bytes = psutil.Process().memory_info().rss

    def step(self):
        model = self.workload.model
        model.zero_grad()
        torch.manual_seed(0)
        _reset_peak_rss()
        cached, written = _page_cache_bytes(), self._written_bytes()
        system_seconds, began = os.times().system, time.perf_counter()
        with self.context:
            loss = self.workload.compute_loss()
        cached = _page_cache_bytes() - cached
        loss.backward()
        seconds = time.perf_counter() - began
        system_share = (os.times().system - system_seconds) / (seconds * torch.get_num_threads())
        peak = _peak_rss() - self.loaded_bytes
        digest = hashlib.sha256()
        for parameter in model.parameters():
            if parameter.grad is not None:
                digest.update(parameter.grad.contiguous().numpy())
        written = self._written_bytes() - written
        return Step(peak, seconds, system_share, cached, written, digest.hexdigest())

    def _written_bytes(self):
        return self.context.stats.bytes_to_disk if hasattr(self.context, "stats") else 0


def _reset_peak_rss():
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _peak_rss():
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Since the start, on macOS.


def _page_cache_bytes():
    return getattr(psutil.virtual_memory(), "cached", 0)


_trainer = None


def _start(*arguments):
    global _trainer
    _trainer = Trainer(*arguments)
    return psutil.Process().pid, _trainer.loaded_bytes


def _step():
    return _trainer.step()


class ModeProcess(ProcessPoolExecutor):
    """A `Trainer` in a new process. `make_workload` must be picklable."""

    def __init__(self, make_workload, mode, threads=None):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.started = self.submit(_start, make_workload, mode, threads)

    def step(self):
        self.started.result()
        return self.submit(_step)


def compare(make_workload, modes, rounds, threads=None):
    """One step of each mode for each round.

    A turn is two steps, and the second counts. So a mode pays for the clean-up that its own last
    step left running, as it would in training, and not for another mode's.
    """
    results = {mode: [] for mode in modes}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ModeProcess(make_workload, m, threads)) for m in modes]
        for process in processes:
            process.started.result()
        for _ in tqdm(range(rounds), desc="comparing", unit="round", disable=None, leave=False):
            for mode, process in zip(modes, processes, strict=True):
                process.step().result()
                results[mode].append(process.step().result())
    return results


def table(results):
    """Medians, in Markdown. A ratio is the median over the rounds, against that round's plain."""
    header = "mode", "peak MiB", "peak", "step s", "step", "system", "page cache MiB"
    rows = [(*header, "written MiB", "gradients")]
    for mode, steps in results.items():
        pairs = list(zip(steps, results["plain"], strict=True))
        identical = all(ours.gradient_digest == plain.gradient_digest for ours, plain in pairs)
        median = statistics.median
        rows.append(
            (
                mode,
                f"{median(step.peak_bytes for step in steps) / MIB:.0f}",
                f"{median(ours.peak_bytes / plain.peak_bytes for ours, plain in pairs):.2f}x",
                f"{median(step.seconds for step in steps):.2f}",
                f"{median(ours.seconds / plain.seconds for ours, plain in pairs):.2f}x",
                f"{median(step.system_share for step in steps):.1%}",
                f"{median(step.page_cache_bytes for step in steps) / MIB:.0f}",
                f"{median(step.written_bytes for step in steps) / MIB:.0f}",
                "identical" if identical else "DIFFERENT",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
