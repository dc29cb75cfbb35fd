"""What a budget says about its limit. Each piece of advice is followed, and has to help."""

import pickle
import re
import warnings

import pytest
import torch

import sim_device
from sim_device import llama, stacks
from sim_device.llama import budget
from torch_storage_ext.integrations.transformers import chunked_loss

pytestmark = pytest.mark.sim
AMPLE = 1 << 30


@pytest.fixture(autouse=True)
def miniature():
    with llama.h100():
        yield


def build(name, checkpointing=False):
    stack = stacks.STACKS[name]("sim", layers=4)
    stack.set_checkpointing(checkpointing)
    stack.loss(stack.tokens(1, 8)).backward()  # The gradients stay from now on.
    return stack


def step(context, stack, batch=4, chunked=False):
    torch.accelerator.reset_peak_memory_stats()
    with context:
        tokens = stack.tokens(batch, 64)
        loss = chunked_loss(stack.model)(stack.loss)(tokens) if chunked else stack.loss(tokens)
    loss.backward()
    return context.report()


def second_step(context, stack, **options):
    """The report of a second step, and the warnings of both."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(context, stack, **options)
        return step(context, stack, **options), [str(each.message) for each in caught]


def limit_at(share, stack):
    resident = torch.accelerator.memory_allocated()
    return resident + int(share * (step(budget(AMPLE), stack).peak_bytes - resident))


def text(report):
    return " ".join(str(report).split())


def test_the_limit_the_least_peak_and_the_batch_that_fits():
    stack = build("fused", checkpointing=True)
    ours = budget(limit := limit_at(0.9, stack))
    report, _ = second_step(ours, stack)
    assert report.limit_bytes == limit >= report.peak_bytes
    assert "headroom" in text(report)
    least = second_step(budget(0), stack)[0].peak_bytes
    assert report.least_peak_bytes == pytest.approx(least, rel=0.15)
    factor = float(re.search(r"fits about ([\d.]+)x", text(report))[1])
    assert factor > 2
    assert second_step(ours, stack, batch=int(4 * factor))[0].peak_bytes <= limit
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_opaque_layers_that_cannot_leave_need_checkpointing():
    stack = build("fused")
    limit = limit_at(0.6, stack)
    report, warned = second_step(budget(limit, offload=False), stack)
    assert report.peak_bytes > limit
    assert "Turn checkpointing on" in text(report)
    assert "Turn checkpointing on" in warned[0]
    stack.set_checkpointing(True)
    report, warned = second_step(budget(limit, offload=False), stack)
    assert report.peak_bytes <= limit
    assert warned == []


def test_opaque_layers_that_wait_for_copies_need_checkpointing():
    stack, seconds = build("fused"), {}
    limit = limit_at(0.5, stack)
    for checkpointing in (False, True):
        stack.set_checkpointing(checkpointing)
        began = sim_device.now()
        with llama.h100(12):
            report, _ = second_step(budget(limit), stack)
        assert ("Turn checkpointing on" in text(report)) != checkpointing
        seconds[checkpointing] = sim_device.now() - began
    assert seconds[True] < seconds[False] / 2


def test_logits_that_pass_the_limit_need_a_chunked_loss():
    stack = build("vocabulary", checkpointing=True)
    limit = limit_at(0.4, stack)
    report, warned = second_step(budget(limit), stack)
    assert report.peak_bytes > limit
    assert "chunk_loss=True" in text(report)
    assert "chunk_loss=True" in warned[0]
    report, _ = second_step(budget(limit), stack, chunked=True)
    assert report.peak_bytes <= limit
    assert "chunk_loss" not in text(report)


@pytest.mark.parametrize(
    ("share", "cause"), [(-0.01, "leaves no room"), (0.02, "in use at once")], ids=str
)
def test_a_limit_that_is_too_low_is_told_one_that_holds(share, cause):
    stack = build("plain", checkpointing=True)
    report, _ = second_step(budget(limit_at(share, stack)), stack)
    assert cause in text(report)
    advised = re.search(r"(?:at least|limit to) ([\d.]+) MiB", text(report))[1]
    limit = int(float(advised) * 2**20)
    assert second_step(budget(limit), stack)[0].peak_bytes <= limit


def test_the_fullest_step_is_kept_and_a_much_worse_miss_warns_again():
    stack = build("plain", checkpointing=True)
    ours = budget(limit_at(0.02, stack))
    with pytest.warns(RuntimeWarning, match="could not keep") as caught:
        peaks = [step(ours, stack, batch).peak_bytes for batch in (2, 2, 8, 1)]
    assert [each.filename for each in caught] == [__file__] * 2
    assert ours.report(fullest=True).peak_bytes == peaks[2] > ours.report().peak_bytes


def test_a_new_budget_at_every_step_is_pointed_out():
    stack = build("plain", checkpointing=True)
    limit = limit_at(1.2, stack)
    with pytest.warns(RuntimeWarning, match="Make the budget once") as caught:
        reports = [step(budget(limit), stack) for _ in range(5)]
    assert len(caught) == 1
    assert reports[-1].recomputed_bytes > second_step(budget(limit), stack)[0].recomputed_bytes == 0
