"""The longest context of Llama-3.1-8B, with QLoRA and fused kernels, on simulated cards.

    python benchmarks/longest_context.py [--cards 12 24 80] [--layers 2] [--options mlp weights]

Both modes have checkpointing, expandable segments and a chunked loss, and train with AdamW. The
peer offloads each layer's input with `save_on_cpu`. So in neither does the peak depend on the
depth, and only a few layers run. The others' weights, gradients and optimizer state take their room
on the card. The budget has its default limit, and by default `chunked_mlp` and `manage` too.

Lengths are found to within 3%, with two steps. Fragmentation can fail a shorter length and pass a
longer one, so a length counts only if several shorter ones fit too. Times are those of a fifth
step, for the layers that run. So is the pinned host memory, but for the last column, which adds the
other layers' inputs.
"""

import argparse
import contextlib
import functools
import warnings
from typing import NamedTuple

import torch

import torch_storage_ext as tse
from comparison.arguments import positive
from hardware import Hardware, print_heading, print_row, sim_device
from sim_device import llama, stacks
from torch_storage_ext.integrations._loss.block import chunking
from torch_storage_ext.integrations.transformers import chunked_loss, chunked_mlp

# Contexts this long need a smaller miniature than the other benchmarks use.
SCALE = 64
DEPTH = 32
PEER_CHUNK_TOKENS = 1024
RESOLUTION = 1.03
SHORTER = [0.8, 0.9]
TIMED_STEP = 5


class Run(NamedTuple):
    seconds: float
    host_bytes: int
    full_depth_host_bytes: int


def peer(model, options=()):
    hooks = torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="sim")
    return hooks, lambda: chunking(model, PEER_CHUNK_TOKENS // SCALE)


def budget(model, options=(), *, limit):
    @contextlib.contextmanager
    def chunks():
        with (
            chunked_loss(model),
            chunked_mlp(model) if "mlp" in options else contextlib.nullcontext(),
        ):
            yield

    return tse.MemoryBudget(limit, min_bytes=(64 << 10) // SCALE), chunks


MODES = {
    "Checkpointing with `save_on_cpu`": peer,
    "`MemoryBudget()`": functools.partial(budget, limit=None),
}


def seconds_per_token(hardware, stack, mode, length, options=(), steps=2):
    """None if the card is too small."""
    stack.model.zero_grad()
    sim_device.free_leftovers()
    hooks, chunks = mode(stack.model, options)
    trained = [each for each in stack.model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, foreach=False)
    with contextlib.suppress(torch.OutOfMemoryError):
        if "weights" in options and mode is not peer:
            hooks.manage(stack.model, optimizer)
        for _ in range(steps):
            began = hardware.finished_at()
            with hooks, chunks():
                loss = stack.loss(stack.tokens(length=length))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return (hardware.finished_at() - began) / (length * SCALE)
    return None


def run(hardware, settings, card_gib, mode, length, steps=2):
    """On a new model, since `manage` leaves weights where it has put them. None if it fails."""
    sim_device.free_leftovers()
    sim_device.empty_caches()
    with (
        sim_device.expandable_segments(),
        full_size_model(settings.layers) as stack,
        sim_device.capacity(card_gib * 2**30 // SCALE**2),
    ):
        sim_device.reset_counters()
        seconds = seconds_per_token(hardware, stack, mode, length, settings.options, steps)
        host_bytes = sim_device.counters().peak_pinned_bytes
        input_bytes = length * stack.model.config.hidden_size * stack.model.dtype.itemsize
    return seconds and Run(
        seconds, host_bytes, host_bytes + (DEPTH - settings.layers) * input_bytes
    )


def longest(measure, guess, fails=None):
    """The greatest length that `measure` finishes, and what it gave."""
    fits, length = (0, None), guess
    while fails is None or fails > RESOLUTION * fits[0] + 1:
        if (result := measure(length)) is None:
            fails = length
        else:
            fits = length, result
        length = length * 5 // 4 if fails is None else (fits[0] + fails) // 2
    for length in (int(share * fits[0]) for share in SHORTER):
        if length and measure(length) is None:
            return longest(measure, length * 9 // 10, fails=length)
    return fits


@contextlib.contextmanager
def full_size_model(layers):
    """Yields a stack with that many layers, beside tensors that take the room of the others."""
    with llama.h100(scale=SCALE):
        torch.manual_seed(0)
        stack = stacks.llama_8b_with_qlora("sim", layers, SCALE)
        stack.set_checkpointing(True)
        _ballast = add_absent_layers(stack, DEPTH - layers)
        yield stack


def add_absent_layers(stack, count):
    """Their frozen weights become buffers of the model, which `manage` can move.

    Returns a tensor that stands for their trained weights, each with a gradient and two moments.
    """
    layer = stack.model.get_base_model().model.layers[0]
    tensors = [*layer.parameters(), *layer.buffers()]
    room = functools.partial(torch.empty, dtype=torch.uint8, device=stack.model.device)
    frozen_bytes = sum(each.nbytes for each in tensors if not each.requires_grad)
    for number in range(count):
        stack.model.register_buffer(f"absent_layer_{number}", room(frozen_bytes))
    return room(count * 4 * sum(each.nbytes for each in tensors if each.requires_grad))


def in_gib(nbytes):
    return nbytes * SCALE**2 / 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--cards", nargs="+", type=positive, default=[12, 24, 80], help="in GiB")
    add("--layers", type=int, choices=range(1, DEPTH + 1), default=2, metavar="N")
    add("--options", nargs="*", choices=["mlp", "weights"], default=["mlp", "weights"])
    settings = parser.parse_args()
    warnings.filterwarnings("ignore", "MemoryBudget could not keep|A new MemoryBudget")

    hardware = Hardware(simulate=True)
    with full_size_model(settings.layers):
        resident_gib = in_gib(torch.accelerator.memory_allocated())
    print(f"{hardware}. Weights and state take {resident_gib:.1f} GiB.\n")
    columns = "µs a token", "At the peer's length", "Host GiB", f"With {DEPTH} layers"
    print_heading("Card", "Mode", "Tokens", "Ratio", *columns)
    for card in settings.cards:
        guess, theirs = max(int(35 * (card - resident_gib)), 8), None
        for name, mode in MODES.items():
            measure = functools.partial(run, hardware, settings, card, mode)
            length, found = longest(measure, guess)
            if not length:
                parser.error(f"the model does not fit on a card of {card} GiB")
            timed = measure(length, TIMED_STEP)
            runs = timed, measure(theirs, TIMED_STEP) if theirs else timed
            found = timed or found
            theirs = theirs or length
            guess = length * 3 if settings.options else length * 5 // 4
            print_row(
                f"{card} GiB",
                name,
                f"{length * SCALE:,}",
                f"{length / theirs:.2f}x",
                *(f"{each.seconds * 1e6:.0f}" if each else "out of memory" for each in runs),
                f"{in_gib(found.host_bytes):.1f}",
                f"{in_gib(found.full_depth_host_bytes):.1f}",
            )


if __name__ == "__main__":
    main()
