"""`MemoryBudget`: the fastest bit-identical step that fits a limit."""

import os
import warnings
from typing import Any

import torch

from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.offload import _policy
from torch_storage_ext.offload._arguments import (
    checked_directory,
    flag,
    format_bytes,
    parse_limit,
    whole,
    whole_or_none,
)
from torch_storage_ext.offload._facts import PHASE_NAMES
from torch_storage_ext.offload._hooks import EngineHooks
from torch_storage_ext.offload._machine import obtainable_bytes
from torch_storage_ext.offload._setup import EngineSetup

# The arena's slack, a huge page, and what malloc takes between two looks at the process.
_CPU_NOISE_BYTES = 8 << 20


class MemoryBudget(EngineHooks):
    """Keeps, offloads or recomputes each saved activation, for the fastest step within a limit.

    >>> budget = MemoryBudget("20GiB")
    >>> x = torch.randn(256, 256, requires_grad=True)
    >>> with budget:
    ...     loss = x.sin().cos().sum()
    >>> loss.backward()

    The model needs no change, and gradients are bit-identical to those of plain autograd. Make one
    budget and use it for every step: the first runs in as little memory as it can, and shows the
    later ones how much there is to spare.

    Args:
        limit: Bounds the total through forward and backward, weights included. That is what each
            accelerator's allocator has handed out, or for a model on the CPU the process's resident
            memory. Give bytes, or text such as "20GiB" or "1.5 GB". None is nine tenths of what the
            device can give, and 0 asks for the least memory. A limit that cannot be met draws one
            warning, and the step then runs in the least memory.
        recompute: Whether activations may be dropped, and their ops run again in backward.
        offload: Whether activations may go to host memory, or from the CPU to disk.
        min_bytes: Smaller storages stay where they are.
        host_bytes: Past this much host memory, an accelerator's oldest activations go on to disk.
            The default is this process's share of half of the free memory.
        directory: Where spill files go. The default is a temporary directory on a real disk.

    Attributes:
        stats: Totals since the budget was made.
    """

    def __init__(
        self,
        limit: int | float | str | None = None,
        *,
        recompute: bool = True,
        offload: bool = True,
        min_bytes: int = 64 << 10,
        host_bytes: int | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(
            limit=parse_limit(limit),
            recompute=flag("recompute", recompute),
            offload=flag("offload", offload),
            min_bytes=whole("min_bytes", min_bytes, 0),
            host_bytes=whole_or_none("host_bytes", host_bytes, 0),
            directory=directory,
        )

    def _make_setup(self, **arguments: Any) -> EngineSetup:
        limit, recompute, offload = (arguments[name] for name in ("limit", "recompute", "offload"))
        once = _WarnOnce()

        @outside_dynamo
        def make_planner(device: torch.device) -> DevicePlanner:
            return DevicePlanner(device, limit, recompute=recompute, offload=offload, warn=once)

        on_cpu = not torch.accelerator.is_available()
        return EngineSetup(
            min_bytes=arguments["min_bytes"],
            host_bytes=arguments["host_bytes"],
            directory=checked_directory(arguments["directory"], needed=offload and on_cpu),
            serves_cpu=True,
            block_pool=True,
            offload=offload,
            make_planner=make_planner,
        )


class _WarnOnce:
    has_warned = False

    def __call__(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=1)


class DevicePlanner:
    """Holds one device's history, and answers its lane. See csrc/offload/budget_lane.h."""

    def __init__(
        self,
        device: torch.device,
        limit: int | None,
        *,
        recompute: bool,
        offload: bool,
        warn: _WarnOnce,
    ) -> None:
        self.recompute = recompute
        self._device = device
        is_cpu = device.type == "cpu"
        self._traits = _policy.Device(offload, not is_cpu, _CPU_NOISE_BYTES if is_cpu else 0)
        self._chosen_limit = limit
        self._limit_bytes = limit or 0
        self._history: _policy.History = ()
        self._warn = warn

    @outside_dynamo
    def begin_step(self, base_bytes: int) -> None:
        if self._chosen_limit is None:
            # The rest is for fragmentation, and for what libraries allocate by themselves.
            self._limit_bytes = obtainable_bytes(self._device, base_bytes) * 9 // 10

    @outside_dynamo
    def plan(self, base_bytes: int, saved_bytes: int) -> _policy.Plan:
        return _policy.plan(
            self._history,
            self._traits,
            limit_bytes=self._limit_bytes,
            base_bytes=base_bytes,
            saved_bytes=saved_bytes,
        )

    @outside_dynamo
    def end_step(self, peak_phase: int, state_bytes: int, **measured: Any) -> None:
        step = _policy.Step(**measured)
        self._history = _policy.remember(self._history, step, limit_bytes=self._limit_bytes)
        if 0 < self._limit_bytes < step.certain_peak_bytes:
            peak = step.certain_peak_bytes
            self._warn(
                f"MemoryBudget could not keep {self._device} within its limit of "
                f"{format_bytes(self._limit_bytes)}, and is using as little as it can. The peak "
                f"was {format_bytes(peak)}, in {PHASE_NAMES[peak_phase]}. Weights and state from "
                f"before the step take {format_bytes(state_bytes)} of it. Gradients, temporaries "
                "and activations that cannot leave take the other "
                f"{format_bytes(peak - state_bytes)}. budget.report() has the details."
            )
