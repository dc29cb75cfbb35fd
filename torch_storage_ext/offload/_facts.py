"""What the engine recorded about one device's step, for the report and its advice.

The classes mirror the structs in csrc/offload/report/facts.h, which explains every field.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torch_storage_ext.offload.stats import Reason

FORWARD, BETWEEN, BACKWARD = range(3)
PHASE_NAMES = ("the forward pass", "the code between the block and backward", "the backward pass")
KEPT, OFFLOADED, RECOMPUTED = range(3)
UPDATE, EVALUATION = "the update", "evaluation"
_TIMERS = "copy_seconds", "weight_seconds"


class SavedStorage(NamedTuple):
    """A storage that the forward pass saved. `number` is its place in the order of first saves.

    `maker` and `reader` name the autograd nodes that produced it and that read it in backward.
    `let_go_at` is how many storages had been saved by the time that only autograd held this one.
    """

    number: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    reason: str
    maker: str
    reader: str
    reader_number: int
    fate: int
    let_go_at: int


class Interval(NamedTuple):
    """The time between two readings of the memory in use.

    `freed_bytes` is how much more plain autograd would have had in memory. `held_bytes` is the
    size of the tensors that were not saved, or that something besides autograd held too.
    """

    end_seconds: float
    phase: int
    number: int
    peak_bytes: int
    saved_bytes: int
    freed_bytes: int
    held_bytes: int
    weight_bytes: int = 0
    needed_bytes: int = 0
    chunk_bytes: int = 0
    gradient_bytes: int = 0


class Terms(NamedTuple):
    """What a budget's step had to work with."""

    limit_bytes: int
    capacity_bytes: int
    may_offload: bool
    may_recompute: bool


class Census(NamedTuple):
    """The bytes of the model and of the optimizer's state, wherever they are."""

    frozen_bytes: int
    trained_bytes: int
    optimizer_bytes: int
    away_optimizer_bytes: int


class OtherPeak(NamedTuple):
    """The bounds on the peak of an update or an evaluation."""

    certain_bytes: int
    most_bytes: int


@dataclass
class DeviceStep:
    """One step on one device. `count` is how many storages it saved."""

    device: torch.device
    peak_is_exact: bool
    plain_peak_bytes: int
    state_bytes: int
    peak: Interval
    peak_op: str
    bytes_by_fate: list[int]
    count: int
    small_count: int
    small_bytes: int
    failed_write_bytes: int
    storages: list[SavedStorage]
    timeline: list[Interval]
    uses_checkpointing: bool
    disk_seconds: float
    replay_seconds: float
    timed_every_copy: bool
    # Calling this waits for the device, so it is put off until the report is printed.
    copy_seconds: Callable[[], float | None]
    # A report that was pickled without these has the defaults.
    terms: Terms | None = None
    least_peak_bytes: int | None = None
    stranded_bytes: int = 0
    number: int = 0
    certain_peak_bytes: int = 0
    forward_seconds: float = 0
    replaced_budgets: int = 0
    expandable_segments: str = ""
    regions: int = 0
    refused_regions: int = 0
    second_runs: dict[int, tuple[int, str]] = field(default_factory=dict)
    state_tensor_bytes: int | None = None
    other_bytes: int = 0
    old_gradient_bytes: int = 0
    new_gradient_bytes: int = 0
    square_shape: tuple[int, ...] = ()
    chunk_growth: float = 0
    chunks_mlp: bool = False
    managed_bytes: int = 0
    largest_weight_bytes: int = 0
    fetched_weight_bytes: int = 0
    sent_weight_bytes: int = 0
    weight_seconds: Callable[[], float | None] = float
    census: Census | None = None
    other_peaks: dict[str, OtherPeak] = field(default_factory=dict)
    sharing_processes: int = 1  # Of the CPU's free memory, if the limit is a share of that.

    @classmethod
    def from_engine(cls, facts: dict[str, Any]) -> "DeviceStep":
        step = cls(**facts)
        step.peak = Interval._make(step.peak)
        step.terms = step.terms and Terms._make(step.terms)
        step.timeline = list(map(Interval._make, step.timeline))
        step.storages = sorted(map(SavedStorage._make, step.storages))
        weights = {saved for saved in step.storages if _is_weight_of_compiled_code(saved)}
        step.storages = [saved for saved in step.storages if saved not in weights]
        step.bytes_by_fate[KEPT] -= sum(saved.nbytes for saved in weights)
        # The engine counts a storage as offloaded when its write begins, even if the write fails.
        failed = min(step.failed_write_bytes, step.bytes_by_fate[OFFLOADED])
        step.bytes_by_fate[OFFLOADED] -= failed
        step.bytes_by_fate[KEPT] += failed
        step.plain_peak_bytes = max(step.plain_peak_bytes - failed, step.peak.peak_bytes)
        return step

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **{name: getattr(self, name)() for name in _TIMERS}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        timers = {name: functools.partial(state.get, name) for name in _TIMERS}
        vars(self).update(vars(DeviceStep(**{**state, **timers})))

    @property
    def limit_bytes(self) -> int | None:
        return self.terms.limit_bytes if self.terms else None

    @property
    def misses_its_limit(self) -> bool:
        return 0 < (self.limit_bytes or 0) < self.certain_peak_bytes

    @property
    def has_evicted(self) -> bool:
        return self.bytes_by_fate[KEPT] < sum(self.bytes_by_fate)

    @property
    def resting_bytes(self) -> int:
        """The weights and state that were in memory at the peak."""
        return self.state_bytes + self.peak.weight_bytes

    @property
    def rise_bytes(self) -> int:
        """The part of the peak that the step itself added."""
        return self.peak.peak_bytes - self.resting_bytes

    def split(self, interval: Interval) -> tuple[int, int, int]:
        """Divides the interval's peak into weights and state, saved activations, and the rest."""
        state = min(self.state_bytes + interval.weight_bytes, interval.peak_bytes)
        saved = min(interval.saved_bytes, interval.peak_bytes - state)
        return state, saved, interval.peak_bytes - state - saved


def _is_weight_of_compiled_code(saved: SavedStorage) -> bool:
    """Compiled code saves aliases of the weights, and nothing marks those as parameters."""
    never_let_go = saved.fate == KEPT and saved.reason == Reason.IN_USE
    return never_let_go and not saved.maker and is_compiled(saved.reader)


def is_compiled(node: str) -> bool:
    return node.startswith("CompiledFunction")


@functools.lru_cache(1024)
def op_name(name: str) -> str:
    """Turns both `aten::_log_softmax` and `LogSoftmaxBackward0` into `log_softmax`."""
    if is_compiled(name):
        return "compiled code"
    name = name.rpartition("::")[2]
    if built_in := re.fullmatch(r"(\w+)Backward\d+", name):
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", built_in[1]).lower()
    return name.removesuffix("Backward").strip("_")


def is_opaque(node: str) -> bool:
    """Whether the node is a custom Function's or a compiled graph's, and not an op's."""
    return bool(node) and not re.search(r"Backward\d+$|^torch::autograd::(?!CppNode)", node)
