"""Whole training runs on small cards. The benchmarks of the same names try many more."""

import functools

import pytest
import torch

import longest_context
import sim_device
from budget_support import needs_replay
from hardware import Hardware
from whole_runs import Job, trials

pytestmark = [
    pytest.mark.sim,
    pytest.mark.skipif(torch.__version__ < "2.10", reason="torch cannot give the capacity"),
    pytest.mark.filterwarnings("ignore:MemoryBudget could not keep"),
]


@pytest.mark.parametrize(("seed", "expandable"), [(1, True), (2, True), (4, False)])
def test_a_run_finishes_with_the_same_weights_and_then_outruns_checkpointing(seed, expandable):
    (row,) = trials(Job(Hardware(simulate=True), seed, expandable=expandable), [0.5])
    assert row.problem == ""
    assert row.later < 1


@needs_replay
def test_a_stated_limit_fits_a_context_that_checkpointing_with_offloaded_inputs_cannot():
    scale, hardware = longest_context.SCALE, Hardware(simulate=True)
    peer, _ = longest_context.MODES.values()
    stated = functools.partial(longest_context.budget, limit="85%")
    with longest_context.full_size_model(4) as stack, sim_device.capacity(24 * 2**30 // scale**2):
        finished = [
            longest_context.seconds_per_token(hardware, stack, mode, 40_000 // scale) is not None
            for mode in (peer, stated)
        ]
    assert finished == [False, True]
