"""Forks and Ctrl-C around recomputation, in a process of their own."""

import sys
import threading

import pytest

import torch_storage_ext as tse
from budget_support import needs_replay
from offload_support import leaf
from support import run_code
from torch_storage_ext.offload._disk import spills

CODE = """
import os, torch
from budget_support import dropping_budget, finish
from offload_support import count_lost_interrupts, mlp

torch.set_num_threads(1)
budget, model = dropping_budget("cpu"), mlp("cpu")
x = torch.randn(64, 64, requires_grad=True)
(expected,) = torch.autograd.grad(finish(model(x)), x)

def forward():
    with budget:
        return finish(model(x))

def check(loss):
    before = budget.stats.bytes_recomputed
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)
    assert budget.stats.bytes_recomputed > before

# A child rebuilds what its parent dropped, and trains on inside the block that it inherited.
with budget:
    loss = finish(model(x))
    if (child := os.fork()) == 0:
        check(loss)
        check(finish(model(x)))
        os._exit(0)
assert os.waitpid(child, 0)[1] == 0
check(loss)

other_graph = forward()
print(count_lost_interrupts(lambda: check(forward()), 150, within_seconds=0.005))
check(other_graph)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@needs_replay
def test_fork_recomputes_and_every_interrupt_arrives_and_spoils_no_later_step():
    process = run_code(CODE, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"}, timeout=120)
    assert (process.stdout, process.stderr) == ("0\n", "")


def test_error_between_two_ops_is_raised_on_the_thread_where_it_happened(tmp_path, monkeypatch):
    def refuse(*args):
        raise KeyError("no disk")

    def work():
        with pytest.raises(KeyError, match="no disk"), budget:  # noqa: PT012
            hidden = leaf("cpu", 1024).cumsum(0).sin()
            hidden.neg()  # Saves nothing, so the first write starts from the observer.
        raised.append(True)

    monkeypatch.setattr(spills.Disk, "write", refuse)
    budget, raised = tse.MemoryBudget(0, min_bytes=0, directory=tmp_path), []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert raised
