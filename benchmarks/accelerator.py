"""Peak memory against step time on an accelerator, for Llama-3-8B's layers on 2 x 4,096 tokens.

    python benchmarks/accelerator.py [--stacks plain qlora_fused ...]

On a real accelerator the model has its full size. Without one, it is scaled down to run on the
simulated device, with an H100's rates and each of several links to the host.
"""

import contextlib
import functools
import sys
import traceback

import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import torch_storage_ext as tse
from comparison.arguments import positive
from hardware import (
    Hardware,
    argument_parser,
    has_trl,
    make_deterministic,
    print_heading,
    print_row,
    trl_offloader,
)
from sim_device import stacks
from stack_bench import OTHER_GRADIENTS, StackBench
from torch_storage_ext.offload._machine import available_host_bytes

MIB, GIB = 2**20, 2**30
STEPS = 5

# What selective checkpointing keeps: matrix products, and attention on any device.
aten = torch.ops.aten
EXPENSIVE_OPS = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_fused_attention_overrideable.default,
]

# The budgets to measure at each speed of the link to the host, in GB/s. Each is a limit, as a share
# of plain training's peak, whether checkpointing is on, and whether the budget may offload.
BUDGETS = {
    12: [(0.16, True, True), (0.16, False, True)],
    50: [
        (1.15, True, True),
        (0.35, True, True),
        (0.13, True, True),
        (0, True, True),
        (0.56, False, False),
        (0.35, False, True),
        (0.12, False, True),
    ],
    300: [(0.12, False, True)],
}


def nothing(bench):
    return contextlib.nullcontext()


def save_on_cpu(bench):
    return torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=bench.tokens.device.type)


def trl(bench):
    return trl_offloader(bench.stack.model)


def offloader(bench):
    return tse.ActivationOffloader(**bench.settings)


def budget(bench, share, offload):
    return bench.budget(share * bench.plain.peak_bytes, offload=offload)


ON, OFF = {"checkpointing": True}, {"checkpointing": False}
SELECTIVE = {
    **ON,
    "context_fn": functools.partial(create_selective_checkpoint_contexts, EXPENSIVE_OPS),
}
# Each mode has a name, the context in which the forward pass runs, and its kind of checkpointing.
# Those that pin the most host memory come last, so that running out of it loses the fewest rows.
MODES = {
    "checkpointing": ("Checkpointing", nothing, ON),
    "selective": ("Selective checkpointing", nothing, SELECTIVE),
    "every_n_layers": ("transformers' `every_n_layers=2`", nothing, {**ON, "every_n_layers": 2}),
    "offload=True": ("transformers' `offload=True`", nothing, {**ON, "offload": True}),
    "checkpointing+trl": ("Checkpointing with TRL's offloader", trl, ON),
    "budget": ("`MemoryBudget`", budget, ON),
    "offloader": ("`ActivationOffloader`", offloader, OFF),
    "trl": ("TRL's offloader", trl, OFF),
    "save_on_cpu": ("`save_on_cpu`", save_on_cpu, OFF),
}


def rows(modes, link):
    """Yields each row's name, limit, maker of its context, and kind of checkpointing."""
    for name, make_context, kind in map(MODES.get, modes):
        if make_context is not budget:
            yield name, "", make_context, kind
            continue
        for share, checkpointing, offload in BUDGETS.get(link, BUDGETS[50]):
            label = name + ", checkpointing off" * (not checkpointing)
            label += ", `offload=False`" * (not offload)
            limited = functools.partial(budget, share=share, offload=offload)
            yield label, f"{share:.2f}x", limited, ON if checkpointing else OFF


def print_table(bench, modes, link=None):
    """Measures and prints every mode, even after one has failed. Returns what went wrong."""
    problems, plain = [], bench.plain
    print_heading("Mode", "Limit", "Peak", "Step", "Offloaded MiB", "Recomputed MiB", "Gradients")
    for name, limit, make_context, kind in rows(modes, link):
        try:
            run = bench.measure(make_context(bench), steps=STEPS, **kind)
        except Exception as error:
            print_row(name, limit, "", "", "", "", f"FAILED: {type(error).__name__}")
            problems.append(f"{name}: {traceback.format_exc()}")
            continue
        print_row(
            name,
            limit,
            f"{run.peak_bytes / plain.peak_bytes:.3f}x",
            f"{run.seconds / plain.seconds:.3f}x",
            f"{run.offloaded_bytes / MIB:,.1f}",
            f"{run.recomputed_bytes / MIB:,.1f}",
            "; ".join(run.problems) or "identical",
        )
        # torch's hook brings every tensor back contiguous, and some kernels then round otherwise.
        excused = [OTHER_GRADIENTS] * (make_context is save_on_cpu)
        problems += [f"{name}: {problem}" for problem in run.problems if problem not in excused]
    return problems


def layers_that_fit():
    """How many full-size layers the device and the host hold, with room for fragmentation."""
    device_free_bytes, _ = torch.accelerator.get_memory_info()
    # Weights, gradients and two copies of those take 1.6 GiB, and activations 1.7 GiB.
    on_device = (device_free_bytes - 4 * GIB) / (3.7 * GIB)
    # Offloaders pin those activations, rounded up, and torch keeps what an earlier mode pinned.
    on_host = available_host_bytes() / (8 * GIB)
    return max(1, int(min(on_device, on_host, 16)))


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument(
        "--links", nargs="+", type=positive, default=list(BUDGETS), help="simulated, in GB/s"
    )
    parser.add_argument("--stacks", nargs="+", choices=stacks.STACKS, default=["plain"])
    parser.add_argument("--layers", type=positive, help="default: 16, or as many as fit")
    options = parser.parse_args()

    make_deterministic()
    hardware, problems = Hardware(options.sim_device), []
    layers = options.layers or (16 if hardware.simulated else layers_that_fit())
    print(f"{hardware}, with deterministic algorithms. Layers: {layers}.")
    modes = [mode for mode in options.modes if "trl" not in mode or has_trl()]
    if left_out := [MODES[mode][0] for mode in options.modes if mode not in modes]:
        print(f"Left out, as trl is not installed: {'; '.join(left_out)}.")
    for stack in options.stacks:
        with hardware.h100():
            bench = StackBench(hardware, stack, layers)
        print(
            f"\nThe {stack} stack peaks {bench.plain.peak_bytes / MIB:,.1f} MiB above the weights "
            f"and gradients in plain training, and takes {bench.plain.seconds * 1e3:,.0f} ms."
        )
        problems += [f"Plain training: {problem}" for problem in bench.plain.problems]
        for link in options.links if hardware.simulated else [None]:
            print(f"\nWith a link of {link} GB/s:\n" if link else "", flush=True)
            with hardware.h100(link):
                problems += print_table(bench, modes, link)
        del bench
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
