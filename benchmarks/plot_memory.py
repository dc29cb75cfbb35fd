"""Draws docs/memory.svg: peak memory against step time, for `MemoryBudget` and its peers.

    python benchmarks/plot_memory.py [--json FILE] [--panels smollm2 h100] [--output FILE]

A panel is a workload on the CPU, or `h100` for the simulated device. With `--json`, a CPU panel
shows the run with the most limits among those that `offload.py --json` stored for its workload.
Otherwise it is measured now, which takes minutes.
"""

import argparse
import functools
import math
import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch

import accelerator
from comparison.modes import MODES, budget_mode
from comparison.results import Run, read_runs
from comparison.turns import compare
from hardware import Hardware, has_trl, sim_device
from sim_device import llama
from workloads import WORKLOADS

OUTPUT = Path(__file__).resolve().parent.parent / "docs" / "memory.svg"
CPU_LIMITS = 0.3, 0.4, 0.55, 0.8
SIMULATED_LIMITS = 0.09, 0.12, 0.16, 0.25, 0.35, 0.45, 0.56, 0.75, 1.15
LINK_GB_PER_SECOND = 50
# Slower peers are drawn at the top edge, with their figure, or they would flatten the curve.
SLOWEST_DRAWN = 1.5
OURS, THEIRS = "#0072b2", "#555555"
LEADER_LINE = {"arrowstyle": "-", "color": THEIRS, "linewidth": 0.5, "relpos": (0, 0.5)}

TITLES = {
    "smollm2": "SmolLM2-135M with LoRA",
    "gpt2-lora": "GPT-2 with dropout and LoRA",
    "vit-lora": "ViT-B/16 with LoRA",
    "resnet50-8": "ResNet-50",
    "smollm2-autocast": "SmolLM2-135M with LoRA, bf16 autocast",
}
CPU_LABELS = {
    "block pool + checkpointing": "checkpointing over our allocator",
    "offloading": "ActivationOffloader",
}
SIMULATED_PEERS = {
    "checkpointing": "checkpointing",
    "selective": "selective checkpointing",
    "checkpointing+trl": "checkpointing with TRL's offloader",
    "offloader": "ActivationOffloader",
    "trl": "TRL's offloader",
}


class Point(NamedTuple):
    """Both are ratios to plain training."""

    peak: float
    time: float


class Panel(NamedTuple):
    title: str
    peers: dict[str, Point]
    curves: dict[bool, list[Point]]  # Keyed by whether the budget may offload; sorted by limit.


def measure_cpu(workload):
    modes = [MODES["offloading"], *map(budget_mode, CPU_LIMITS)]
    results = compare(WORKLOADS[workload], modes, rounds=3)
    return Run(workload, torch.get_num_threads(), torch.__version__, results)


def limit_count(run):
    return sum(series.limit_bytes is not None for series in run.results)


def cpu_panel(run):
    threads = "one thread" if run.threads == 1 else f"{run.threads} threads"
    title = f"{TITLES.get(run.workload, run.workload)}\nmeasured on a CPU, with {threads}"
    panel, plain = Panel(title, {}, {True: [], False: []}), run.results[0]
    for series in sorted(run.results, key=lambda series: series.limit_bytes or 0):
        mode = series.mode
        if len(series.digests | plain.digests) > 1:
            sys.exit(f"{run.workload}, {mode.name}: the gradients differ from plain training's")
        point = Point(series.peak_bytes / plain.peak_bytes, series.time_against(plain))
        if mode.share is None:
            panel.peers[CPU_LABELS.get(mode.name, mode.name)] = point
        else:
            panel.curves[mode.settings["offload"]].append(point)
    return panel


