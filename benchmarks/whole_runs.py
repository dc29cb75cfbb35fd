"""Random training runs on cards that are too small for plain training.

    python benchmarks/whole_runs.py [--seeds 0 34] [--cards 3 | --ways 0 0.02] [--padded]

Each seed draws a stack, its depth, lengths, accumulation, optimizer and link. Each card has a
random capacity between checkpointing's need, found to within 4%, and what plain training reserves.
It trains under `MemoryBudget()` with checkpointing on. Another, at least a quarter of the way up,
trains with it off. `--ways` takes given cards in place of random ones, with checkpointing on. A
real accelerator gets its capacity from a memory fraction.
"""

import contextlib
import functools
import random
import sys
import warnings
from typing import NamedTuple

import torch

import torch_storage_ext as tse
from comparison.arguments import positive
from hardware import (
    Hardware,
    argument_parser,
    make_deterministic,
    memory_fraction,
    print_heading,
    print_row,
    sim_device,
)
from sim_device import llama, stacks

STACKS = ["plain", "lora", "fused", "qlora", "qlora_fused", "experts", "long", "vocabulary"]
OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "AdamW": torch.optim.AdamW,
}
LINKS = [3, 6, 12, 25, 50]
UPDATES = 4
MAX_SLOWDOWN = 1.01


class Outcome(NamedTuple):
    seconds: float
    allocated_bytes: int
    reserved_bytes: int
    weights: list[torch.Tensor]


class Job:
    """The training that one seed draws. It can be run many times, from the same start."""

    def __init__(self, hardware, seed, *, padded=False, accumulation=None):
        self.hardware, self.seed, self.choose = hardware, seed, random.Random(seed)
        choose, scale = self.choose, llama.SCALE if hardware.simulated else 1
        self.name, self.optimizer = choose.choice(STACKS), choose.choice(list(OPTIMIZERS))
        self.layers, self.link = choose.randint(3, 6), choose.choice(LINKS)
        self.accumulation = choose.choice([accumulation] if accumulation else [1, 1, 2])
        torch.manual_seed(seed)
        with self.hardware.h100(self.link):
            self.stack = stacks.STACKS[self.name](hardware.device, self.layers, scale)
        self.start = {name: each.cpu() for name, each in self.stack.model.state_dict().items()}
        longest = min(self.stack.length * 3 // 2, 16_384 // scale)
        self.lengths = [
            choose.randint(longest // 3, longest) for _ in range(UPDATES * self.accumulation)
        ]
        if padded:
            self.lengths = [max(self.lengths)] * len(self.lengths)

    def __str__(self):
        link = f", {self.link} GB/s" * self.hardware.simulated
        return f"{self.name}, {self.layers} layers, {self.optimizer} x{self.accumulation}{link}"

    def run(self, *, checkpointing, budget=False, capacity=None):
        """Returns None if it runs out of memory."""
        self.stack.model.zero_grad()
        self.stack.model.load_state_dict(self.start)
        self.stack.set_checkpointing(checkpointing)
        sim_device.free_leftovers()
        torch.accelerator.reset_peak_memory_stats()
        settings = {"min_bytes": llama.MIN_BYTES} if self.hardware.simulated else {}
        context = tse.MemoryBudget(**settings) if budget else contextlib.nullcontext()
        with (
            self.hardware.h100(self.link),
            self._card(capacity),
            contextlib.suppress(torch.OutOfMemoryError),
        ):
            return self._train(context)
        return None

    def _train(self, context):
        torch.manual_seed(self.seed)
        trained = [each for each in self.stack.model.parameters() if each.requires_grad]
        optimizer = OPTIMIZERS[self.optimizer](trained, lr=1e-3, foreach=False)
        began = self.hardware.finished_at()
        for index, length in enumerate(self.lengths, 1):
            with context:
                loss = self.stack.loss(self.stack.tokens(length=length))
            loss.backward()
            if index % self.accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
        return Outcome(
            self.hardware.finished_at() - began,
            torch.accelerator.max_memory_allocated(),
            torch.accelerator.max_memory_reserved(),
            [each.detach().cpu().view(torch.uint8) for each in trained],
        )

    def _card(self, nbytes):
        if not nbytes:
            return contextlib.nullcontext()
        if self.hardware.simulated:
            return sim_device.capacity(nbytes)
        return memory_fraction(self.hardware.device, nbytes)


class Row(NamedTuple):
    checkpointing: bool
    way: float
    slowdown: float | None  # Against checkpointing alone. None if the run did not finish.
    problem: str


def random_cards(job, count):
    """Yields whether checkpointing is on, and how far up the range the card is."""
    for _ in range(count):
        yield True, job.choose.random() ** 2  # Small cards are the hard ones.
        yield False, job.choose.uniform(0.25, 1)


def trials(job, cards):
    """Yields a row for the run under a budget on each card."""
    peers = {setting: job.run(checkpointing=setting) for setting in (True, False)}
    low, high = peers[True].allocated_bytes, peers[False].reserved_bytes
    while not job.run(checkpointing=True, capacity=(low := int(low * 1.04))):
        pass
    for setting, way in cards:
        capacity = int(low + way * (high - low))
        found = job.run(checkpointing=setting, budget=True, capacity=capacity)
        slowdown = found and found.seconds / peers[True].seconds
        if found is None:
            excused = setting and job.run(checkpointing=True, capacity=capacity) is None
            problem = "" if excused else "out of memory"
        elif not all(map(torch.equal, found.weights, peers[setting].weights)):
            problem = "the weights differ"
        elif races := job.hardware.take_race_reports():
            problem = "; ".join(races[:3])
        elif setting and job.hardware.simulated and slowdown > MAX_SLOWDOWN:
            # A real card's times drift by more than that. Where checkpointing alone fails, any
            # time is a gain.
            excused = job.run(checkpointing=True, capacity=capacity) is None
            problem = "" if excused else "slower than checkpointing"
        else:
            problem = ""
        yield Row(setting, way, slowdown, problem)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 34], metavar=("FIRST", "END"))
    cards = parser.add_mutually_exclusive_group()
    cards.add_argument("--cards", type=positive, default=3, help="for each seed")
    cards.add_argument("--ways", nargs="+", type=float, default=[], help="0 is the smallest card")
    parser.add_argument("--padded", action="store_true", help="every batch has the longest length")
    parser.add_argument("--accumulation", type=positive, help="default: 1 or 2")
    options = parser.parse_args()

    make_deterministic()
    warnings.filterwarnings("ignore", "MemoryBudget could not keep")

    hardware, count, problems = Hardware(options.sim_device), 0, []
    print(f"{hardware}. Times are against checkpointing alone.\n")
    print_heading("Seed", "Job", "Checkpointing", "Way", "Time", "Problem")
    for seed in range(*options.seeds):
        job = Job(hardware, seed, padded=options.padded, accumulation=options.accumulation)
        given = [(True, way) for way in options.ways]
        for row in trials(job, given or random_cards(job, options.cards)):
            time = "out of memory" if row.slowdown is None else f"{row.slowdown:.3f}x"
            setting = "on" if row.checkpointing else "off"
            print_row(str(seed), str(job), setting, f"{row.way:.2f}", time, row.problem)
            count += 1
            problems += [f"Seed {seed}: {row.problem}"] * bool(row.problem)
        del job
    print(f"\n{len(problems)} of {count} runs had a problem.")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
