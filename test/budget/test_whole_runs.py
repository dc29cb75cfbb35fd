"""Whole training runs on small cards. The benchmarks of the same names try many more."""

import pytest
import torch

import longest_context
import sim_device
from budget_support import needs_replay
from hardware import Hardware
from sim_device import llama
from whole_runs import Job, random_cards, trials

pytestmark = [
    pytest.mark.sim,
    pytest.mark.skipif(torch.__version__ < "2.10", reason="torch cannot give the capacity"),
    pytest.mark.filterwarnings("ignore:MemoryBudget could not keep"),
]


@pytest.fixture(autouse=True)
def free_driver(monkeypatch):
    monkeypatch.setattr(llama, "h100_costs", lambda scale: sim_device.NO_COSTS)


@pytest.fixture(autouse=True)
def empty_card():
    assert torch.accelerator.memory_reserved() == 0, "an earlier test's tensor would skew the card"


@pytest.mark.parametrize("seed", range(4, 8))
def test_a_run_finishes_with_the_same_weights_and_no_later_than_checkpointing(seed):
    job = Job(Hardware(simulate=True), seed)
    rows = trials(job, random_cards(job, 1))
    assert [(row.checkpointing, row.problem) for row in rows] == [(True, ""), (False, "")]


@needs_replay
@pytest.mark.parametrize(
    ("seed", "cards"),
    [
        pytest.param(6, [(True, 0)], id="a slow copy would delay a release of the cache"),
        pytest.param(50, [(True, 0.02), (False, 0.4)], id="others would settle where the loss was"),
        pytest.param(5, [(False, 0.657)], id="unused prefetches still hold their blocks"),
        pytest.param(18, [(True, 0)], id="no hole suits the next tensor of a fused layer"),
        pytest.param(116, [(True, 0)], id="a small record strands the segment of a large tensor"),
        pytest.param(117, [(True, 0)], id="a record with a segment of its own would fit in a hole"),
        pytest.param(104, [(True, 0.02)], id="a trial splits a segment that is too large for it"),
        pytest.param(164, [(True, 0)], id="a node that reads nothing makes a wider gradient"),
        pytest.param(277, [(True, 0)], id="the first backward pass knows no jump yet"),
        pytest.param(432, [(True, 0)], id="the loss is not large until the next batch"),
        pytest.param(35, [(True, 0)], id="the experts' product is no guide to other ops' times"),
        pytest.param(112, [(True, 0.04)], id="a larger loss would wait for the copies before it"),
    ],
)
def test_a_hard_layout_costs_no_time(seed, cards):
    rows = trials(Job(Hardware(simulate=True), seed), cards)
    assert [row.problem for row in rows] == [""] * len(cards)


@needs_replay
@pytest.mark.parametrize(("seed", "way"), [(402, 0.1), (11, 0.1)], ids=["activations", "gradients"])
def test_nothing_lasting_splits_a_segment_of_a_large_loss_that_every_step_needs(seed, way):
    (row,) = trials(Job(Hardware(simulate=True), seed, padded=True), [(True, way)])
    assert row.problem == ""


@needs_replay
def test_a_stated_limit_fits_a_context_that_checkpointing_with_offloaded_inputs_cannot():
    scale, hardware = longest_context.SCALE, Hardware(simulate=True)
    peer, _, stated = longest_context.MODES.values()
    with longest_context.full_size_model(4) as stack, sim_device.capacity(24 * 2**30 // scale**2):
        finished = [
            longest_context.seconds_per_token(hardware, stack, mode, 40_000 // scale) is not None
            for mode in (peer, stated)
        ]
    assert finished == [False, True]
