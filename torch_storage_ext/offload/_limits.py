"""What a budget's limit comes to on each device, and the warnings about it."""

import warnings
from typing import Any

import torch

from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.offload._arguments import UNBOUNDED_BYTES, format_bytes
from torch_storage_ext.offload._facts import PHASE_NAMES, DeviceStep
from torch_storage_ext.offload._machine import obtainable_bytes


class Limit:
    def __init__(self, stated: int | None) -> None:
        self.stated = stated
        self.has_warned = False

    @outside_dynamo
    def on(self, device: torch.device) -> "DeviceLimit":
        return DeviceLimit(self, device)


class DeviceLimit:
    """Answers one device's lane. See csrc/offload/engine/budget_lane.h."""

    def __init__(self, limit: Limit, device: torch.device) -> None:
        self._limit = limit
        self._device = device

    @outside_dynamo
    def begin_step(self, used_bytes: int) -> tuple[int | None, int]:
        """The stated limit, and the most that the process could have on the device."""
        stated = self._limit.stated
        return stated, obtainable_bytes(
            self._device, used_bytes
        ) if stated is None else UNBOUNDED_BYTES

    @outside_dynamo
    def note_miss(self, facts: dict[str, Any]) -> None:
        if self._limit.has_warned:
            return
        self._limit.has_warned = True
        step = DeviceStep.from_engine(facts)
        peak = step.peak.peak_bytes
        warnings.warn(
            f"MemoryBudget could not keep {self._device} within its limit of "
            f"{format_bytes(step.limit_bytes or 0)}. The peak "
            f"was {format_bytes(peak)}, in {PHASE_NAMES[step.peak.phase]}. Weights and state from "
            f"before the step take {format_bytes(step.state_bytes)} of it. Gradients, temporaries "
            "and activations that cannot leave take the other "
            f"{format_bytes(peak - step.state_bytes)}. budget.report() has the details.",
            RuntimeWarning,
            stacklevel=1,
        )
