"""Step time against the limit, on the simulated H100, for each stack that people train.

    python benchmarks/sweep.py [--stacks plain lora ...] [--links 3 50] [--ways 0 0.25 0.55]
        [--shares 0.12 0.16] [--checkpointing on off] [--json FILE]

A limit is given as a share of plain training's peak, or as a way: 0 is 1.05 times checkpointing's
peak, and 1 is plain training's. Peaks are the highest of all steps, above the weights and
gradients. "Lost" is the share of checkpointing's lost time that remains.
"""

import argparse
import json
import sys

from comparison.arguments import positive, share
from hardware import Hardware, print_heading, print_row
from sim_device import llama
from stack_bench import BUILDERS, StackBench


def limits(bench, options):
    """Yields each limit's name and bytes."""
    low, high = 1.05 * bench.checkpointing.peak_bytes, bench.plain.peak_bytes
    for way in options.ways:
        yield f"way {way:g}", int(low + way * (high - low))
    for each in options.shares:
        yield f"{each:g}x", int(each * high)


def sweep(bench, options):
    """Yields a row for each link, setting of checkpointing and limit."""
    plain = bench.plain
    for link in options.links:
        for setting in options.checkpointing:
            for name, nbytes in limits(bench, options):
                budget = bench.budget(nbytes)
                with llama.h100(link):
                    run = bench.measure(budget, checkpointing=setting == "on", steps=options.steps)
                yield {
                    "link": link,
                    "checkpointing": setting,
                    "limit": name,
                    "limit_share": nbytes / plain.peak_bytes,
                    "peak": run.peak_bytes / plain.peak_bytes,
                    "first": run.first_seconds / plain.seconds,
                    "step": run.seconds / plain.seconds,
                    "lost": (run.seconds - plain.seconds)
                    / (bench.checkpointing.seconds - plain.seconds),
                    "offloaded": run.offloaded_bytes / plain.peak_bytes,
                    "recomputed": run.recomputed_bytes / plain.peak_bytes,
                    "problems": run.problems + ["over the limit"] * (run.peak_bytes > nbytes),
                }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--stacks", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    add("--links", nargs="+", type=positive, default=[50], help="in GB/s")
    add("--ways", nargs="*", type=float, default=[0, 0.25, 0.55])
    add("--shares", nargs="*", type=share, default=[1.1])
    add("--checkpointing", nargs="+", choices=["on", "off"], default=["on", "off"])
    add("--steps", type=positive, default=5)
    add("--json", metavar="FILE", help="append each stack's rows to this file, as a line of JSON")
    options = parser.parse_args()

    hardware, problems = Hardware(simulate=True), []
    print(hardware)
    for stack in options.stacks:
        with llama.h100():
            bench = StackBench(hardware, stack)
        peer = {
            "peak": bench.checkpointing.peak_bytes / bench.plain.peak_bytes,
            "step": bench.checkpointing.seconds / bench.plain.seconds,
        }
        print(f"\n{stack}: checkpointing takes {peer['peak']:.3f}x and {peer['step']:.3f}x.\n")
        figures = ["limit_share", "peak", "first", "step", "lost", "offloaded", "recomputed"]
        print_heading("Link", "Checkpointing", "Limit", "Share", *map(str.title, figures[1:]), "")
        rows = []
        for row in sweep(bench, options):
            rows.append(row)
            labels = str(row["link"]), row["checkpointing"], row["limit"]
            print_row(
                *labels, *(f"{row[name]:.3f}" for name in figures), "; ".join(row["problems"])
            )
            problems += [f"{stack} {labels}: {problem}" for problem in row["problems"]]
        if options.json:
            with open(options.json, "a") as file:
                print(json.dumps({"stack": stack, "checkpointing": peer, "rows": rows}), file=file)
        del bench
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
