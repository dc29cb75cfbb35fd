"""Random programs over managed weights, which are read and written at random moments.

The oracle is the same program with no budget. On the simulated device a race fails the test too.
"""

import contextlib
import os
import random
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_storage_ext as tse
from offload_support import assert_identical
from sim_device.opaque import launch
from weights.models import WEIGHT_BYTES, WIDTH, ignores_misses, names_away, values

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the CPU's homes need Linux"),
    ignores_misses,
]
WEIGHTS = 10
SEEDS = int(os.environ.get("RANDOM_PROGRAMS", 30))


def unseen_copy(weight):
    copy = torch.empty(weight.shape, device=weight.device)
    launch(lambda source, target: target.copy_(source), reads=[weight], writes=[copy])
    return copy


class OpaqueProduct(torch.autograd.Function):
    """Keeps its weight where no hook sees it, and reads it by a kernel that torch cannot see."""

    @staticmethod
    def forward(ctx, x, holder):
        (ctx.weight,) = holder
        return x @ unseen_copy(ctx.weight)

    @staticmethod
    def backward(ctx, grad):
        return grad @ unseen_copy(ctx.weight).t(), None


OPS = [
    lambda x, w: x @ w,
    lambda x, w: nn.functional.linear(x, w, w[0]),
    lambda x, w: x * w[: len(x)],
    lambda x, w: x + nn.functional.embedding(torch.arange(len(x), device=x.device), w),
    lambda x, w: x @ w.bfloat16().float(),
    lambda x, w: OpaqueProduct.apply(x, [w]),
]


def on_a_thread(action, weight):
    thread = threading.Thread(target=action, args=[weight])
    thread.start()
    thread.join()


def on_a_stream(action, weight):
    if weight.is_cpu:
        return action(weight)
    main, side = torch.accelerator.current_stream(), torch.Stream(weight.device)
    side.wait_stream(main)
    with side:
        action(weight)
    return main.wait_stream(side)


# None raises the version, so plain autograd lets each of them come between the passes.
WRITES = [
    lambda w: w.data.mul_(0.9),
    lambda w: w.data[3].fill_(0.1),
    lambda w: w.data.copy_(w.data.cpu().flip(0)),
    lambda w: launch(lambda data: data.add_(0.01), updates=[w]),
]


def make_model(device):
    torch.manual_seed(0)
    frozen = (torch.randn(WIDTH, WIDTH) / 8 for _ in range(WEIGHTS))
    model = nn.ParameterList(nn.Parameter(each, requires_grad=False) for each in frozen)
    return model.append(nn.Parameter(torch.randn(WIDTH, WIDTH) / 8)).to(device)


def run(seed, model, optimizer, context):
    choose, seen = random.Random(seed), []
    *frozen, trained = model
    plan = [(choose.choice(OPS), choose.choice(frozen)) for _ in range(12)]
    # A write that a region cannot see changes its second run, and so depends on the limit.
    may_checkpoint = choose.random() < 0.5
    writes = WRITES[:-1] if may_checkpoint and torch.__version__ < "2.13" else WRITES

    def meddle(*_):
        weight, roll = choose.choice(frozen), choose.random()
        where = choose.choice([on_a_thread, on_a_stream, lambda action, w: action(w)])
        if roll < 0.15:
            where(choose.choice(writes), weight)
        elif roll < 0.3:
            where(lambda w: seen.append(w.to("cpu", copy=True)), weight)

    for _ in range(3):
        if choose.random() < 0.3:
            choose.shuffle(plan)
        with context, torch.set_grad_enabled(choose.random() < 0.8):
            x = trained[:16] * 1
            for op, weight in plan:
                is_region = may_checkpoint and choose.random() < 0.5
                x = (
                    checkpoint(op, x, weight, use_reentrant=False) if is_region else op(x, weight)
                ).tanh()
                meddle()
                if x.requires_grad and not may_checkpoint:
                    x.register_hook(meddle)
        meddle()
        seen.append(x.detach().cpu())
        if x.requires_grad:
            x.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        meddle()
    return seen, values(model)


def test_random_programs_match_plain_torch(device, tmp_path):
    moving = 0
    for seed in range(SEEDS):
        choose, results = random.Random(~seed), []
        for is_managed in (False, True):
            model, context = make_model(device), contextlib.nullcontext()
            optimizer = torch.optim.Adam(model.parameters(), foreach=False)
            if is_managed:
                # The process's resident memory is too coarse for limits of this size.
                spare = 0 if device == "cpu" else choose.choice([0, -4, -1, 2, 6])
                context = tse.MemoryBudget(
                    spare and torch.accelerator.memory_allocated() + spare * WEIGHT_BYTES,
                    offload=choose.random() < 0.7,
                    min_bytes=1024,
                    directory=tmp_path,
                )
                context.manage(model, optimizer)
            results.append(run(seed, model, optimizer, context))
        try:
            assert_identical(*results)
        except AssertionError as error:
            pytest.fail(f"seed {seed}: {error}")
        moving += bool(names_away(model))
    assert moving > 0.6 * SEEDS
