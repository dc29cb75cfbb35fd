"""Random training runs on small cards. `benchmarks/whole_runs.py` does this for many more seeds."""

import pytest
import torch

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
