"""What the offloader and the budget cost by themselves, above plain autograd, on the CPU.

    python benchmarks/offload_overhead.py

The tensors are tiny, so that bookkeeping and I/O are all that there is to measure. The modes take
turns, and the figures are medians over the rounds.
"""

import argparse
import contextlib
import functools
import statistics
import time

import torch

import torch_storage_ext as tse
from comparison.arguments import positive
from comparison.turns import WARM_UP_STEPS

OPS = 1000
OP_ELEMENTS = 256
LAYER_ELEMENTS = 4096


def step_seconds(context, forward, clock):
    began = clock()
    with context:
        loss = forward().sum()
    loss.backward()
    return clock() - began


def overheads(make_context, forwards, rounds, clock):
    """Returns each forward pass's extra seconds over plain autograd, and the contexts used."""
    contexts = [make_context() for _ in forwards]  # A budget learns from the steps before.
    taken = [[] for _ in forwards]
    for _ in range(WARM_UP_STEPS + rounds):
        for context, forward, seconds in zip(contexts, forwards, taken, strict=True):
            # A step that follows one of another size is slower, so that one is not timed.
            step_seconds(contextlib.nullcontext(), forward, clock)
            plain = step_seconds(contextlib.nullcontext(), forward, clock)
            seconds.append(step_seconds(context, forward, clock) - plain)
    return [statistics.median(seconds[WARM_UP_STEPS:]) for seconds in taken], contexts


def side_ops(count):
    """Each `neg` saves nothing, and its result dies at once."""
    source = saving_ops(2)
    for _ in range(count):
        source.neg()
    return source


def saving_ops(count):
    """Each layer is two ops and one saved tensor, which can be rebuilt from the one before it."""
    hidden = torch.ones(OP_ELEMENTS, requires_grad=True)
    for _ in range(count):
        hidden = hidden.neg().sin()
    return hidden


def print_op_costs(rounds):
    # The first of these measures what a step costs only once, such as its planning. That cost is
    # subtracted from the other two.
    forwards = [
        functools.partial(side_ops, 0),
        functools.partial(side_ops, OPS),
        functools.partial(saving_ops, OPS),
    ]
    budgets = {"everything fits": None, "recording recipes": 0}
    print(f"MemoryBudget, in us of processor time above plain autograd, over {OPS:,} ops:\n")
    print("| State | An op that saves nothing | A saved tensor | Recomputed, of bytes saved |")
    print("|---|---|---|---|")
    for state, limit in budgets.items():
        make_budget = functools.partial(tse.MemoryBudget, limit, offload=False, min_bytes=0)
        (fixed, ops, saves), used = overheads(make_budget, forwards, rounds, time.process_time)
        before = used[-1].stats.bytes_recomputed
        step_seconds(used[-1], forwards[-1], time.process_time)
        recomputed = (used[-1].stats.bytes_recomputed - before) / (OPS * OP_ELEMENTS * 4)
        op_us = (ops - fixed) / OPS * 1e6
        save_us = (saves - fixed) / OPS * 1e6 - 2 * op_us
        print(f"| {state} | {op_us:.1f} | {save_us:.1f} | {recomputed:.0%} |", flush=True)
    print("\nA saved tensor's cost is its pack and unpack, and any dropping and replay.\n")


def layers(buffers):
    """Each layer also saves a long-lived buffer, which a naive engine would look at many times."""
    hidden = torch.ones(LAYER_ELEMENTS, requires_grad=True)
    for buffer in buffers:
        hidden = (hidden * buffer).sin()
    return hidden


def print_growth(rounds):
    counts = 400, 4000
    forwards = [
        functools.partial(layers, [torch.ones(LAYER_ELEMENTS) for _ in range(count)])
        for count in counts
    ]
    offloader, budget = tse.ActivationOffloader, tse.MemoryBudget
    # Waiting for the disk counts too. Without the disk, processor time is the steadier measure.
    wall, processor = time.perf_counter, time.process_time
    contexts = {
        "ActivationOffloader": (functools.partial(offloader, host_bytes=0), wall),
        "MemoryBudget, least memory": (functools.partial(budget, 0), wall),
        "MemoryBudget, offload=False": (functools.partial(budget, 0, offload=False), processor),
        "MemoryBudget, everything fits": (functools.partial(budget, None), processor),
    }
    print(f"| Overhead | us a layer, of {counts[0]:,} | of {counts[1]:,} | Ten times the layers |")
    print("|---|---|---|---|")
    for name, (make, clock) in contexts.items():
        (few, many), _ = overheads(functools.partial(make, min_bytes=0), forwards, rounds, clock)
        each = f"{few / counts[0] * 1e6:.0f} | {many / counts[1] * 1e6:.0f}"
        print(f"| {name} | {each} | {many / few:.1f}x |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=positive, default=9)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print_op_costs(5 * rounds)  # These steps are short, so more of them cost little.
    print_growth(rounds)


if __name__ == "__main__":
    main()
