"""The longest context of Llama-3.1-8B, with QLoRA and fused kernels, on simulated cards.

    python benchmarks/longest_context.py [--cards 12 24 80] [--layers 4]

All modes have checkpointing and a chunked loss, and take two steps with AdamW. The peer offloads
each layer's input with `save_on_cpu`. So in none does the peak depend on the depth, and only a
few layers run. The others' weights, gradients and optimizer state take their room on the card.
Lengths are found to within 3%. Fragmentation can fail a shorter length and pass a longer one, so a
length counts only if several shorter ones fit too. Times are those of the second step, for the
layers that run.
"""

import argparse
import contextlib
import functools
import warnings

import torch

import torch_storage_ext as tse
from comparison.arguments import positive
from hardware import Hardware, print_heading, print_row, sim_device
from sim_device import llama, stacks
from torch_storage_ext.integrations._loss.block import chunking
from torch_storage_ext.integrations.transformers import chunked_loss

# Contexts this long need a smaller miniature than the other benchmarks use.
SCALE = 64
DEPTH = 32
PEER_CHUNK_TOKENS = 1024
RESOLUTION = 1.03
SHORTER = [0.8, 0.85, 0.9, 0.95]


def peer(model):
    hooks = torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="sim")
    return hooks, lambda: chunking(model, PEER_CHUNK_TOKENS // SCALE)


def budget(model, limit):
    return tse.MemoryBudget(limit, min_bytes=(64 << 10) // SCALE), lambda: chunked_loss(model)


MODES = {
    "Checkpointing with `save_on_cpu`": peer,
    "`MemoryBudget()`": functools.partial(budget, limit=None),
    '`MemoryBudget("85%")`': functools.partial(budget, limit="85%"),
}


def seconds_per_token(hardware, stack, mode, length):
    """None if the card is too small."""
    stack.model.zero_grad()
    sim_device.free_leftovers()
    hooks, chunks = mode(stack.model)
    trained = [each for each in stack.model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, foreach=False)
    with contextlib.suppress(torch.OutOfMemoryError):
        for _ in range(2):
            began = hardware.finished_at()
            with hooks, chunks():
                loss = stack.loss(stack.tokens(length=length))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return (hardware.finished_at() - began) / (length * SCALE)
    return None


def longest(measure, guess, fails=None):
    """The greatest length that `measure` finishes, and what it gave."""
    fits, length = (0, None), guess
    while fails is None or fails > RESOLUTION * fits[0] + 1:
        if (seconds := measure(length)) is None:
            fails = length
        else:
            fits = length, seconds
        length = length * 5 // 4 if fails is None else (fits[0] + fails) // 2
    for length in (int(share * fits[0]) for share in SHORTER):
        if length and measure(length) is None:
            return longest(measure, length * 9 // 10, fails=length)
    return fits


@contextlib.contextmanager
def full_size_model(layers):
    """Yields a stack with that many layers, beside a tensor that takes the room of the others."""
    with llama.h100(scale=SCALE):
        torch.manual_seed(0)
        stack = stacks.llama_8b_with_qlora("sim", layers, SCALE)
        stack.set_checkpointing(True)
        _ballast = absent_layers(stack, DEPTH - layers)
        yield stack


def absent_layers(stack, count):
    """A tensor as large as that many layers. A trainable weight has a gradient and two moments."""
    layer = stack.model.get_base_model().model.layers[0]
    tensors = [*layer.parameters(), *layer.buffers()]
    nbytes = sum(each.nbytes * (4 if each.requires_grad else 1) for each in tensors)
    return torch.empty(count * nbytes, dtype=torch.uint8, device=stack.model.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cards", nargs="+", type=positive, default=[12, 24, 80], help="in GiB")
    parser.add_argument("--layers", type=int, choices=range(1, DEPTH + 1), default=4, metavar="N")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "MemoryBudget could not keep|A new MemoryBudget")

    hardware = Hardware(simulate=True)
    with full_size_model(options.layers) as stack:
        resident_gib = torch.accelerator.memory_allocated() * SCALE**2 / 2**30
        print(f"{hardware}. Weights and state take {resident_gib:.1f} GiB.\n")
        print_heading("Card", "Mode", "Tokens", "Ratio", "µs a token", "At the peer's length")
        for card in options.cards:
            with sim_device.capacity(card * 2**30 // SCALE**2):
                guess, theirs = max(int(35 * (card - resident_gib)), 8), None
                for name, mode in MODES.items():
                    measure = functools.partial(seconds_per_token, hardware, stack, mode)
                    length, seconds = longest(measure, theirs * 5 // 4 if theirs else guess)
                    if not length:
                        parser.error(f"the model does not fit on a card of {card} GiB")
                    times = seconds, measure(theirs) if theirs else seconds
                    theirs = theirs or length
                    print_row(
                        f"{card} GiB",
                        name,
                        f"{length * SCALE:,}",
                        f"{length / theirs:.2f}x",
                        *(f"{each * 1e6:.0f}" if each else "out of memory" for each in times),
                    )


if __name__ == "__main__":
    main()
