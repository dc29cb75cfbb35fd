"""Checks the report's two estimates on the simulated H100, for each stack.

    python benchmarks/report_accuracy.py [--stacks plain lora ...] [--layers 4]

The report is that of a second step, under a limit of 0.9 of plain training's peak. Its least peak
is divided by the peak of a run at limit 0, both as a whole and above the weights and gradients. The
batch that it promises is then trained for two steps, whose peaks are divided by the limit.
"""

import argparse
import re
import sys

import torch

from comparison.arguments import positive
from hardware import Hardware, print_heading, print_row
from stack_bench import BUILDERS, StackBench

TOLERANCE = 0.15


def estimates(bench, checkpointing):
    """The figures of one row."""
    budget = bench.budget(0.9 * bench.plain.peak_bytes)
    bench.measure(budget, checkpointing=checkpointing, steps=2)
    report = budget.report()
    least = bench.measure(bench.budget(0), checkpointing=checkpointing, steps=2)
    factor = float(re.search(r"Largest batch that fits +about ([\d.]+)x", str(report))[1])

    peaks = []
    for _ in range(2):
        torch.accelerator.reset_peak_memory_stats()
        with budget:
            loss = bench.stack.loss(bench.stack.tokens(batch=int(factor * bench.stack.batch)))
        loss.backward()
        peaks.append(torch.accelerator.max_memory_allocated() / report.limit_bytes)
    return (
        report.least_peak_bytes / (least.peak_bytes + bench.resident_bytes),
        (report.least_peak_bytes - bench.resident_bytes) / least.peak_bytes,
        factor,
        *peaks,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stacks", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--layers", type=positive, default=4)
    options = parser.parse_args()

    hardware, problems = Hardware(simulate=True), []
    print(f"{hardware}\n")
    print_heading(
        "Stack", "Checkpointing", "Least peak", "Above weights", "Batch", "First", "Second"
    )
    for stack in options.stacks:
        with hardware.h100():
            bench = StackBench(hardware, stack, options.layers)
            for setting in ("on", "off"):
                least, _, _, *peaks = figures = estimates(bench, setting == "on")
                print_row(stack, setting, *(f"{each:.3f}x" for each in figures))
                if abs(least - 1) > TOLERANCE or max(peaks) > 1:
                    problems.append(f"{stack}, with checkpointing {setting}: an estimate is off")
        del bench
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
