"""What the link and the driver cost on this accelerator, beside the simulator's settings.

    python benchmarks/card_costs.py

Each figure is the median of five tries. On the simulated device, it gives those settings back.
"""

import contextlib
import itertools
import statistics

import torch

from hardware import Hardware, argument_parser, print_heading, print_row, sim_device
from sim_device import llama
from torch_storage_ext._torch.allocator import add_allocator_option

PAGE_BYTES = 20 << 20  # Of an expandable segment.
TRIES = 5


def seconds_of(hardware, *actions):
    """They run in turn, and each is timed by itself."""
    tries = []
    for _ in range(TRIES):
        times = [hardware.finished_at()]
        for action in actions:
            action()
            times.append(hardware.finished_at())
        tries.append([after - before for before, after in itertools.pairwise(times)])
    return [statistics.median(each) for each in zip(*tries, strict=True)]


def link_rows(hardware, nbytes):
    def empty(**place):
        return torch.empty(nbytes, dtype=torch.uint8, **place)

    held = []  # Otherwise torch's cache would serve the next try.
    (pinning,) = seconds_of(hardware, lambda: held.append(empty(pin_memory=True)))
    yield (
        "Pinning, s for each GB",
        pinning / nbytes * 1e9,
        sim_device.Costs().pin_seconds_per_byte * 1e9,
    )

    source, target = empty(device=hardware.device), empty(device=hardware.device)
    side = torch.Stream()

    def send():
        held[0].copy_(source, non_blocking=True)

    def fetch():
        with side:
            target.copy_(held[1], non_blocking=True)

    times = seconds_of(hardware, send, fetch, lambda: (send(), fetch()))
    setting = llama.h100_rates(scale=1).link_bytes_per_second / 1e9
    for way, seconds in zip(("out", "in", "each way, both at once"), times, strict=True):
        yield f"The link {way}, GB/s", nbytes / seconds / 1e9, setting


def driver_rows(hardware, pages):
    def take_and_give_back():
        def take():
            torch.empty(pages * PAGE_BYTES, dtype=torch.uint8, device=hardware.device)

        torch.accelerator.empty_cache()
        return seconds_of(hardware, take, torch.accelerator.empty_cache)

    costs = sim_device.Costs()
    add_allocator_option("expandable_segments:False")
    for verb, seconds in zip(("Reserving", "Releasing"), take_and_give_back(), strict=True):
        yield (
            f"{verb} a segment of {pages * 20} MiB, ms",
            seconds * 1e3,
            costs.segment_seconds * 1e3,
        )
    add_allocator_option("expandable_segments:True")
    for verb, seconds in zip(("Mapping", "Unmapping"), take_and_give_back(), strict=True):
        yield f"{verb} a page of 20 MiB, ms", seconds / pages * 1e3, costs.page_seconds * 1e3


def main():
    hardware = Hardware(argument_parser(__doc__).parse_args().sim_device)
    print(f"{hardware}.\n")
    print_heading("Cost", "Here", "The simulator's setting")
    with llama.h100(scale=1) if hardware.simulated else contextlib.nullcontext():
        for rows in (
            link_rows(hardware, 16 << (20 if hardware.simulated else 24)),
            driver_rows(hardware, 10),
        ):
            for name, measured, setting in rows:
                print_row(name, f"{measured:.3g}", f"{setting:.3g}")


if __name__ == "__main__":
    main()
