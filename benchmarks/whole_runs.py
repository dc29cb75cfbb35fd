"""Random training runs on cards that are too small for plain training.

    python benchmarks/whole_runs.py [--seeds 0 20] [--cards 3 | --ways 0.1 0.5] [--refuse]

Each seed draws a stack, its depth, lengths, accumulation, optimizer and link. Each card has a
random capacity between checkpointing's need, found to within 4%, and what plain training reserves.
It trains for twelve steps under `MemoryBudget()`, with checkpointing on. The peer is checkpointing
alone, with expandable segments, on the same card. With `--refuse`, neither may have those. A real
accelerator is made small with ballast.

"Later" is the time of the last six steps against the peer's. "Lost" is what the first six lose, in
steps of the peer, and "Ahead" is after how many steps the run would have made that up. The last
update is then repeated, and "Calls" counts its calls to the driver and its requests to pin memory.
"""

import contextlib
import functools
import math
import random
import statistics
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
STEPS, FIRST_STEPS = 12, 6
MAX_SLOWDOWN = 1.01


class Outcome(NamedTuple):
    first_seconds: float
    later_seconds: float
    steady_calls: int
    allocated_bytes: int
    reserved_bytes: int
    weights: list[torch.Tensor]


class Job:
    """The training that one seed draws. It can be run many times, from the same start."""

    def __init__(self, hardware, seed, *, expandable=True, padded=False, accumulation=None):
        self.hardware, self.seed, self.choose = hardware, seed, random.Random(seed)
        self.expandable = expandable
        choose, scale = self.choose, llama.SCALE if hardware.simulated else 1
        self.name, self.optimizer = choose.choice(STACKS), choose.choice(list(OPTIMIZERS))
        self.layers, self.link = choose.randint(3, 6), choose.choice(LINKS)
        self.accumulation = choose.choice([accumulation] if accumulation else [1, 1, 2])
        torch.manual_seed(seed)
        with self.hardware.h100(self.link):
            self.stack = stacks.STACKS[self.name](hardware.device, self.layers, scale)
        self.start = {name: each.cpu() for name, each in self.stack.model.state_dict().items()}
        longest = min(self.stack.length * 3 // 2, 16_384 // scale)
        self.lengths = [choose.randint(longest // 3, longest) for _ in range(STEPS)]
        if padded:
            self.lengths = [max(self.lengths)] * STEPS

    def __str__(self):
        link = f", {self.link} GB/s" * self.hardware.simulated
        return f"{self.name}, {self.layers} layers, {self.optimizer} x{self.accumulation}{link}"

    def run(self, *, checkpointing=True, budget=False, capacity=None, lengths=None):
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
            # A budget is left to turn them on by itself.
            self.hardware.expandable_segments(
                None if budget and self.expandable else self.expandable
            ),
            self.hardware.card(capacity) if capacity else contextlib.nullcontext(),
            contextlib.suppress(torch.OutOfMemoryError),
        ):
            return self._train(context, lengths or self.lengths)
        return None

    def _train(self, context, lengths):
        torch.manual_seed(self.seed)
        trained = [each for each in self.stack.model.parameters() if each.requires_grad]
        optimizer = OPTIMIZERS[self.optimizer](trained, lr=1e-3, foreach=False)

        def timed(indices):
            began = self.hardware.finished_at()
            for index in indices:
                with context:
                    loss = self.stack.loss(self.stack.tokens(length=lengths[index]))
                loss.backward()
                if (index + 1) % self.accumulation == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            return self.hardware.finished_at() - began

        steps = range(len(lengths))
        seconds = timed(steps[:FIRST_STEPS]), timed(steps[FIRST_STEPS:])
        calls = self.hardware.slow_calls()
        timed(steps[FIRST_STEPS:][-self.accumulation :])
        return Outcome(
            *seconds,
            self.hardware.slow_calls() - calls,
            torch.accelerator.max_memory_allocated(),
            torch.accelerator.max_memory_reserved(),
            [each.detach().cpu().view(torch.uint8) for each in trained],
        )


class Row(NamedTuple):
    way: float
    problem: str
    later: float = math.nan
    lost_steps: float = math.nan
    steady_calls: int = 0
    reserved_share: float = math.nan
    peers_reserved_share: float = math.nan

    @property
    def steps_until_ahead(self):
        if self.lost_steps <= 0:
            return 0
        return FIRST_STEPS + self.lost_steps / (1 - self.later) if self.later < 1 else math.inf


def trials(job, ways):
    """Yields a row for the run under a budget on each card."""
    peer = job.run()
    longest = [max(job.lengths)] * (job.accumulation + 1)
    high = job.run(checkpointing=False, lengths=longest).reserved_bytes
    low = int(peer.allocated_bytes * 1.04)
    while low < peer.reserved_bytes and not job.run(capacity=low):
        low = int(low * 1.04)
    for way in ways:
        capacity = int(low + way * (high - low))
        found = job.run(budget=True, capacity=capacity)
        theirs = peer if peer.reserved_bytes <= capacity else job.run(capacity=capacity)
        if found is None or theirs is None:
            yield Row(way, "out of memory" * bool(theirs))
            continue
        later = found.later_seconds / theirs.later_seconds
        problems = job.hardware.take_race_reports()[:3]
        if not all(map(torch.equal, found.weights, peer.weights)):
            problems.append("the weights differ")
        # A real card's times drift by more than that.
        if job.hardware.simulated and job.expandable and later > MAX_SLOWDOWN:
            problems.append("slower than checkpointing")
        step_seconds = theirs.later_seconds / (STEPS - FIRST_STEPS)
        yield Row(
            way,
            "; ".join(problems),
            later,
            (found.first_seconds - theirs.first_seconds) / step_seconds,
            found.steady_calls,
            found.reserved_bytes / capacity,
            theirs.reserved_bytes / capacity,
        )


def print_summary(rows):
    done = [row for row in rows if not math.isnan(row.later)]
    print(f"\n{len(done)} of {len(rows)} runs finished.")
    if not done:
        return
    for name, values in {
        "Later steps, against the peer": [row.later for row in done],
        "Steps lost at first": [row.lost_steps for row in done],
        "Steps until ahead": [row.steps_until_ahead for row in done],
    }.items():
        print(f"{name}: median {statistics.median(values):.3f}, worst {max(values):.3f}.")
    print(f"A steady update made a slow call in {sum(row.steady_calls > 0 for row in done)} runs.")
    could = [row for row in done if row.peers_reserved_share <= 0.95]
    over = sum(row.reserved_share > 0.95 for row in could)
    print(f"{over} of the {len(could)} runs whose peer left 5% of the card free did not.")


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 20], metavar=("FIRST", "END"))
    cards = parser.add_mutually_exclusive_group()
    cards.add_argument("--cards", type=positive, default=3, help="for each seed")
    cards.add_argument("--ways", nargs="+", type=float, default=[], help="0 is the smallest card")
    parser.add_argument("--refuse", action="store_true", help="no expandable segments")
    parser.add_argument("--padded", action="store_true", help="every batch has the longest length")
    parser.add_argument("--accumulation", type=positive, help="default: 1 or 2")
    options = parser.parse_args()

    make_deterministic()
    warnings.filterwarnings("ignore", "MemoryBudget could not keep")

    hardware, rows, problems = Hardware(options.sim_device), [], []
    print(f"{hardware}.\n")
    print_heading("Seed", "Job", "Way", "Later", "Lost", "Ahead", "Calls", "Reserved", "Peer's", "")
    least = 0.25 if options.refuse else 0.1
    for seed in range(*options.seeds):
        job = Job(
            hardware,
            seed,
            expandable=not options.refuse,
            padded=options.padded,
            accumulation=options.accumulation,
        )
        # Small cards are the hard ones.
        ways = [least + (1 - least) * job.choose.random() ** 2 for _ in range(options.cards)]
        for row in trials(job, options.ways or ways):
            print_row(
                *(str(seed), str(job), f"{row.way:.2f}", f"{row.later:.3f}x"),
                *(f"{row.lost_steps:.1f}", f"{row.steps_until_ahead:.0f}", str(row.steady_calls)),
                *(f"{row.reserved_share:.1%}", f"{row.peers_reserved_share:.1%}", row.problem),
            )
            rows.append(row)
            problems += [f"Seed {seed}: {row.problem}"] * bool(row.problem)
        del job
    print_summary(rows)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
