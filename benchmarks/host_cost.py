"""The processor time that offloading costs the host for each saved tensor, on an accelerator.

    python benchmarks/host_cost.py

The host must stay ahead of a GPU, and the simulated device's clock hides this cost. The model is a
chain of small ops that each save one tensor. The modes take turns, and each is charged what it
takes above plain autograd in the same round.
"""

import contextlib
import gc
import statistics
import sys
import time

import torch

import torch_storage_ext as tse
from comparison.arguments import positive
from hardware import (
    Hardware,
    argument_parser,
    has_trl,
    print_heading,
    print_row,
    trl_offloader,
)

OPS = 200
ELEMENTS = 1024
TENSOR_BYTES = 4 * ELEMENTS
WARM_UP_ROUNDS = 3

PLAIN = "Plain autograd"
TRL = "TRL's hooks"
COPIES = "Two bare copies"
OFFLOADED = "`ActivationOffloader`, offloaded and restored"
KEPT = "`ActivationOffloader`, staying within `keep_bytes`"
SMALL = "`ActivationOffloader`, staying below `min_bytes`"


def bare_copies(device):
    """The least that hooks written in Python can do: no stream, no event and no bookkeeping."""

    def pack(tensor):
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return host.copy_(tensor, non_blocking=True)

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda host: host.to(device, non_blocking=True)
    )


def make_modes(device):
    return {
        PLAIN: contextlib.nullcontext(),
        **({TRL: trl_offloader()} if has_trl() else {}),
        COPIES: bare_copies(device),
        OFFLOADED: tse.ActivationOffloader(min_bytes=0),
        KEPT: tse.ActivationOffloader(min_bytes=0, keep_bytes=2 * OPS * TENSOR_BYTES),
        SMALL: tse.ActivationOffloader(min_bytes=2 * TENSOR_BYTES),
    }


def step_seconds(name, context, leaf):
    began = time.process_time()
    with context:
        hidden = leaf + 1
        for _ in range(OPS):
            hidden = hidden.sin()
        loss = hidden.sum()
    if name == OFFLOADED:
        # Without this, the last few tensors would never leave. TRL's offloader also waits here.
        context.synchronize()
    loss.backward()
    torch.accelerator.synchronize()
    return time.process_time() - began


def check_fates(modes, steps):
    """Exits unless each offloader did what its row says."""
    for name, expected in {OFFLOADED: steps * OPS * TENSOR_BYTES, KEPT: 0, SMALL: 0}.items():
        stats = modes[name].stats
        if not stats.bytes_offloaded == stats.bytes_restored == expected:
            sys.exit(f"{name}: {expected} bytes should have left and returned, but:\n{stats!r}")


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=positive, default=60)
    options = parser.parse_args()

    torch.set_num_threads(1)
    hardware = Hardware(options.sim_device)
    leaf = torch.ones(ELEMENTS, device=hardware.device, requires_grad=True)
    modes = make_modes(hardware.device)
    gc.freeze()  # A collection that walks all of torch would land on whichever mode is running.
    rounds = [
        {name: step_seconds(name, context, leaf) for name, context in modes.items()}
        for _ in range(WARM_UP_ROUNDS + options.rounds)
    ]
    check_fates(modes, len(rounds))
    del rounds[:WARM_UP_ROUNDS]
    costs = {
        name: statistics.median(times[name] - times[PLAIN] for times in rounds) / OPS
        for name in modes
        if name != PLAIN
    }

    plain = statistics.median(times[PLAIN] for times in rounds) / OPS
    print(f"{hardware}. Plain autograd takes {plain * 1e6:.1f} us an op, forward and backward.")
    if TRL not in modes:
        print(f"Left out, as trl is not installed: {TRL}.")
    print()
    peer = TRL if TRL in modes else COPIES
    print_heading("Mode", "Microseconds a tensor", f"Ratio ({peer} = 1)")
    for name, seconds in costs.items():
        print_row(name, f"{seconds * 1e6:.1f}", f"{seconds / costs[peer]:.3f}x")


if __name__ == "__main__":
    main()
