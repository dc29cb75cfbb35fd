"""Training a model that is larger than the card, with `MemoryBudget.manage`, on the simulated H100.

    python benchmarks/large_model.py [--tables streaming cards state] [--shares 0.2 0.5]

Checkpointing is on, and times are those of the last step. The peer has all weights on the card.

`streaming` leaves room for a share of the frozen weights, beside what the peer needs for the rest.
The floor is the longer of the peer's step and two trips of the weights that cannot stay. `cards`
brings models of full depth from the CPU to a small card, and trains them with AdamW and a chunked
loss under the default limit. `state` trains all weights with fused AdamW, in 2.5 times their size.
"""

import argparse
import contextlib
import functools
import sys
import warnings
from typing import NamedTuple

import torch
import transformers

from comparison.arguments import positive, share
from hardware import Hardware, print_heading, print_row, sim_device
from sim_device import llama, stacks
from sim_device.llama import SCALE
from torch_storage_ext.integrations.transformers import chunked_loss

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672}
PEER_STEPS = 2


def neox(device, layers, scale):
    sizes = llama.sizes(layers, scale)
    del sizes["num_key_value_heads"]
    return llama.from_config(transformers.GPTNeoXConfig(**sizes), device)


def llama_3(device, layers, scale, **widths):
    sizes = llama.sizes(layers, scale, words=128_256)
    sizes.update({name: width // scale for name, width in widths.items()})
    sizes.update(num_attention_heads=sizes["hidden_size"] // 32)
    return llama.from_config(transformers.LlamaConfig(**sizes), device)


# Each has a function that makes its model, the tokens in each of two rows, and the link in GB/s.
STREAMING = {
    "LoRA, 2 x 4,096": (stacks.with_lora, 4096, 50),
    "QLoRA, 2 x 2,048": (stacks.with_qlora, 2048, 50),
    "GPT-NeoX with LoRA, 2 x 4,096": (functools.partial(stacks.with_lora, base=neox), 4096, 50),
    "LoRA, 2 x 512": (stacks.with_lora, 512, 50),
    "LoRA, 2 x 4,096, 12 GB/s": (stacks.with_lora, 4096, 12),
}
# Each has such a function, the depth, and the card in GiB.
CARDS = {
    "Llama-3-8B, bf16 and LoRA": (functools.partial(stacks.with_lora, base=llama_3), 32, 8),
    "Llama-3-70B, QLoRA": (
        functools.partial(stacks.with_qlora, base=functools.partial(llama_3, **LLAMA_70B)),
        80,
        24,
    ),
}


class Run(NamedTuple):
    first_seconds: float
    seconds: float
    update_seconds: float
    peak_bytes: int
    pinned_bytes: int
    weights: list[torch.Tensor]


def train(hardware, make_stack, steps, make_budget=None, *, chunks=False, fused=False):
    """Trains a new model from the same start, which `make_stack` makes on the CPU."""
    sim_device.free_leftovers()
    sim_device.empty_caches()
    sim_device.reset_counters()
    torch.accelerator.reset_peak_memory_stats()
    torch.manual_seed(0)
    stack, budget = make_stack(), make_budget and make_budget()
    stack.set_checkpointing(True)
    model = budget.manage(stack.model, device="sim") if budget else stack.model.to("sim")
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, **({"fused": True} if fused else {"foreach": False}))
    if budget:
        budget.manage(model, optimizer)
    times = []
    for _ in range(steps):
        began = hardware.finished_at()
        with (
            budget or contextlib.nullcontext(),
            chunked_loss(model) if chunks else contextlib.nullcontext(),
        ):
            loss = stack.loss(stack.tokens())
        loss.backward()
        before_update = hardware.finished_at()
        optimizer.step()
        optimizer.zero_grad()
        times.append(hardware.finished_at() - began)
        if len(times) == PEER_STEPS:
            weights = [each.detach().cpu() for each in trained]
    peaks = torch.accelerator.max_memory_allocated(), sim_device.counters().peak_pinned_bytes
    return Run(times[0], times[-1], hardware.finished_at() - before_update, *peaks, weights)


def stack_maker(make_model, layers, batch, tokens):
    """Returns a function that makes the stack, and the bytes of its frozen and trained weights."""

    def make():
        return stacks.Stack(make_model("cpu", layers, SCALE), batch, tokens // SCALE)

    tensors = make().model.state_dict(keep_vars=True).values()
    return make, *(sum(t.nbytes for t in tensors if t.requires_grad == n) for n in (False, True))


def problems_of(hardware, ours, theirs, limit_bytes):
    problems = hardware.take_race_reports()[:3]
    problems += ["the weights differ"] * (not all(map(torch.equal, ours.weights, theirs.weights)))
    return "; ".join(problems + ["over the limit"] * (ours.peak_bytes > limit_bytes))


def gib(nbytes):
    return f"{nbytes * SCALE**2 / 2**30:.1f}"


def streaming(hardware, options):
    print_heading("Job", "Room", "Peak", "Step", "Against the floor", "First step", "Host", "")
    for name, (make_model, tokens, link) in STREAMING.items():
        make, frozen_bytes, _ = stack_maker(make_model, options.layers, 2, tokens)
        with hardware.h100(link):
            theirs = train(hardware, make, PEER_STEPS)
            for room in options.shares:
                away_bytes = int((1 - room) * frozen_bytes)
                limit = theirs.peak_bytes - away_bytes
                ours = train(hardware, make, options.steps, functools.partial(llama.budget, limit))
                floor = max(theirs.seconds, 2 * away_bytes * SCALE**2 / (link * 1e9))
                ratios = (
                    ours.peak_bytes / theirs.peak_bytes,
                    ours.seconds / theirs.seconds,
                    ours.seconds / floor,
                    ours.first_seconds / theirs.seconds,
                    ours.pinned_bytes / frozen_bytes,
                )
                problems = problems_of(hardware, ours, theirs, limit)
                print_row(name, f"{room:g}", *(f"{each:.2f}x" for each in ratios), problems)
                yield problems


def cards(hardware, options):
    columns = "Weights, GiB", "Card", "Peer's peak", "Step, s", "Ratio", "First step, s", "Host"
    print_heading("4,096 tokens", *columns, "")
    for name, (make_model, layers, card_gib) in CARDS.items():
        make, frozen_bytes, _ = stack_maker(make_model, layers, 1, 4096)
        card_bytes = card_gib * 2**30 // SCALE**2
        with hardware.h100():
            theirs = train(hardware, make, PEER_STEPS, chunks=True)
            sim_device.free_leftovers()
            with hardware.card(card_bytes):
                ours = train(hardware, make, options.steps, llama.budget, chunks=True)
        problems = problems_of(hardware, ours, theirs, 0.9 * card_bytes)
        print_row(
            *(name, gib(frozen_bytes), str(card_gib), gib(theirs.peak_bytes)),
            *(f"{ours.seconds:.2f}", f"{ours.seconds / theirs.seconds:.2f}x"),
            f"{ours.first_seconds:.1f}",
            f"{gib(ours.pinned_bytes)}, {ours.pinned_bytes / frozen_bytes:.2f}x",
            problems,
        )
        yield problems


def state(hardware, options):
    print_heading("Peer's peak", "Peak", "Update, against one trip of the state", "Step", "")
    make, _, nbytes = stack_maker(llama.llama, options.layers, 2, 2048)
    with hardware.h100():
        theirs = train(hardware, make, PEER_STEPS, fused=True)
        make_budget = functools.partial(llama.budget, int(2.5 * nbytes))
        ours = train(hardware, make, options.steps, make_budget, fused=True)
    ratios = (
        theirs.peak_bytes / nbytes,
        ours.peak_bytes / nbytes,
        ours.update_seconds / (2 * nbytes * SCALE**2 / 50e9),
        ours.seconds / theirs.seconds,
    )
    problems = problems_of(hardware, ours, theirs, 2.5 * nbytes)
    print_row(*(f"{each:.2f}x" for each in ratios), problems)
    yield problems


TABLES = {each.__name__: each for each in (streaming, cards, state)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    add("--shares", nargs="+", type=share, default=[0.2], help="of the frozen weights")
    add("--layers", type=positive, default=16)
    add("--steps", type=int, choices=range(PEER_STEPS, 100), default=4, metavar="N")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "MemoryBudget could not keep")  # The peak shows that.

    hardware, problems = Hardware(simulate=True), []
    print(hardware)
    with sim_device.expandable_segments():
        for table in options.tables:
            print()
            problems += filter(None, TABLES[table](hardware, options))
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
