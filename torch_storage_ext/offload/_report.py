"""`StepReport`: where the memory of one training step went."""

import math
import os
import textwrap
from collections import Counter

from torch_storage_ext.offload._advice import advise
from torch_storage_ext.offload._arguments import format_bytes
from torch_storage_ext.offload._facts import (
    KEPT,
    OFFLOADED,
    PHASE_NAMES,
    RECOMPUTED,
    DeviceStep,
    op_name,
)
from torch_storage_ext.offload._fit import is_too_small_to_measure, larger_batch
from torch_storage_ext.offload._plot import plot_steps
from torch_storage_ext.offload.stats import Reason

_WIDTH = 100
_LARGEST_ROWS = 5


class StepReport:
    """Where the memory of one training step went. `report()` makes it, and printing shows it all.

    >>> from torch_storage_ext import MemoryBudget
    >>> budget = MemoryBudget()
    >>> x = torch.nn.Parameter(torch.randn(256, 256))
    >>> with budget:
    ...     loss = x.exp().sum()
    >>> loss.backward()
    >>> report = budget.report()
    >>> report.kept_bytes + report.offloaded_bytes + report.recomputed_bytes
    262144

    A report holds no tensor, and later steps do not change it. With several devices, the text and
    the plot describe each one. The limit and the peaks are then those of the fullest accelerator,
    and the other attributes are sums over the devices.

    Attributes:
        peak_bytes: The most memory in use, weights included: what an accelerator's allocator had
            handed out, or for a model on the CPU the process's resident memory. On an accelerator
            it is exact if the step raised torch's own peak counter, and otherwise may be too high.
        limit_bytes: The limit that was in force, or None for an offloader.
        plain_peak_bytes: What the peak would have been if every saved storage had stayed.
        least_peak_bytes: An estimate of the lowest peak that the step could have had.
        kept_bytes: What was saved for backward and stayed in memory. This and the next two count
            each storage once, at its whole size, and leave out parameters.
        offloaded_bytes: What was saved for backward and sent to the host or the disk.
        recomputed_bytes: What was saved for backward and dropped, to be computed again.
    """

    # A report that was pickled without these has the defaults.
    limit_bytes: int | None = None
    least_peak_bytes: int | None = None

    def __init__(self, steps: list[DeviceStep]) -> None:
        self._steps = steps
        accelerators = [step for step in steps if step.device.type != "cpu"]
        fullest = max(accelerators or steps, key=lambda step: step.peak.peak_bytes)
        self.peak_bytes = fullest.peak.peak_bytes
        self.limit_bytes = fullest.limit_bytes
        self.least_peak_bytes = fullest.least_peak_bytes
        self.plain_peak_bytes = fullest.plain_peak_bytes
        self.kept_bytes, self.offloaded_bytes, self.recomputed_bytes = (
            sum(step.bytes_by_fate[fate] for step in steps)
            for fate in (KEPT, OFFLOADED, RECOMPUTED)
        )

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the step's memory over time. The suffix of `path` chooses the format.

        This needs matplotlib.
        """
        plot_steps(self._steps, path)

    def __repr__(self) -> str:
        return "\n\n".join("\n".join(_describe(step)) for step in self._steps)


def _describe(step: DeviceStep) -> list[str]:
    kept, offloaded, recomputed = step.bytes_by_fate
    bound = "" if step.peak_is_exact else " (at most)"
    where = f"in {PHASE_NAMES[step.peak.phase]}"
    if step.peak_op:
        where += f", at {op_name(step.peak_op)}"
    lines = [
        _row(f"Peak on {step.device}{bound}", format_bytes(step.peak.peak_bytes), where),
        *_parts_of_the_peak(step),
        *_other_peaks(step),
        *_limit(step),
        *[_row("Expandable segments", "", step.expandable_segments)]
        * bool(step.expandable_segments),
        _row("Peak if all were kept", format_bytes(step.plain_peak_bytes)),
        *_least_peak(step),
        _row("Saved for backward", format_bytes(kept + offloaded + recomputed)),
        _row("  kept", format_bytes(kept)),
        _row("  offloaded", format_bytes(offloaded)),
        _row("  recomputed", format_bytes(recomputed)),
        *_managed(step),
        *_time_lost(step),
        *_largest_kept(step),
    ]
    return lines + [textwrap.fill(note, _WIDTH) for note in advise(step)]


def _parts_of_the_peak(step: DeviceStep) -> list[str]:
    resting, saved, rest = step.split(step.peak)
    old = min(step.old_gradient_bytes, resting)
    new = min(step.peak.gradient_bytes, rest)
    is_cpu, resting = step.device.type == "cpu", resting - old
    parts = [("weights and state", resting, "with Python and torch" * is_cpu)]
    if census := step.census:
        away_bytes = step.managed_bytes - step.peak.weight_bytes - census.away_optimizer_bytes
        weights = min(census.frozen_bytes + census.trained_bytes - max(away_bytes, 0), resting)
        state = min(census.optimizer_bytes - census.away_optimizer_bytes, resting - weights)
        parts = [
            ("weights", weights, ""),
            ("optimizer's state", state, ""),
            ("Python and torch" if is_cpu else "other state", resting - weights - state, ""),
        ]
    parts += [("gradients", old + new, ""), ("saved activations", saved, "")]
    parts += [("temporaries", rest - new, "")]
    return [_row(f"  {label}", format_bytes(nbytes), remark) for label, nbytes, remark in parts]


def _other_peaks(step: DeviceStep) -> list[str]:
    return [
        _row(
            f"Peak in {name}",
            format_bytes(peak.most_bytes),
            "the highest so far" + ", at most" * (peak.certain_bytes < peak.most_bytes),
        )
        for name, peak in step.other_peaks.items()
    ]


def _managed(step: DeviceStep) -> list[str]:
    if not step.managed_bytes:
        return []
    resident = [at.weight_bytes for at in step.timeline]
    lines = [
        _row("Managed weights and state", format_bytes(step.managed_bytes)),
        _row("  in memory", format_bytes(min(resident)), f"to {format_bytes(max(resident))}"),
        _row("  fetched", format_bytes(step.fetched_weight_bytes)),
        _row("  copied home", format_bytes(step.sent_weight_bytes)),
    ]
    if step.census and (nbytes := step.census.away_optimizer_bytes):
        lines.append(_row("  state at home", format_bytes(nbytes), "goes both ways in each update"))
    return lines


def _limit(step: DeviceStep) -> list[str]:
    if not step.limit_bytes:
        return [] if step.terms is None else [_row("Limit", "0", "the least memory")]
    spare_bytes = step.limit_bytes - step.peak.peak_bytes
    label = "  missed by" if step.misses_its_limit else "  headroom"
    nbytes = -spare_bytes if step.misses_its_limit else max(spare_bytes, 0)
    remark = ""
    if step.sharing_processes > 1:
        remark = (
            f"as {step.sharing_processes} processes that use this package share the free memory"
        )
    return [
        _row("Limit", format_bytes(step.limit_bytes), remark),
        _row(label, format_bytes(nbytes)),
    ]


def _least_peak(step: DeviceStep) -> list[str]:
    if step.least_peak_bytes is None:
        return []
    lines = [_row("Least peak", format_bytes(step.least_peak_bytes), "estimated")]
    if (factor := larger_batch(step)) is None:
        return lines
    if is_too_small_to_measure(step):
        return [
            *lines,
            _row("Largest batch that fits", "unknown", "run a larger step to measure it"),
        ]
    remark = "this one" + ", unless the optimizer has yet to make its state" * (step.number == 1)
    batch = length = f"about {factor:,.1f}x", remark
    if step.square_shape:
        length = "unknown", f"a tensor of {list(step.square_shape)} may grow as its square"
    elif step.state_tensor_bytes is None:
        length = "unknown", "this report is from an earlier release"
    return [
        *lines,
        _row("Largest batch that fits", *batch),
        _row("Longest context that fits", *length),
    ]


def _time_lost(step: DeviceStep) -> list[str]:
    is_cpu = step.device.type == "cpu"
    lines = ["Time lost"]
    if not is_cpu and step.bytes_by_fate[OFFLOADED]:
        seconds = step.copy_seconds()
        if seconds is None:
            value, method = "unknown", "the copies block, or this device cannot time them"
        else:
            value, method = _time(seconds), "by timed events"
            method += "" if step.timed_every_copy else ", leaving out copies under 0.05 ms"
        lines.append(_row("  waiting for copies", value, method))
    if step.fetched_weight_bytes and (seconds := step.weight_seconds()) is not None:
        method = "by the clock" if is_cpu else "by timed events"
        lines.append(_row("  waiting for weights", _time(seconds), method))
    if is_cpu or step.disk_seconds:
        lines.append(_row("  waiting for the disk", _time(step.disk_seconds), "by the clock"))
    method = "by the clock" if is_cpu else "estimated from the forward pass"
    return [*lines, _row("  recomputing", _time(step.replay_seconds), method)]


def _largest_kept(step: DeviceStep) -> list[str]:
    """Every layer saves the same things, so storages that look alike share a row."""
    counts = Counter(
        (saved.nbytes, saved.reason, saved.dtype, saved.shape, saved.maker, saved.reader)
        for saved in step.storages
        if saved.fate == KEPT
    )
    rows = []
    for kind in sorted(counts, key=lambda kind: -kind[0] * counts[kind])[:_LARGEST_ROWS]:
        nbytes, reason, dtype, shape, maker, reader = kind
        what = f"{counts[kind]} x {str(dtype).removeprefix('torch.')}{list(shape)}"
        what += f" from {op_name(maker)}" if maker else ""
        what += f" for {op_name(reader)}" if reader and reader != maker else ""
        # The size is that of the whole storage, but the shape may be that of a small view, such as
        # a batch cut from a dataset. A sparse or nested tensor's shape says nothing about its size.
        if shape and reason != Reason.UNSUPPORTED and math.prod(shape) * dtype.itemsize < nbytes:
            what += ", in a larger storage"
        rows.append(_row(f"  {reason}", format_bytes(nbytes * counts[kind]), what))
    return ["Largest kept, by reason", *rows] if rows else []


def _row(label: str, value: str, remark: str = "") -> str:
    return f"{label:<26}{value:>12}  {remark}".rstrip()


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"
