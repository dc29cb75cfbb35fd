"""Whether ten times the regions, or ten times the views, take about ten times as long.

    python benchmarks/scaling.py

Each figure is the least processor time of a few rounds. A region's is that of a budget's first
step, on the CPU, with layers so small that only the bookkeeping counts.
"""

import argparse
import contextlib
import functools
import gc
import sys
import time
import warnings

import torch
from torch.utils import checkpoint as checkpointing

import torch_storage_ext as tse
from comparison.arguments import positive

checkpoint = functools.partial(checkpointing.checkpoint, use_reentrant=False)


class Wrapper(tse.WrapperTensor):
    pass


def layer(hidden):
    return hidden.sin().tanh()


def in_a_row(hidden, count):
    for _ in range(count):
        hidden = checkpoint(layer, hidden)
    return hidden


def within_one(hidden, count):
    return checkpoint(in_a_row, hidden, count)


def within_each_other(hidden, count):
    return checkpoint(within_each_other, layer(hidden), count - 1) if count else hidden


def step(make_context, model, count):
    x = torch.ones(256, requires_grad=True)
    with make_context():
        loss = model(x * 1, count).sum()
    loss.backward()


def step_with_backward_inside(make_context, model, count):
    x = torch.ones(256, requires_grad=True)
    with make_context():
        model(x * 1, count).sum().backward()


def write_through_slices(wrap, count):
    view = root = wrap(torch.ones(count + 1, requires_grad=True) * 1)
    for _ in range(count):
        view = view[1:]
    view.mul_(2)
    root.sum().backward()


ROOMY = functools.partial(tse.MemoryBudget, min_bytes=0)
TIGHT = functools.partial(tse.MemoryBudget, 0, offload=False, min_bytes=0)
PLAIN = contextlib.nullcontext
# torch's own second runs take quadratic time for regions within each other, so those must all fit.
JOBS = {
    "Regions in a row, checkpointing alone": functools.partial(step, PLAIN, in_a_row),
    "Regions in a row, all fit": functools.partial(step, ROOMY, in_a_row),
    "Regions in a row, limit 0": functools.partial(step, TIGHT, in_a_row),
    "The same, with backward in the block": functools.partial(
        step_with_backward_inside, TIGHT, in_a_row
    ),
    "Regions within one, checkpointing alone": functools.partial(step, PLAIN, within_one),
    "Regions within one, all fit": functools.partial(step, ROOMY, within_one),
    "Regions within one, limit 0": functools.partial(step, TIGHT, within_one),
    "Regions within each other, all fit": functools.partial(step, ROOMY, within_each_other),
    "Slices of a plain tensor": functools.partial(write_through_slices, lambda tensor: tensor),
    "Slices of a wrapper": functools.partial(write_through_slices, Wrapper),
}


def seconds(job, count):
    gc.collect()
    began = time.process_time()
    job(count)
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=positive, default=200)
    parser.add_argument("--rounds", type=positive, default=3)
    arguments = parser.parse_args()
    small, large = arguments.count, 10 * arguments.count
    sys.setrecursionlimit(1000 + 10 * large)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "A new MemoryBudget is being made")
    print(f"| Job | {small:,} | {large:,} | Ratio |\n|---|---|---|---|")
    for name, job in JOBS.items():
        job(2)
        gc.freeze()  # Collections then take a time that depends on the job alone.
        few, many = (min(seconds(job, n) for _ in range(arguments.rounds)) for n in (small, large))
        print(f"| {name} | {few * 1e3:,.1f} ms | {many * 1e3:,.1f} ms | {many / few:.1f} |")


if __name__ == "__main__":
    main()
