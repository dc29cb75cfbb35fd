"""What a budget's limit comes to on each device, and the warnings about it."""

from fractions import Fraction
from typing import Any, ClassVar

import torch

from torch_storage_ext import _C
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.offload._advice import ONE_STEP_BUDGETS, explain_miss, remedy_between_steps
from torch_storage_ext.offload._arguments import UNBOUNDED_BYTES, format_bytes
from torch_storage_ext.offload._caller import Caller
from torch_storage_ext.offload._facts import PHASE_NAMES, DeviceStep, OtherPeak
from torch_storage_ext.offload._job import Job
from torch_storage_ext.offload._machine import HostCapacity, accelerator_capacity
from torch_storage_ext.offload._ranks import local_ranks
from torch_storage_ext.offload._segments import use_expandable_segments
from torch_storage_ext.offload.stats import OffloadStats

# A miss is worth another warning if it is this many times the last one that got a warning.
_MUCH_WORSE = 1.5
# A smaller growth, as a share of the peak, is the drift of a process's memory.
_DRIFT_SHARE = 0.05


class Limit:
    """One budget's limit, on all its devices."""

    _latest: ClassVar["Limit | None"] = None

    def __init__(self, stated: int | Fraction | None, stats: OffloadStats) -> None:
        self.stated = stated
        self.caller = Caller()
        self.stats = stats
        self.steps = 0
        self.job = Job()
        self.devices: set[torch.device] = set()
        self.expandable_segments = ""  # Their state and its cause, once there is an accelerator.
        self.has_warned_of_capacity = False
        self._warned_excess_bytes = 0
        # How many budgets in a row have run one step at the same line, and then been replaced.
        self.replaced = 0
        self._has_warned_of_replacing = False

    @outside_dynamo
    def on(self, device: torch.device) -> "DeviceLimit":
        if self.steps == 0 and Limit._latest is not self:
            self._follow(Limit._latest)
            Limit._latest = self
        self.devices.add(device)
        return DeviceLimit(self, device)

    def more_facts(self, facts: dict[str, Any]) -> dict[str, Any]:
        """The fields of a `DeviceStep` that the engine does not know."""
        device = facts["device"]
        is_shared = device.type == "cpu" and not isinstance(self.stated, int)
        return {
            "replaced_budgets": self.replaced,
            "expandable_segments": self.expandable_segments,
            "census": self.job.census(device, facts["number"]),
            "other_peaks": dict(self.job.peaks.get(device, {})),
            "sharing_processes": local_ranks() if is_shared else 1,
        }

    def is_worth_a_warning(self, peak_bytes: int, limit_bytes: int) -> bool:
        warned, excess = self._warned_excess_bytes, peak_bytes - limit_bytes
        if warned and excess < max(_MUCH_WORSE * warned, warned + _DRIFT_SHARE * peak_bytes):
            return False
        self._warned_excess_bytes = excess
        return True

    def _follow(self, last: "Limit | None") -> None:
        if last is None or (last.steps, last.stated, last.caller.line) != (
            1,
            self.stated,
            self.caller.line,
        ):
            return
        self.replaced = last.replaced + 1
        self._has_warned_of_replacing = last._has_warned_of_replacing
        # A first step costs more than a later one only if it evicts, and need not.
        has_cost = last.stats.bytes_offloaded + last.stats.bytes_recomputed > 0 and self.stated != 0
        if self.replaced >= 2 and has_cost and not self._has_warned_of_replacing:
            self._has_warned_of_replacing = True
            self.caller.warn(ONE_STEP_BUDGETS)


class DeviceLimit:
    """Answers one device's mover. See `PyLimit` in csrc/offload/base/python_side.h."""

    def __init__(self, limit: Limit, device: torch.device) -> None:
        self._limit = limit
        self._device = device
        self._host = HostCapacity()
        self._steps = 0

    @outside_dynamo
    def begin_step(self, used_bytes: int) -> tuple[int | None, int]:
        """The stated limit in bytes, and the most that the process could have on the device."""
        limit, device = self._limit, self._device
        self._steps += 1
        limit.steps = max(limit.steps, self._steps)
        limit.job.note_step(self._steps)
        is_cpu = device.type == "cpu"
        if not is_cpu and not limit.expandable_segments:
            limit.expandable_segments = use_expandable_segments(device)
        capacity = self._host.read(used_bytes) if is_cpu else accelerator_capacity(device)
        if capacity is None:
            if not isinstance(limit.stated, int):
                raise RuntimeError(
                    f"torch {torch.__version__} cannot say how much memory {device} has. "
                    "Pass MemoryBudget a limit in bytes."
                )
            return limit.stated, UNBOUNDED_BYTES
        if isinstance(limit.stated, Fraction):
            return int(limit.stated * capacity), capacity
        if limit.stated and limit.stated > capacity and not limit.has_warned_of_capacity:
            limit.has_warned_of_capacity = True
            limit.caller.warn(
                f"MemoryBudget's limit is {format_bytes(limit.stated)}, but this process can have "
                f"only {format_bytes(capacity)} on {device}, so the budget keeps within that."
            )
        return limit.stated, capacity

    @outside_dynamo
    def is_worth_a_warning(self, peak_bytes: int, limit_bytes: int) -> bool:
        return self._limit.is_worth_a_warning(peak_bytes, limit_bytes)

    @outside_dynamo
    def warn_of_miss(self, facts: dict[str, Any]) -> None:
        step = DeviceStep.from_engine({**facts, **self._limit.more_facts(facts)})
        peak = step.peak.peak_bytes
        self._limit.caller.warn(
            f"MemoryBudget could not keep {self._device} within its limit of "
            f"{format_bytes(step.limit_bytes or 0)}. The peak was {format_bytes(peak)}, in "
            f"{PHASE_NAMES[step.peak.phase]}. Weights and state from before the step take "
            f"{format_bytes(step.resting_bytes)} of it. {explain_miss(step)[0]} "
            "budget.report(fullest=True) has the details."
        )


class OtherWork:
    """Measures an update or an evaluation, from its making to its `end`."""

    def __init__(
        self, name: str, limit: Limit, engine: _C.Engine, device: torch.device, *, is_managed: bool
    ) -> None:
        self._name, self._limit, self._is_managed = name, limit, is_managed
        self._watches = {each: _C.PeakWatch(engine, each) for each in limit.devices or {device}}

    def end(self) -> None:
        limit = self._limit
        for device, watch in self._watches.items():
            if (reading := watch.read()) is None:
                continue
            certain_bytes, most_bytes, limit_bytes = reading
            limit.job.note_peak(device, self._name, OtherPeak(certain_bytes, most_bytes))
            if not limit_bytes and isinstance(limit.stated, int):  # There has been no step yet.
                limit_bytes = limit.stated
            if 0 < limit_bytes < certain_bytes and limit.is_worth_a_warning(
                certain_bytes, limit_bytes
            ):
                limit.caller.warn(
                    f"MemoryBudget could not keep {device} within its limit of "
                    f"{format_bytes(limit_bytes)}. The peak was {format_bytes(certain_bytes)}, in "
                    f"{self._name}. {remedy_between_steps(self._name, is_managed=self._is_managed)}"
                )
