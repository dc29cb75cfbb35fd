"""Peak memory against step time on an accelerator, for Llama-3-8B's layers on 2 x 4,096 tokens.

    python benchmarks/accelerator.py

On a real accelerator the model has its full size. Without one, it is scaled down to run on the
simulated device, with an H100's rates and each of several links to the host.
"""

import contextlib
import functools
import gc
import os
import sys
import traceback
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_storage_ext as tse
from comparison.arguments import positive
from hardware import (
    Hardware,
    argument_parser,
    has_trl,
    print_heading,
    print_row,
    sim_device,
    trl_offloader,
)
from sim_device import llama
from torch_storage_ext.offload._machine import available_host_bytes

MIB, GIB = 2**20, 2**30
STEPS = 4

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
# of plain training's peak, and whether the budget may offload.
BUDGETS = {
    12: [(0.16, True)],
    50: [(1.15, True), (0.56, False), (0.35, True), (0.12, True)],
    300: [(0.12, True)],
}


def checkpointing(bench, **options):
    for layer in bench.model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, **options)
    return contextlib.nullcontext()


def selective_checkpointing(bench):
    contexts = functools.partial(create_selective_checkpoint_contexts, EXPENSIVE_OPS)
    return checkpointing(bench, context_fn=contexts)


def save_on_cpu(bench):
    return torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=bench.tokens.device.type)


def trl(bench):
    return trl_offloader(bench.model)


def checkpointing_with_trl(bench):
    checkpointing(bench)
    return trl(bench)


def offloader(bench):
    return tse.ActivationOffloader(**bench.settings)


def budget(bench, share, offload):
    limit_bytes = bench.resident_bytes + int(share * bench.plain.peak_bytes)
    return tse.MemoryBudget(limit_bytes, offload=offload, **bench.settings)


# Each mode prepares the model, and returns the context in which the forward pass runs. Those that
# pin the most host memory come last, so that running out of it loses the fewest rows.
MODES = {
    "checkpointing": ("Checkpointing", checkpointing),
    "selective": ("Selective checkpointing", selective_checkpointing),
    "checkpointing+trl": ("Checkpointing with TRL's offloader", checkpointing_with_trl),
    "budget": ("`MemoryBudget`", budget),
    "offloader": ("`ActivationOffloader`", offloader),
    "trl": ("TRL's offloader", trl),
    "save_on_cpu": ("`save_on_cpu`", save_on_cpu),
}


class Result(NamedTuple):
    """The highest peak of all steps, and the last step's time and bytes (None if unknown)."""

    peak_bytes: int
    step_seconds: float
    offloaded_bytes: int | None
    recomputed_bytes: int | None
    identical: bool


class Bench:
    """One model and batch, which every mode trains in turn."""

    def __init__(self, hardware, layers):
        self.hardware = hardware
        scale = llama.SCALE if hardware.simulated else 1
        self.settings = {"min_bytes": llama.MIN_BYTES} if hardware.simulated else {}
        torch.manual_seed(0)
        self.model = llama.llama(hardware.device, layers, scale)
        self.tokens = llama.llama_tokens(hardware.device, scale=scale)
        # This step makes the gradients and the libraries' workspaces, which stay from now on.
        llama.llama_loss(self.model, self.tokens).backward()
        self.expected = [parameter.grad.clone() for parameter in self.model.parameters()]
        gc.collect()
        self.resident_bytes = torch.accelerator.memory_allocated()
        self.plain = self.measure(lambda bench: contextlib.nullcontext())

    def measure(self, mode):
        gc.collect()  # What the previous mode left would count in this one's peak.
        try:
            context = mode(self)
            steps = [self._step(context) for _ in range(STEPS)]
        finally:
            for layer in self.model.model.layers:
                vars(layer).pop("forward", None)  # Ends checkpointing.
        return steps[-1]._replace(
            peak_bytes=max(step.peak_bytes for step in steps),
            identical=all(step.identical for step in steps),
        )

    def _step(self, context):
        self.model.zero_grad(set_to_none=False)
        torch.accelerator.reset_peak_memory_stats()
        before, began = self._totals(context), self.hardware.finished_at()
        with context:
            loss = llama.llama_loss(self.model, self.tokens)
        loss.backward()
        seconds = self.hardware.finished_at() - began
        peak_bytes = torch.accelerator.max_memory_allocated() - self.resident_bytes
        moved = [
            None if new is None else new - old
            for old, new in zip(before, self._totals(context), strict=True)
        ]
        identical = all(
            torch.equal(parameter.grad.view(torch.int16), expected.view(torch.int16))
            for parameter, expected in zip(self.model.parameters(), self.expected, strict=True)
        )
        return Result(peak_bytes, seconds, *moved, identical)

    def _totals(self, context):
        """The bytes that have been offloaded and recomputed so far."""
        if hasattr(context, "stats"):
            return context.stats.bytes_offloaded, context.stats.bytes_recomputed
        return self.hardware.bytes_to_host(), None


