"""Checks what the report says fits, on each stack of the simulated H100, or on the CPU.

    python benchmarks/report_accuracy.py [--stacks plain lora ...] [--layers 4] [--times 4]
    python benchmarks/report_accuracy.py --cpu [--times 16]

The limit is just above the least peak of a step that is `--times` as long as a short one, so that
is the truth. The report is that of a second short step under this limit. The length that it
promises is divided by the truth, and is then trained for two steps, whose peak is divided by the
limit. The CPU's model has SmolLM2-135M's shape and LoRA, and its short step has 512 tokens.
"""

import argparse
import contextlib
import functools
import gc
import multiprocessing
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

import torch_storage_ext as tse
from comparison.arguments import positive
from comparison.language import load_model, with_lora
from hardware import Hardware, print_heading, print_row
from sim_device import llama, stacks
from stack_bench import BUILDERS
from torch_storage_ext.integrations.transformers import chunked_loss

LEAST_SHARE = 0.7
ABOVE_THE_LEAST = 1.03


def train(stack, budget, length, *, chunks):
    """Two steps. Returns the higher peak."""
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.reset_peak_memory_stats()
    peaks = []
    for _ in range(2):
        with budget, chunked_loss(stack.model) if chunks else contextlib.nullcontext():
            loss = stack.loss(stack.tokens(length=length))
        loss.backward()
        stack.model.zero_grad()
        peaks.append(budget.report().peak_bytes)
    return (
        torch.accelerator.max_memory_allocated() if torch.accelerator.is_available() else max(peaks)
    )


def least_limit(make_stack, make_budget, _times, chunks):
    stack, budget = make_stack(), make_budget(0)
    peak_bytes = train(stack, budget, stack.length, chunks=chunks)
    resting_bytes = budget.report()._steps[0].state_bytes
    return int(resting_bytes + ABOVE_THE_LEAST * (peak_bytes - resting_bytes))


def promise(make_stack, make_budget, times, chunks, limit_bytes):
    """The promised length against the truth, and its peak against the limit."""
    stack, budget = make_stack(), make_budget(limit_bytes)
    short = stack.length // times
    train(stack, budget, short, chunks=chunks)
    factor = float(re.search(r"Largest batch that fits +about ([\d.]+)x", str(budget.report()))[1])
    return factor / times, train(stack, budget, int(factor * short), chunks=chunks) / limit_bytes


def smollm2(layers, length):
    torch.manual_seed(0)
    stack = stacks.Stack(with_lora(load_model(None, num_hidden_layers=layers)), 1, length)
    stack.model.config.use_cache = False
    stack.set_checkpointing(True)
    return stack


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def cpu_rows(options):
    for chunks in (True, False):
        times = options.times if chunks else min(options.times, 4)  # Whole logits are huge.
        job = (
            functools.partial(smollm2, options.layers, 512 * times),
            tse.MemoryBudget,
            times,
            chunks,
        )
        limit_bytes = in_new_process(least_limit, *job)
        yield "SmolLM2-135M", "on", chunks, *in_new_process(promise, *job, limit_bytes)


def simulated_rows(options):
    for name in options.stacks:
        torch.compiler.reset()
        with llama.h100():
            stack = BUILDERS[name]("sim", options.layers)
            settings = [("on", False), ("off", False), *[("on", True)] * (name == "vocabulary")]
            for checkpointing, chunks in settings:
                stack.set_checkpointing(checkpointing == "on")
                job = lambda stack=stack: stack, llama.budget, options.times, chunks
                yield name, checkpointing, chunks, *promise(*job, least_limit(*job))
        del stack, job


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stacks", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--times", type=positive, default=4)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "MemoryBudget could not keep")  # The peak shows that.

    print("The CPU\n" if options.cpu else f"{Hardware(simulate=True)}\n")
    print_heading("Stack", "Checkpointing", "Chunked loss", "Promised", "Its peak")
    problems = []
    for *labels, chunks, share, peak in (cpu_rows if options.cpu else simulated_rows)(options):
        print_row(*labels, "yes" if chunks else "no", f"{share:.2f}x", f"{peak:.2f}x")
        problems += [f"{labels}: the promise is off"] * (share < LEAST_SHARE or peak > 1)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