def simulated_panel():
    hardware = Hardware(simulate=True)
    with sim_device.rates(llama.h100_rates(LINK_GB_PER_SECOND)):
        bench = accelerator.Bench(hardware, layers=16)

        def measure(mode):
            result, plain = bench.measure(mode), bench.plain
            if not result.identical:
                sys.exit(f"{mode}: the gradients differ from plain training's")
            return Point(
                result.peak_bytes / plain.peak_bytes, result.step_seconds / plain.step_seconds
            )

        peers = {
            label: measure(accelerator.MODES[name][1])
            for name, label in SIMULATED_PEERS.items()
            if "trl" not in name or has_trl()
        }
        curve = [
            measure(functools.partial(accelerator.budget, share=share, offload=True))
            for share in SIMULATED_LIMITS
        ]
    title = (
        "Llama-3-8B's layers, full fine-tune\n"
        f"SIMULATED H100 with a {LINK_GB_PER_SECOND} GB/s link, not a GPU"
    )
    return Panel(title, {"plain": Point(1, 1), **peers}, {True: curve})


def draw(axes, panel):
    for offload, points in panel.curves.items():
        if points:
            label = "MemoryBudget" if offload else "MemoryBudget, offload=False"
            style = {} if offload else {"linestyle": "--", "markerfacecolor": "white"}
            axes.plot(*zip(*points, strict=True), marker="o", color=OURS, label=label, **style)

    curve_times = [point.time for points in panel.curves.values() for point in points]
    peer_times = [point.time for point in panel.peers.values()]
    top = max(*curve_times, *(time for time in peer_times if time <= SLOWEST_DRAWN), 1) + 0.1
    bottom = min(curve_times + peer_times) - 0.05
    axes.set(xlim=(0, 1.1), ylim=(bottom, top + 0.03))

    placed = []
    for label, point in sorted(panel.peers.items(), key=lambda peer: -peer[1].time):
        is_cut = point.time > top
        spot = Point(point.peak, min(point.time, top))
        axes.plot(*spot, marker="^" if is_cut else "s", color=THEIRS, markersize=5)
        # Labels run to the right, so one that would overlap an earlier one goes a line lower.
        height, line = spot.time, 0.055 * (top - bottom)
        for other in placed:
            if abs(other.peak - spot.peak) < 0.5 and abs(other.time - height) < line:
                height = other.time - line
        placed.append(Point(spot.peak, height))
        axes.annotate(
            f"{label} ({point.time:.1f}x)" if is_cut else label,
            spot,
            (spot.peak + 0.02, height + (line / 2 if label == "plain" else 0)),
            color=THEIRS,
            fontsize=8.5,
            verticalalignment="center",
            arrowprops=None if height == spot.time else LEADER_LINE,
        )
    axes.set_title(panel.title, fontsize=10)
    axes.set(xlabel="peak memory above the model, against plain", ylabel="step time, against plain")
    axes.xaxis.set_major_formatter("{x:.1f}x")
    axes.yaxis.set_major_formatter("{x:.2f}x")
    axes.spines[["top", "right"]].set_visible(False)


def save(panels, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "memory", "font.size": 9})
    columns, rows = min(len(panels), 2), math.ceil(len(panels) / 2)
    figure = plt.figure(figsize=(4.8 * columns, 3.6 * rows + 0.3), layout="constrained")
    legend = {}
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        draw(axes, panel)
        legend.update(
            {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        )
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--panels", nargs="+", choices=[*WORKLOADS, "h100"], default=["smollm2", "h100"])
    add("--json", metavar="FILE", help="take the CPU's points from this file")
    add("--output", metavar="FILE", type=Path, default=OUTPUT, help="an .svg or a .png")
    options = parser.parse_args()
    try:
        stored = read_runs(options.json) if options.json else None
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.json}: {error}")

    panels = {}
    for name in (name for name in options.panels if name != "h100"):
        if stored is None:
            runs = [measure_cpu(name)]
        else:
            runs = [run for run in stored if run.workload == name]
        if not runs:
            parser.error(f"{options.json} has no run of {name}")
        panels[name] = cpu_panel(max(reversed(runs), key=limit_count))  # In a tie, the newest wins.
    if "h100" in options.panels:
        panels["h100"] = simulated_panel()
    save([panels[name] for name in options.panels], options.output)


if __name__ == "__main__":
    main()
