"""Helpers for the offloading tests."""

import contextlib
import gc
import inspect
import os
import random
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_storage_ext as tse
from torch_storage_ext import _C

MIB = 2**20


class Plain(contextlib.nullcontext):
    """The oracle: an offloader's interface over plain autograd."""

    def synchronize(self):
        pass

    def paused(self):
        return self


def offloader_for(device, directory, **settings):
    """Offloads everything: the CPU's activations to `directory`, an accelerator's to the host."""
    if device == "cpu" or "host_bytes" in settings:
        settings["directory"] = directory
    return tse.ActivationOffloader(**{"min_bytes": 0, **settings})


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_as_plain(program, offloader):
    """Runs `program(context)` both ways from one seed. Something must really be offloaded."""
    results = []
    for context in (Plain(), offloader):
        torch.manual_seed(0)
        results.append([tensor.detach().cpu() for tensor in program(context)])
    assert results[0], "the program returned nothing to compare"
    assert_identical(results[1], results[0])
    assert offloader.stats.bytes_offloaded > 0


def selective_cache_flag(through_hooks):
    """What a newer torch's selective checkpointing must be told under any saved-tensor hooks."""
    name = "respect_saved_tensors_hooks"
    return {name: through_hooks} if name in inspect.signature(checkpoint).parameters else {}


def mlp(device, layers=3, width=64):
    blocks = [module for _ in range(layers) for module in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*blocks).to(device)


def leaf(device, *shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype).to(device).requires_grad_()


def chain(x, length):
    """Saves `length` activations of x's size, and nothing else."""
    x = x + 1
    for _ in range(length):
        x = x.sin()
    return x.sum()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def pool_live_bytes():
    return _C.block_pool_stats()[1]


def bytes_in_use(device):
    """What the device's allocator has handed out. On the CPU, that is the block pool's share."""
    return pool_live_bytes() if device == "cpu" else torch.accelerator.memory_allocated()


def spill_files(directory, pid="self"):
    """The /proc paths of a process's open files in `directory`."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"{directory}/"):
                found.append(link)
    return found


def disk_bytes(directory):
    return sum(file.stat().st_blocks * 512 for file in spill_files(directory))


@contextlib.contextmanager
def no_cycle_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def count_lost_interrupts(step, times, within_seconds):
    """Repeats `step` and presses Ctrl-C at random moments. It takes over SIGALRM for good."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    choose, lost = random.Random(0), 0
    for _ in range(times):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, choose.uniform(1e-4, within_seconds))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                step()
            for _ in range(10):
                time.sleep(0.001)
            lost += 1
        step()  # An interrupt must not spoil the next step.
    return lost


class Probe(torch.autograd.Function):
    """Passes `x` through, saves the other tensors, and calls `visit` on them in backward."""

    @staticmethod
    def forward(ctx, x, visit, *tensors):
        ctx.visit, ctx.count = visit, len(tensors)
        ctx.save_for_backward(*tensors)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.visit(*ctx.saved_tensors)
        return grad, None, *[None] * ctx.count


def round_trip(offloader, make_tensors, device):
    """What backward sees of the tensors that `make_tensors` made, after all that may has left."""
    seen = []
    with offloader:
        out = Probe.apply(leaf(device, 1), lambda *saved: seen.extend(saved), *make_tensors())
    offloader.synchronize()
    out.sum().backward()
    return seen
