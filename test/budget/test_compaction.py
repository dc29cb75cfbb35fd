"""Saved tensors that strand a segment move to another place on the card."""

import pytest
import torch

import sim_device
import torch_storage_ext as tse
from hardware import memory_fraction
from offload_support import Plain, assert_identical, leaf

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.10", reason="torch cannot give the capacity"),
    pytest.mark.filterwarnings("ignore:MemoryBudget could not keep"),
]
UNIT = 20 << 20  # From this size, a tensor that finds no hole gets a segment of its own.


def room_for(nbytes, device):
    sim_device.free_leftovers()
    return memory_fraction(device, torch.get_device_module(device).memory_reserved() + nbytes)


def step(context, x, after_save=lambda saved: None):
    """Each saved tensor settles in the segment that the next temporary needs all of."""
    loss = 0
    with context:
        for factor in (2, 3):
            x.repeat(6)
            saved = Opaque.apply(x, factor)
            after_save(saved)
            part = saved.sin().sum()
            del saved
            loss = loss + part
    return [each.cpu() for each in torch.autograd.grad(loss, x)]


class Opaque(torch.autograd.Function):
    """A budget cannot recompute its result."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


@pytest.fixture
def trained(accelerator):
    """An input, its gradient, and a budget that has seen the step and can evict nothing."""
    x, budget = leaf(accelerator, UNIT // 4), tse.MemoryBudget(offload=False)
    step(budget, x)
    return x, step(Plain(), x), budget


def test_a_step_fits_in_less_than_plain_training_needs_with_nothing_evicted(trained, accelerator):
    x, expected, budget = trained
    with room_for(9 * UNIT, accelerator), pytest.raises(torch.OutOfMemoryError):
        step(Plain(), x)
    with room_for(9 * UNIT, accelerator):
        assert_identical(step(budget, x), expected)
    assert budget.stats.bytes_offloaded == budget.stats.bytes_recomputed == 0


def test_a_tensor_that_somebody_holds_keeps_its_address(trained, accelerator):
    (x, _, budget), held = trained, []
    with room_for(9 * UNIT, accelerator), pytest.raises(torch.OutOfMemoryError):
        step(budget, x, lambda saved: held.append((saved, saved.data_ptr())))
    ((saved, address),) = held
    assert saved.data_ptr() == address


def test_nothing_moves_in_a_graph_that_has_several_streams(trained, accelerator):
    x, _, budget = trained
    with torch.Stream(accelerator), budget:
        other = leaf(accelerator, 1 << 16).sin().sin()
    with room_for(9 * UNIT, accelerator), pytest.raises(torch.OutOfMemoryError):
        step(budget, x)
    assert other.grad_fn is not None
