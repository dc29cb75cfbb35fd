"""Peak memory and step time on the CPU: budgets and offloading, beside their peers.

    python benchmarks/cpu.py [--workloads smollm2 gpt2 ...] [--threads 1 2] [--modes ...]
        [--limits 0.3 ...] [--recompute-limits 0.55 ...] [--checkpointing on off] [--json FILE]
    python benchmarks/cpu.py --show FILE

Plain training, checkpointing, and checkpointing over the block pool are the baselines. Sizes
are in MiB above the loaded model. The peak is the highest of all steps, the first included. The
other columns are medians over the timed steps, each of which is a fourth step or later.
"""

import argparse

import torch

from comparison.arguments import positive, share
from comparison.modes import MODES, budget_mode
from comparison.results import Run, append_run, read_runs, table
from comparison.turns import compare
from workloads import WORKLOADS


def print_run(run):
    print(
        f"\n{run.workload}, {run.threads} compute thread(s), torch {run.torch_version}, "
        f"{len(run.results[0].timed)} timed step(s), sizes in MiB\n"
    )
    print(table(run.results, system=True), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=["smollm2"])
    add("--modes", nargs="*", choices=MODES, default=list(MODES), help="those with no limit")
    add("--limits", nargs="*", type=share, default=[0.3], help="shares of plain training's peak")
    add("--recompute-limits", nargs="*", type=share, default=[0.55], help="with offload=False")
    add("--threads", nargs="+", type=positive, default=[1, 2])
    add("--rounds", type=positive, default=7, help="turns for each mode")
    add("--timed-steps", type=positive, default=1, help="in each turn")
    add("--checkpointing", nargs="+", choices=["on", "off"], default=["on"], help="in a budget")
    add("--json", metavar="FILE", help="append each comparison to this file, as a line of JSON")
    add("--show", metavar="FILE", help="print the tables of such a file, and measure nothing")
    options = parser.parse_args()
    try:
        stored = read_runs(options.show) if options.show else None
        if options.json:
            open(options.json, "a").close()  # Fails now, and not after minutes of measuring.
    except (OSError, ValueError) as error:
        parser.error(f"cannot use the file of results: {error}")
    if stored is not None:
        for run in stored:
            print_run(run)
        return

    modes = [MODES[name] for name in options.modes]
    for setting in options.checkpointing:
        for offload, limits in [(True, options.limits), (False, options.recompute_limits)]:
            modes += [
                budget_mode(limit, offload=offload, checkpointing=setting == "on")
                for limit in limits
            ]
    for name in options.workloads:
        for threads in options.threads:
            results = compare(
                WORKLOADS[name],
                modes,
                rounds=options.rounds,
                timed_steps=options.timed_steps,
                threads=threads,
            )
            run = Run(name, threads, torch.__version__, results)
            if options.json:
                append_run(options.json, run)
            print_run(run)


if __name__ == "__main__":
    main()
