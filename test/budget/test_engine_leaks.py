"""Whole training steps leak nothing from the engine, the recorder, the disk or the arena."""

import os

import pytest

from budget_support import needs_replay
from support import run_code

PRELUDE = """
import os, torch, torch_storage_ext as tse
from torch.testing._internal.two_tensor import TwoTensor
from leak_check import FAILING_CALLS, assert_calls_leak_nothing

# A step makes about forty calls into the engine: its ops, its saves and its reads.
STEPS = FAILING_CALLS // 40
torch.set_num_threads(1)
x, weight, bias = torch.ones(8, 40, requires_grad=True), torch.eye(40), torch.ones(40)
large = torch.ones(1 << 15, requires_grad=True)  # The arena's smallest block.

def forward(context):
    with context:
        hidden = torch.addmm(bias, x.cumsum(0).sin(), weight).relu_()
        with context.paused():
            hidden = hidden.tanh()
        hidden = hidden.bfloat16().float().sin()
        return hidden.cos().sum() + (large * 2).sin().sum()

def step(context):
    torch.autograd.grad(forward(context), [x, large])

def leaks_nothing(*calls, failing=False):
    watched = [x, weight, bias, large, context, context.stats, context.stats.bytes_kept]
    assert_calls_leak_nothing(calls, STEPS, watched, failing)
    assert tse.storage_use_count(weight) == 1
    assert tse._C.block_pool_stats()[:2] == (False, 0)
"""

RECOMPUTING = """
context = tse.MemoryBudget(0, offload=False, min_bytes=1024)

def step_with_a_copy_of_the_weight():
    with context:
        loss = forward(context)
        weight.data.mul_(1)
    torch.autograd.grad(loss, x, create_graph=True)

def step_with_a_changed_weight():
    loss = forward(context)
    weight.neg_()
    torch.autograd.grad(loss, x)

def failing_op():
    with context:
        (x * 2).sin() @ x

leaks_nothing(lambda: step(context), step_with_a_copy_of_the_weight, lambda: forward(context))
assert context.stats.bytes_recomputed > STEPS * large.nbytes
leaks_nothing(step_with_a_changed_weight, failing_op, failing=True)
"""

OFFLOADING = """
context = tse.ActivationOffloader(min_bytes=1024, directory=os.environ["SPILL_DIRECTORY"])
pair = TwoTensor(torch.ones(512), torch.ones(512)).requires_grad_()

def step_with_a_wrapper_and_a_report():
    with context:
        loss = forward(context)
        dead_branch = pair.exp().grad_fn
    context.synchronize()
    torch.autograd.grad(loss, [x, large])
    dead_branch._saved_result, context.report()

leaks_nothing(step_with_a_wrapper_and_a_report)
assert context.stats.bytes_restored > STEPS * large.nbytes
"""


@pytest.mark.parametrize(
    "code",
    [pytest.param(RECOMPUTING, marks=needs_replay), OFFLOADING],
    ids=["recomputing", "offloading"],
)
def test_many_calls_leak_no_reference_or_memory(code, tmp_path):
    run_code(PRELUDE + code, env={"SPILL_DIRECTORY": str(tmp_path)}, timeout=None)


EVERY_MODE = """
import gc, os, torch, torch_storage_ext as tse
from torch.utils.checkpoint import checkpoint
from leak_check import mallinfo

torch.set_num_threads(1)
x, weight = torch.ones(8, 40, requires_grad=True), torch.eye(40)

class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.large_number = id(h)
        return h * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2

def layer(h):
    return Doubles.apply(h @ weight).sin()

def nested(h):
    return checkpoint(layer, h.cos(), use_reentrant=False)

def heap_after(steps, context):
    for _ in range(steps):
        with context:
            h = x.cumsum(0)
            for _ in range(3):
                h = (h.tanh() @ weight).sin()
            loss = checkpoint(nested, layer(h), use_reentrant=False).sin().sum()
            del h
        torch.autograd.grad(loss, x)
    gc.collect()
    counts = mallinfo().counts
    return counts[4] + counts[7]

settings = {"min_bytes": 0, "directory": os.environ["SPILL_DIRECTORY"]}
for context in [
    tse.ActivationOffloader(**settings),
    tse.MemoryBudget(None, **settings),
    tse.MemoryBudget(0, **settings),
    tse.MemoryBudget(0, offload=False, **settings),
    tse.MemoryBudget(0, recompute=False, **settings),
]:
    before = heap_after(60, context)
    growth = heap_after(STEPS, context) - before
    assert growth < 32_000, (context, growth)  # Over 2,000 steps, less than any allocation in each.
"""


def test_many_calls_leak_no_heap_in_any_mode(tmp_path):
    steps = 2000 if "LEAK_CALLS" in os.environ else 120  # `make leaks` sets it.
    code = f"STEPS = {steps}\n{EVERY_MODE}"
    run_code(code, env={"SPILL_DIRECTORY": str(tmp_path)}, timeout=None)
