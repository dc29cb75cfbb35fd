"""What the planner does with managed weights. The simulated device's bytes and times are exact."""

import contextlib
import ctypes

import pytest
import torch
from torch import nn

import sim_device
import torch_storage_ext as tse
from offload_support import assert_identical
from sim_device import llama, stacks
from torch_storage_ext import _C
from torch_storage_ext.integrations.transformers import chunked_loss
from weights.models import WIDTH, budget_of, ignores_misses

pytestmark = pytest.mark.sim
needs_barrier = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="an older torch cannot show that a weight is unwritten"
)
PLAIN = contextlib.nullcontext()


@pytest.fixture(autouse=True)
def miniature():
    with llama.h100(), sim_device.expandable_segments():
        yield


def build(name, checkpointing=True):
    torch.manual_seed(0)
    stack = stacks.STACKS[name]("sim", layers=6)
    stack.set_checkpointing(checkpointing)
    frozen = (each for each in stack.model.state_dict(keep_vars=True).values())
    return stack, sum(each.nbytes for each in frozen if not each.requires_grad)


def measured(work):
    """Its result, its peak and its seconds."""
    torch.manual_seed(0)
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    began, result = sim_device.now(), work()
    torch.accelerator.synchronize()
    return result, torch.accelerator.max_memory_allocated(), sim_device.now() - began


def step(context, stack, length, *, chunks=False):
    def work():
        with context, chunked_loss(stack.model) if chunks else PLAIN:
            loss = stack.loss(stack.tokens(length=length))
        loss.backward()

    stack.model.zero_grad()
    _, *figures = measured(work)
    gradients = [each.grad.cpu() for each in stack.model.parameters() if each.requires_grad]
    stack.model.zero_grad()
    return gradients, *figures


def managing(stack, limit):
    budget = llama.budget(int(limit))
    budget.manage(stack.model)
    return budget


@pytest.mark.parametrize(
    ("name", "checkpointing", "chunks"),
    [("lora", True, True), ("lora", False, False), ("qlora_fused", True, False)],
)
def test_the_limit_holds_in_every_step_with_the_same_gradients(name, checkpointing, chunks):
    stack, frozen_bytes = build(name)
    expected, peak, _ = step(PLAIN, stack, 24, chunks=chunks)
    stack.set_checkpointing(checkpointing)
    budget = managing(stack, limit := peak - 0.6 * frozen_bytes)
    for _ in range(3):
        gradients, peak, _ = step(budget, stack, 24, chunks=chunks)
        assert peak <= limit
        assert_identical(gradients, expected)
    (facts,) = budget.report()._steps
    assert facts.number == 3  # The passes that a chunked loss runs by itself end no step.
    # Only the barrier shows the use of a weight that no call has as an argument.
    is_read_at_home = name == "qlora_fused" and torch.__version__ < "2.13"
    assert (facts.fetched_weight_bytes > frozen_bytes) != is_read_at_home


@needs_barrier
@pytest.mark.parametrize(("name", "length"), [("lora", 128), ("qlora", 64)])
def test_compute_hides_the_weights_trips(name, length):
    stack, frozen_bytes = build(name)
    _, peak, seconds = [step(PLAIN, stack, length) for _ in range(2)][-1]
    budget = managing(stack, peak - 0.7 * frozen_bytes)
    assert [step(budget, stack, length) for _ in range(5)][-1][2] <= 1.05 * seconds


@needs_barrier
def test_a_step_that_is_bound_by_the_link_takes_two_trips_of_what_cannot_stay(tmp_path):
    stack, frozen_bytes = build("lora")
    budget = managing(stack, step(PLAIN, stack, 8)[1] - 0.7 * frozen_bytes)
    for _ in range(3):
        sim_device.reset_counters()
        seconds = step(budget, stack, 8)[2]
    floor = 2 * 0.7 * frozen_bytes / llama.h100_rates().link_bytes_per_second
    assert 0.9 * floor < seconds < 1.25 * floor
    assert sim_device.counters().pinned_allocations == 0
    text = " ".join(str(budget.report()).split())
    assert "copied home 0 bytes" in text
    assert "waiting for weights" in text
    budget.report().plot(tmp_path / "step.svg")
    assert "managed" in (tmp_path / "step.svg").read_text()


@pytest.mark.parametrize("share", [1.2, 3])
def test_weights_stay_and_cost_nothing_at_a_limit_that_holds_without_managing(share):
    stack, _ = build("lora")
    resident = torch.accelerator.memory_allocated()
    limit = resident + share * (step(PLAIN, stack, 32)[1] - resident)
    seconds = []
    for make in (lambda: llama.budget(int(limit)), lambda: managing(stack, limit)):
        budget = make()
        seconds.append([step(budget, stack, 32) for _ in range(3)][-1][2])
        homes = [weight for weight in map(_C.Weight.of, stack.model.parameters()) if weight]
        assert not any(weight.has_home() for weight in homes)
    assert homes
    assert seconds[1] <= 1.01 * seconds[0]


@needs_barrier
def test_evaluation_and_generation_fit_and_keep_the_weights_that_have_room():
    stack, frozen_bytes = build("lora")
    model, tokens = stack.model.eval(), stack.tokens(length=16)

    def work(context):
        with context, torch.no_grad():
            loss = stack.loss(tokens).cpu()
            sim_device.reset_counters()
            return loss, model.generate(tokens, max_new_tokens=6, min_new_tokens=6).cpu()

    expected, peak, _ = measured(lambda: work(PLAIN))
    budget = managing(stack, limit := peak - 0.4 * frozen_bytes)
    for _ in range(2):
        result, peak, _ = measured(lambda: work(budget))
        assert_identical(result, expected)
        assert peak <= limit
    assert 0.3 < sim_device.counters().bytes_to_device / (6 * frozen_bytes) < 0.65


class KeepsTheAddress(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, addresses):
        ctx.address, ctx.weight, ctx.addresses = (
            ctypes.c_void_p(weight.data_ptr()),
            weight,
            addresses,
        )
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        ctx.addresses.append((ctx.address.value, ctx.weight.data_ptr()))
        return grad @ ctx.weight.t(), None, None


@ignores_misses
def test_a_weight_stays_while_a_context_has_its_address():
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4)).requires_grad_(False)
    budget, addresses = budget_of(), []
    budget.manage(layers, device="sim")
    x = torch.ones(4, WIDTH, device="sim", requires_grad=True)
    with budget:
        for layer in layers:
            x = KeepsTheAddress.apply(x, layer.weight, addresses).tanh()
    x.sum().backward()
    assert [before == after for before, after in addresses] == [True] * 4
    del x
    with budget:
        layers[0](torch.ones(4, WIDTH, device="sim"))
    assert _C.Weight.of(layers[3].weight).place() == "at home"
    assert tse.data_ptr(layers[3].weight) != addresses[0][0]
