"""Whole training runs on small cards. The benchmarks of the same names try many more."""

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
# Below this share of the way from checkpointing's need to plain training's, the layout of the
# allocator's holes decides. docs/budget.md names that limit.
EDGE = 0.02


@pytest.mark.parametrize("seed", range(4, 8))
def test_a_run_finishes_with_the_same_weights_and_no_later_than_checkpointing(seed):
    rows = list(trials(Job(Hardware(simulate=True), seed), cards=1))
    assert [row.checkpointing for row in rows] == [True, False]
    for row in rows:
        at_the_edge = row.way < EDGE and row.problem == "slower than checkpointing"
        assert not row.problem or at_the_edge, row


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
