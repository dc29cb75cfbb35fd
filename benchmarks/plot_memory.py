"""Draws docs/memory.svg: step time against peak memory for each stack, on the simulated H100.

python benchmarks/sweep.py --ways 0 0.1 0.25 0.55 --json FILE
python benchmarks/plot_memory.py FILE [--output FILE]
"""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

OUTPUT = Path(__file__).resolve().parent.parent / "docs" / "memory.svg"
LINK_GB_PER_SECOND = 50
COLUMNS = 3
TITLES = {
    "plain": "Full fine-tune",
    "lora": "LoRA",
    "qlora": "QLoRA",
    "fused": "Fused kernels",
    "qlora_fused": "QLoRA with fused kernels",
    "compiled_inside": "Compiled layers",
    "experts": "Mixture of experts",
    "long": "32,768 tokens",
    "vocabulary": "128,256 words",
}
CURVES = {
    "on": {"label": "MemoryBudget, checkpointing left on", "color": "#0072b2", "zorder": 3},
    "off": {"label": "MemoryBudget, checkpointing off", "color": "#d55e00", "linestyle": "--"},
}


def draw(axes, title, sweeps):
    rows = [row for sweep in sweeps for row in sweep["rows"] if row["link"] == LINK_GB_PER_SECOND]
    for setting, style in CURVES.items():
        points = sorted(
            (row["peak"], row["step"]) for row in rows if row["checkpointing"] == setting
        )
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, **style)
    peer = sweeps[-1]["checkpointing"]
    axes.plot(peer["peak"], peer["step"], "s", color="#333333", label="Checkpointing alone")
    axes.set(title=title, xlim=(0, 1.1))
    axes.xaxis.set_major_formatter("{x:.1f}x")
    axes.yaxis.set_major_formatter("{x:.2f}x")
    axes.spines[["top", "right"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="what sweep.py --json wrote")
    parser.add_argument("--output", type=Path, default=OUTPUT, help="an .svg or a .png")
    options = parser.parse_args()
    sweeps = defaultdict(list)
    try:
        for sweep in map(json.loads, options.file.read_bytes().splitlines()):
            sweeps[sweep["stack"]].append(sweep)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot read {options.file} as a sweep: {error!r}")
    stacks = [name for name in TITLES if name in sweeps]
    if not stacks:
        parser.error(f"{options.file} has none of these stacks: {', '.join(TITLES)}")

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "memory", "font.size": 9})
    rows = math.ceil(len(stacks) / COLUMNS)
    figure = plt.figure(figsize=(9.6, 2.1 * rows + 0.9), layout="constrained")
    for number, name in enumerate(stacks, 1):
        draw(figure.add_subplot(rows, COLUMNS, number), TITLES[name], sweeps[name])
    figure.supxlabel("Peak memory against plain training, on a SIMULATED H100 (not a GPU)")
    figure.supylabel("Step time against plain training")
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(options.output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
