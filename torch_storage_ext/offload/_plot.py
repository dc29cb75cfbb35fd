"""Draws a step's memory over time."""

import itertools
import os
from typing import TYPE_CHECKING

from torch_storage_ext.offload._arguments import format_bytes
from torch_storage_ext.offload._facts import BACKWARD, DeviceStep, op_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LAYERS = {
    "weights and state": "#c4c8cc",
    "saved activations": "#2b7bba",
    "gradients and temporaries": "#f0a23b",
}


def plot_steps(steps: list[DeviceStep], path: str | os.PathLike[str]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plotting a report needs matplotlib: pip install matplotlib") from error
    # A bare figure needs no display, and leaves pyplot's state alone.
    figure = Figure(figsize=(9, 0.6 + 3.6 * len(steps)), dpi=120, layout="constrained")
    for index, step in enumerate(steps, start=1):
        _draw(figure.add_subplot(len(steps), 1, index), step)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(path)


def _draw(axes: "Axes", step: DeviceStep) -> None:
    top = max(step.plain_peak_bytes, step.peak.peak_bytes)
    unit, scale = ("GiB", 2**30) if top >= 2**32 else ("MiB", 2**20)
    # Each interval is drawn as a level line at its peak, starting where the previous one ends.
    intervals = [step.timeline[0], *step.timeline]
    times = [0.0, *(at.end_seconds * 1e3 for at in step.timeline)]
    layers = zip(*([nbytes / scale for nbytes in step.split(at)] for at in intervals), strict=True)
    axes.stackplot(times, *layers, labels=_LAYERS, colors=_LAYERS.values(), step="pre", linewidth=0)
    away = [step.managed_bytes - at.weight_bytes for at in intervals]
    plain = [
        (at.peak_bytes + at.freed_bytes + n) / scale for at, n in zip(intervals, away, strict=True)
    ]
    if any(away):
        fixed = step.state_bytes / scale
        tops = [fixed + at.weight_bytes / scale for at in intervals]
        axes.fill_between(times, fixed, tops, step="pre", color="#8d949b", lw=0, label="managed")
    axes.step(times, plain, where="pre", color="#444444", linewidth=0.8, label="if all were kept")

    starts = (at.phase == BACKWARD for at in step.timeline)
    forward_end = next(itertools.compress(times, starts), times[-1])
    axes.axvline(forward_end, color="#444444", linewidth=0.8, linestyle=":")
    for text, side in (("forward  ", "right"), ("  backward", "left")):
        axes.text(forward_end, 0.98, text, ha=side, va="top", transform=axes.get_xaxis_transform())
    axes.plot(step.peak.end_seconds * 1e3, step.peak.peak_bytes / scale, "o", color="#b3261e")

    peak = ("" if step.peak_is_exact else "at most ") + format_bytes(step.peak.peak_bytes)
    at_op = f" at {op_name(step.peak_op)}" if step.peak_op else ""
    plain_peak = format_bytes(step.plain_peak_bytes)
    axes.set_title(f"{step.device}: peak {peak}{at_op}; {plain_peak} if all were kept", loc="left")
    # The weights can dwarf everything else, so an axis that began at zero could hide the step.
    span = max(top - step.state_bytes, 1)
    axes.set_ylim(max(step.state_bytes - span / 4, 0) / scale, (top + 0.15 * span) / scale)
    axes.set_xlim(0, times[-1])
    axes.set(xlabel="milliseconds on the host", ylabel=unit)
    axes.spines[["top", "right"]].set_visible(False)
