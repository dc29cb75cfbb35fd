"""Random programs with unseen writes, under random limits, against plain autograd."""

import contextlib
import ctypes
import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F

import torch_storage_ext as tse
from offload_support import Plain, assert_identical, leaf

SIDE = 36
UNIT = SIDE * SIDE * 4


class FusedKernel(torch.autograd.Function):
    """Overwrites its argument in forward, and again in backward, as Liger's kernels do."""

    @staticmethod
    def forward(ctx, x):
        x.data.mul_(0.5)
        ctx.save_for_backward(x)
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].data.cos_()


def under_autocast(a, weight):
    with torch.autocast(a.device.type, dtype=torch.bfloat16):
        return F.linear(a, weight).float() / SIDE


# Each takes two activations and a weight, all SIDE x SIDE, and gives an activation.
OPS = [
    lambda a, b, w: a * b.tanh(),
    lambda a, b, w: a.sin() + b,
    lambda a, b, w: a.cos(),
    lambda a, b, w: a - b / 2,
    lambda a, b, w: a + w,
    lambda a, b, w: a * w[3],
    lambda a, b, w: F.linear(a, w, w[0]) / SIDE,
    lambda a, b, w: a @ b.sigmoid() / SIDE,
    lambda a, b, w: under_autocast(a, w),
    lambda a, b, w: F.layer_norm(a, [SIDE], w[1], w[2]),
    lambda a, b, w: F.gelu(a),
    lambda a, b, w: F.dropout(a, 0.2),
    lambda a, b, w: a.softmax(0),
    lambda a, b, w: a.cumsum(0) / SIDE,
    lambda a, b, w: a.bfloat16().float().sin(),
    lambda a, b, w: a.t(),
    lambda a, b, w: a[3:4].expand(SIDE, SIDE),
    lambda a, b, w: torch.cat([a, b])[1::2],
    lambda a, b, w: a.detach() + b,
    lambda a, b, w: a.detach() * 2,
    lambda a, b, w: (a + 1).relu_(),
    lambda a, b, w: (a + 1).mul_(b.tanh()),
    lambda a, b, w: (a[2:9] * b[11:18]).mean() + a,
    lambda a, b, w: FusedKernel.apply(a * 2),
]


def on_a_thread(tensor):
    thread = threading.Thread(target=lambda: tensor.data[5, 3].add_(1))
    thread.start()
    thread.join()


def through_the_address(tensor):
    ctypes.c_float.from_address(tensor.data_ptr()).value += 1


SEEN_WRITES = [lambda t: t.data[4, 2].mul_(0.5), lambda t: t.data[7, 1].add_(t.data[2, 6].cos())]
WRITES = [*SEEN_WRITES, on_a_thread]
HOST_WRITES = [through_the_address, lambda t: t.detach().numpy()[2].fill(0.25)]


def run(seed, context, device):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [leaf(device, SIDE, SIDE) for _ in range(3)]
    writes = WRITES + (HOST_WRITES if device == "cpu" else [])

    losses = []
    for _ in range(choose.randint(1, 2)):
        with context:
            live = [leaves[0] * 2, leaves[0].sin()]
            for _ in range(30):
                roll = choose.random()
                if roll < 0.12:
                    choose.choice(writes)(choose.choice(live))
                elif roll < 0.14:
                    choose.choice(writes)(choose.choice(leaves[1:]))
                elif roll < 0.17:
                    context.synchronize()
                else:
                    arguments = choose.choice(live), live[-1], choose.choice(leaves[1:])
                    live.append(choose.choice(OPS)(*arguments))
                    del arguments
                if len(live) > 3:
                    del live[choose.randrange(len(live) - 1)]
            losses.append(sum((each * leaves[0]).sum() for each in live))
        if (last := choose.choice(live)).grad_fn is not None:
            choose.choice(writes)(last)
        del live, last
    gradients = []
    for loss in choose.choices(losses, k=2):
        found = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
        gradients += [each.cpu() for each in found]
    return [*gradients, torch.get_rng_state()]


def budget_for(seed, device, directory):
    choose = random.Random(~seed)
    # The process's resident memory is too coarse for limits of this size.
    spare = 0 if device == "cpu" else choose.choice([0, 15, 25, 40, 60]) * UNIT
    return tse.MemoryBudget(
        spare and torch.accelerator.memory_allocated() + spare,
        offload=choose.random() < 0.4,
        min_bytes=choose.choice([0, 0, 1024, UNIT]),
        directory=directory,
    )


@contextlib.contextmanager
def limit_may_be_too_low():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "MemoryBudget could not keep")
        yield


SEEDS = 50


def test_random_programs_match_plain_autograd(device, tmp_path):
    recomputing = offloading = 0
    for seed in range(SEEDS):
        expected = run(seed, Plain(), device)
        budget = budget_for(seed, device, tmp_path)
        try:
            with limit_may_be_too_low():
                for _ in range(2):  # The first step runs lean, and the second to a plan.
                    assert_identical(run(seed, budget, device), expected)
        except (RuntimeError, AssertionError) as error:
            pytest.fail(f"seed {seed}: {error}")
        recomputing += budget.stats.bytes_recomputed > 0
        offloading += budget.stats.bytes_restored > 0
    assert recomputing > 0.75 * SEEDS
    assert offloading > 0.2 * SEEDS
