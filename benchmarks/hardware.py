"""What the accelerator benchmarks share: the device that they run on, and TRL's offloader."""

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "test"))

import sim_device
from sim_device import llama
from torch_storage_ext._torch.allocator import add_allocator_option


class Hardware:
    """The machine's accelerator, or the simulated one if it has none or `simulate` is set."""

    def __init__(self, simulate=False):
        self.simulated = simulate or not torch.accelerator.is_available()
        if self.simulated:
            sim_device.load()
        self.device = torch.accelerator.current_accelerator()

    def __str__(self):
        if self.simulated:
            name = "The SIMULATED device (these are not GPU figures)"
        else:
            name = torch.get_device_module(self.device).get_device_name()
        return f"{name}, torch {torch.__version__}"

    def h100(self, link_gb_per_second=50):
        """A block in which the simulated device is an H100 in miniature. A real one is itself."""
        return llama.h100(link_gb_per_second) if self.simulated else contextlib.nullcontext()

    def finished_at(self):
        """Waits for the device, and returns the time in seconds."""
        torch.accelerator.synchronize()
        return sim_device.now() if self.simulated else time.perf_counter()

    def bytes_to_host(self):
        """The bytes copied to the host so far. Only the simulated device counts them."""
        return sim_device.counters().bytes_to_host if self.simulated else None

    def slow_calls(self):
        """How often the allocator has called the driver, and memory has been pinned, so far."""
        if self.simulated:
            return sim_device.counters().driver_calls + sim_device.counters().pinned_allocations
        stats = torch.accelerator.memory_stats()
        return stats["num_device_alloc"] + stats["num_device_free"]

    def card(self, nbytes):
        """A block in which the device has only so much for this process's tensors."""
        return sim_device.capacity(nbytes) if self.simulated else _ballast(self.device, nbytes)

    def expandable_segments(self, enabled=True):
        """A block in which the user has set that option, or with None has not.

        A real accelerator keeps the last setting.
        """
        if self.simulated:
            return sim_device.expandable_segments(enabled)
        if enabled is not None:
            add_allocator_option(f"expandable_segments:{enabled}")
        return contextlib.nullcontext()

    def take_race_reports(self):
        return sim_device.take_reports() if self.simulated else []


_BALLAST = """
import sys, torch
module = torch.get_device_module(sys.argv[1])
spare = module.mem_get_info()[0] - int(sys.argv[2])
held = torch.empty(spare, dtype=torch.uint8, device=sys.argv[1])
print("ready", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def _ballast(device, nbytes):
    """Another process fills the card. A memory fraction would leave room for libraries."""
    torch.accelerator.empty_cache()
    free_bytes = nbytes - torch.accelerator.memory_reserved()
    command = [sys.executable, "-c", _BALLAST, device.type, str(free_bytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            raise RuntimeError(f"the card could not be cut down to {nbytes:,} bytes")
        yield


def make_deterministic():
    """Otherwise a GPU's attention gives other bits at each run, even in plain training."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False


def has_trl():
    return importlib.util.find_spec("trl") is not None


def trl_offloader(model=None):
    from accelerate import PartialState
    from trl.models.activation_offloading import OffloadActivations

    PartialState()  # TRL's logger needs it.
    offloader = OffloadActivations()
    if model is not None:
        offloader.update_model_params(model)  # TRL's own factory does this too.
    return offloader


def argument_parser(docstring):
    parser = argparse.ArgumentParser(description=docstring.splitlines()[0])
    parser.add_argument(
        "--sim-device", action="store_true", help="simulate, even if there is an accelerator"
    )
    return parser


def print_row(*cells):
    """Prints a row of a Markdown table at once, so that it outlives a later crash."""
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(*cells):
    print_row(*cells)
    print("|" + "---|" * len(cells))


# scripts/device_check.py runs this file to learn which device it is checking.
if __name__ == "__main__":
    simulate = argument_parser("Names the accelerator.").parse_args().sim_device
    if not simulate and not torch.accelerator.is_available():
        sys.exit(f"torch {torch.__version__} finds no accelerator. --sim-device simulates one.")
    print(Hardware(simulate))
