"""Trains one of the stacks on an accelerator, in several ways, and measures each."""

import contextlib
import gc
import warnings
from typing import NamedTuple

import torch

import torch_storage_ext as tse
from hardware import Hardware
from sim_device import llama, stacks
from torch_storage_ext.offload._segments import use_expandable_segments

BUILDERS = {**stacks.STACKS, "compiled_inside": stacks.compiled_inside_checkpoint}
OTHER_GRADIENTS = "the gradients differ"


class Run(NamedTuple):
    """The highest peak of all steps, the first step's time, and the last step's time and bytes."""

    peak_bytes: int
    first_seconds: float
    seconds: float
    offloaded_bytes: int
    recomputed_bytes: int
    problems: list[str]


class StackBench:
    """One model and batch. Peaks are above `resident_bytes`: weights, gradients and oracles."""

    def __init__(self, hardware: Hardware, name, layers=None):
        self.hardware = hardware
        self.settings = {"min_bytes": llama.MIN_BYTES} if hardware.simulated else {}
        warnings.filterwarnings("ignore", "MemoryBudget could not keep")  # The peak shows that.
        torch.compiler.reset()
        use_expandable_segments(hardware.device)  # The peers get what a budget would turn on.
        torch.manual_seed(0)
        self.stack = BUILDERS[name](
            hardware.device, layers, llama.SCALE if hardware.simulated else 1
        )
        self.tokens = self.stack.tokens()
        # These steps compile, and make the gradients and the libraries' workspaces. Each setting
        # has its own oracle, as a compiler may round differently under checkpointing.
        self.expected = {}
        for checkpointing in (True, False):
            self.stack.set_checkpointing(checkpointing)
            self._step(contextlib.nullcontext())
            self.expected[checkpointing] = [each.clone() for each in self._gradients()]
        gc.collect()
        self.resident_bytes = torch.accelerator.memory_allocated()
        self.plain = self.measure(contextlib.nullcontext(), checkpointing=False, steps=2)
        self.checkpointing = self.measure(contextlib.nullcontext(), checkpointing=True, steps=2)

    def measure(self, context, *, checkpointing, steps, **options):
        """`options` are for torch's `checkpoint`."""
        gc.collect()  # What the previous mode left would count in this one's peak.
        torch.accelerator.empty_cache()
        self.stack.set_checkpointing(checkpointing, **options)
        peaks, times, problems = [], [], set()
        for _ in range(steps):
            before = self._totals(context)
            peak_bytes, seconds = self._step(context)
            peaks.append(peak_bytes - self.resident_bytes)
            times.append(seconds)
            moved = [new - old for old, new in zip(before, self._totals(context), strict=True)]
            if not all(map(torch.equal, self._gradients(), self.expected[checkpointing])):
                problems.add(OTHER_GRADIENTS)
        problems.update(self.hardware.take_race_reports()[:3])
        return Run(max(peaks), times[0], times[-1], *moved, sorted(problems))

    def budget(self, nbytes, **settings):
        """A budget with `nbytes` above the weights and gradients. 0 asks for the least memory."""
        limit = self.resident_bytes + int(nbytes) if nbytes else 0
        return tse.MemoryBudget(limit, **self.settings, **settings)

    def _step(self, context):
        self.stack.model.zero_grad(set_to_none=False)
        torch.manual_seed(0)
        torch.accelerator.reset_peak_memory_stats()
        began = self.hardware.finished_at()
        with context:
            loss = self.stack.loss(self.tokens)
        loss.backward()
        seconds = self.hardware.finished_at() - began
        return torch.accelerator.max_memory_allocated(), seconds

    def _gradients(self):
        trained = (each.grad for each in self.stack.model.parameters() if each.grad is not None)
        return [each.flatten().view(torch.uint8) for each in trained]

    def _totals(self, context):
        if hasattr(context, "stats"):
            return context.stats.bytes_offloaded, context.stats.bytes_recomputed
        return self.hardware.bytes_to_host() or 0, 0