def rows(modes, link):
    """Yields each row's name, limit and mode."""
    for name, mode in map(MODES.get, modes):
        if mode is not budget:
            yield name, "", mode
            continue
        for share, offload in BUDGETS.get(link, BUDGETS[50]):
            limited = functools.partial(budget, share=share, offload=offload)
            yield name if offload else f"{name}, `offload=False`", f"{share:.2f}x", limited


def print_result(name, limit, result, plain):
    moved = (result.offloaded_bytes, result.recomputed_bytes)
    print_row(
        name,
        limit,
        f"{result.peak_bytes / plain.peak_bytes:.3f}x",
        f"{result.step_seconds / plain.step_seconds:.3f}x",
        *("" if nbytes is None else f"{nbytes / MIB:,.1f}" for nbytes in moved),
        "identical" if result.identical else "DIFFERENT",
    )


def print_table(bench, modes, link=None):
    """Measures and prints every mode, even after one has failed. Returns what went wrong."""
    problems = []
    print_heading("Mode", "Limit", "Peak", "Step", "Offloaded MiB", "Recomputed MiB", "Gradients")
    for name, limit, mode in rows(modes, link):
        try:
            result = bench.measure(mode)
        except Exception as error:
            print_row(name, limit, "", "", "", "", f"FAILED: {type(error).__name__}")
            problems.append(f"{name}: {traceback.format_exc()}")
        else:
            print_result(name, limit, result, bench.plain)
            if not result.identical:
                problems.append(f"{name}: the gradients differ from plain training's")
        problems += [f"{name}: {report}" for report in bench.hardware.take_race_reports()[:3]]
    return problems


def layers_that_fit():
    """How many full-size layers the device and the host hold, with room for fragmentation."""
    device_free_bytes, _ = torch.accelerator.get_memory_info()
    # Weights, gradients and the expected gradients take 1.2 GiB, and activations 1.7 GiB.
    on_device = (device_free_bytes - 4 * GIB) / (3.3 * GIB)
    # Offloaders pin those activations, rounded up, and torch keeps what an earlier mode pinned.
    on_host = available_host_bytes() / (7 * GIB)
    return max(1, int(min(on_device, on_host, 32)))


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument(
        "--links", nargs="+", type=positive, default=list(BUDGETS), help="simulated, in GB/s"
    )
    parser.add_argument("--layers", type=positive, help="default: 16 simulated, or all that fit")
    options = parser.parse_args()

    # Otherwise a GPU's attention gives other bits at each run, even in plain training.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False

    hardware = Hardware(options.sim_device)
    layers = options.layers or (16 if hardware.simulated else layers_that_fit())
    with sim_device.rates(llama.h100_rates()) if hardware.simulated else contextlib.nullcontext():
        bench = Bench(hardware, layers)
    print(f"{hardware}, with deterministic algorithms. Layers: {layers}.")
    print(
        f"Plain training peaks {bench.plain.peak_bytes / MIB:,.1f} MiB above the weights and "
        f"gradients, and its step takes {bench.plain.step_seconds * 1e3:,.0f} ms.",
        flush=True,
    )
    problems = [] if bench.plain.identical else ["Plain training's gradients vary between steps."]

    modes = [mode for mode in options.modes if "trl" not in mode or has_trl()]
    if left_out := [MODES[mode][0] for mode in options.modes if mode not in modes]:
        print(f"Left out, as trl is not installed: {'; '.join(left_out)}.")
    if hardware.simulated:
        for link in options.links:
            print(f"\nWith a link of {link} GB/s:\n")
            with sim_device.rates(llama.h100_rates(link)):
                problems += print_table(bench, modes, link)
    else:
        print()
        problems += print_table(bench, modes)
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
