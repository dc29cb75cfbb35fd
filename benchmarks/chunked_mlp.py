"""What `chunked_mlp` saves on one long sequence, against offloaded checkpoints, on the simulator.

    python benchmarks/chunked_mlp.py [--tokens 65536] [--layers 4] [--limits 0.45 0]

The model is that of longest_context.py, and every mode has checkpointing and a chunked loss. A peak
is the highest of three steps, above the weights. Limits are shares of the peer's peak. Times are
those of the third step.
"""

import argparse
import functools
import warnings

import torch

from comparison.arguments import positive
from hardware import Hardware, print_heading, print_row, sim_device
from longest_context import DEPTH, SCALE, budget, full_size_model, in_gib, peer, seconds_per_token


def measure(hardware, settings, options=(), limit_bytes=None):
    """The peak and the time for each token. With no limit, those of the peer."""
    sim_device.free_leftovers()
    with sim_device.expandable_segments(None), full_size_model(settings.layers) as stack:
        weight_bytes, mode = torch.accelerator.memory_allocated(), peer
        if limit_bytes is not None:
            mode = functools.partial(budget, limit=weight_bytes + limit_bytes)
        torch.accelerator.reset_peak_memory_stats()
        length = max(settings.tokens // SCALE, 2)
        seconds = seconds_per_token(hardware, stack, mode, length, options, steps=3)
        if seconds is None:
            raise SystemExit(f"{settings.tokens:,} tokens do not fit on the simulated card")
        return torch.accelerator.max_memory_allocated() - weight_bytes, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--tokens", type=positive, default=65_536)
    add("--layers", type=int, choices=range(1, DEPTH + 1), default=4, metavar="N")
    add("--limits", nargs="+", type=float, default=[0.45, 0], help="shares of the peer's peak")
    settings = parser.parse_args()
    warnings.filterwarnings("ignore", "MemoryBudget could not keep|A new MemoryBudget")

    hardware = Hardware(simulate=True)
    print(f"{hardware}\n")
    print_heading("Mode", "Peak, GiB", "Ratio", "µs a token", "Ratio")
    theirs = measure(hardware, settings)

    def show(name, peak_bytes, seconds):
        peak = f"{in_gib(peak_bytes):.1f}", f"{peak_bytes / theirs[0]:.2f}x"
        print_row(name, *peak, f"{seconds * 1e6:.0f}", f"{seconds / theirs[1]:.2f}x")

    show("Checkpointing with `save_on_cpu`", *theirs)
    for share in settings.limits:
        for options, suffix in (((), ""), (("mlp",), ", with `chunked_mlp`")):
            ours = measure(hardware, settings, options, int(share * theirs[0]))
            show(f"`MemoryBudget` at {share:g}x{suffix}", *ours)


if __name__ == "__main__":
    main()
