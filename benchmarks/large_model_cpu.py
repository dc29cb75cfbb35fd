"""LoRA on 1.2 GB of frozen weights on the CPU, in half of that, against checkpointing (Linux).

    python benchmarks/large_model_cpu.py [--tokens 512] [--rounds 3] [--threads 2]

The limit is half of the weights' size on top of Python and torch. Each mode has a process of its
own, and they take turns. For "a cold cache", the weights' file is dropped from the page cache
before each pass, as on a machine whose memory cannot hold it.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

import torch_storage_ext as tse
from comparison.arguments import positive
from comparison.language import checkpoint_layers, language_loss, load_model, with_lora
from comparison.results import MIB

SHAPE = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 18,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
}
MODES = ["Checkpointing", "`manage`", "`manage`, with a cold cache"]
UNTIMED_STEPS = 1  # It writes the file.


class Trainer:
    current = None  # The one of this process.

    def __init__(self, mode, options, folder):
        torch.set_num_threads(options.threads)
        with_lora(
            load_model(None, **{**SHAPE, "num_hidden_layers": 1, "vocab_size": 8})
        )  # Imports.
        self.python_bytes = psutil.Process().memory_info().rss
        torch.manual_seed(0)
        self.model = with_lora(load_model(None, **SHAPE))
        checkpoint_layers(self.model)
        self.tokens = torch.randint(SHAPE["vocab_size"], (1, options.tokens))
        self.weight_bytes = sum(each.nbytes for each in self.model.parameters())
        self.folder, self.is_cold, self.budget = folder, "cold" in mode, contextlib.nullcontext()
        if "manage" in mode:
            limit = self.python_bytes + self.weight_bytes // 2
            self.budget = tse.MemoryBudget(limit, directory=folder)
            self.budget.manage(self.model)
        Trainer.current = self

    def drop_the_cache(self):
        for link in Path("/proc/self/fd").iterdir() if self.is_cold else ():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(link).startswith(self.folder):
                    os.fdatasync(int(link.name))
                    os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


def start(*arguments):
    return Trainer(*arguments).weight_bytes


def step():
    """Its seconds, its peak above Python and torch, and a digest of its gradients."""
    trainer = Trainer.current
    trainer.model.zero_grad()
    Path("/proc/self/clear_refs").write_text("5")
    trainer.drop_the_cache()
    seconds = -time.perf_counter()
    with trainer.budget:
        loss = language_loss(trainer.model, trainer.tokens)
    seconds += time.perf_counter()
    trainer.drop_the_cache()
    seconds -= time.perf_counter()
    loss.backward()
    seconds += time.perf_counter()
    peak_bytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    gradients = (each.grad.numpy() for each in trainer.model.parameters() if each.requires_grad)
    return seconds, peak_bytes - trainer.python_bytes, hashlib.sha256(b"".join(gradients)).digest()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=positive, default=512)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        spawn = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in MODES]
        for process, mode in zip(processes, MODES, strict=True):
            weight_bytes = process.submit(start, mode, options, folder).result()
        count = UNTIMED_STEPS + options.rounds
        rounds = [[each.submit(step).result() for each in processes] for _ in range(count)]

    print(f"{weight_bytes / MIB:,.0f} MiB of weights, {options.threads} compute thread(s)\n")
    print("| Mode | Peak above Python and torch | Step, s | Ratio |\n|---|---|---|---|")
    problems = ["the gradients differ"] * (len({run[2] for runs in rounds for run in runs}) > 1)
    for index, mode in enumerate(MODES):
        share = max(runs[index][1] for runs in rounds) / weight_bytes
        timed = [(runs[index][0], runs[index][0] / runs[0][0]) for runs in rounds[UNTIMED_STEPS:]]
        seconds, ratio = map(statistics.median, zip(*timed, strict=True))
        print(f"| {mode} | {share:.2f}x the weights | {seconds:.1f} | {ratio:.2f}x |")
        problems += [f"{mode}: over the limit"] * (index > 0 and share > 0.5)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
