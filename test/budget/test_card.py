"""A card that can run out: it fragments, is shared, and teaches the budget when a step fails."""

import contextlib
import gc
import warnings

import pytest
import torch

import sim_device
from sim_device import llama, stacks
from sim_device.llama import budget

pytestmark = [
    pytest.mark.sim,
    pytest.mark.skipif(torch.__version__ < "2.10", reason="torch cannot give the capacity"),
]
PLAIN = contextlib.nullcontext()


@pytest.fixture
def stack():
    with llama.h100(), sim_device.expandable_segments():
        built = stacks.STACKS["fused"]("sim", layers=4)
        built.set_checkpointing(True)
        step(PLAIN, built)  # The gradients stay from now on.
        yield built


def step(context, stack, batch=4, length=64):
    """Returns its virtual seconds."""
    torch.accelerator.synchronize()
    began = sim_device.now()
    with context:
        loss = stack.loss(stack.tokens(batch, length))
    loss.backward()
    torch.accelerator.synchronize()
    return sim_device.now() - began


def later_step(*arguments):
    """The first four steps may also map and pin memory."""
    return [step(*arguments) for _ in range(5)][-1]


def reserved_by(stack, *, checkpointing, batch=4):
    stack.set_checkpointing(checkpointing)
    sim_device.empty_caches()
    torch.accelerator.reset_peak_memory_stats()
    step(PLAIN, stack, batch)
    stack.set_checkpointing(True)
    sim_device.empty_caches()
    return torch.accelerator.max_memory_reserved()


def card_between(stack, way):
    low, high = (reserved_by(stack, checkpointing=each) for each in (True, False))
    return int(low + way * (high - low))


def memory_fraction(nbytes):
    torch.sim.set_per_process_memory_fraction(nbytes / torch.sim.mem_get_info()[1])
    return PLAIN


def other_processes(nbytes):
    return sim_device.other_processes(torch.sim.mem_get_info()[1] - nbytes)


@pytest.mark.parametrize("only", [sim_device.capacity, memory_fraction, other_processes])
def test_default_limit_is_faster_than_checkpointing_where_plain_training_fails(only, stack):
    with only(card_between(stack, 0.6)):
        theirs, ours = later_step(PLAIN, stack), budget()
        ours = [later_step(ours, stack) for _ in range(2)][-1]
        stack.set_checkpointing(False)
        with pytest.raises(torch.OutOfMemoryError):
            step(PLAIN, stack)
    assert ours < 0.95 * theirs


def test_a_step_that_nearly_fills_the_card_runs_as_checkpointing_does(stack):
    with sim_device.capacity(card_between(stack, 0.05)):
        theirs, ours = later_step(PLAIN, stack), budget()
        assert later_step(ours, stack) <= 1.01 * theirs
    assert ours.report().kept_bytes < ours.report().recomputed_bytes / 4


def test_a_stated_limit_fits_a_batch_that_checkpointing_cannot(stack):
    with sim_device.capacity(card_between(stack, 0.05)):
        with pytest.raises(torch.OutOfMemoryError):
            step(PLAIN, stack, batch=5)
        sim_device.free_leftovers()
        ours = budget("85%")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "MemoryBudget could not keep")
            for _ in range(2):
                step(ours, stack, batch=5)
    assert ours.report().offloaded_bytes > 0


@pytest.mark.parametrize(
    ("checkpointing", "share"),
    [
        (True, 0.5),
        pytest.param(False, 0.3, marks=pytest.mark.filterwarnings("ignore:MemoryBudget could not")),
    ],
)
def test_a_failed_step_leaks_nothing_and_runs_leaner_when_it_is_tried_again(
    checkpointing, share, stack
):
    card = card_between(stack, 0.9)
    stack.set_checkpointing(checkpointing)
    ours, resident = budget(), torch.accelerator.memory_allocated()

    def step_with_a_surprise():
        with ours:
            loss = stack.loss(stack.tokens(4, 64))
            # No budget can foresee this, or act while it is allocated.
            torch.empty(int(share * (card - resident)), dtype=torch.uint8, device="sim")
        loss.backward()

    with sim_device.capacity(card):
        for _ in range(2):
            step(ours, stack)
        kept_bytes = ours.report().kept_bytes
        with pytest.raises(torch.OutOfMemoryError):
            step_with_a_surprise()
        gc.collect()
        assert torch.accelerator.memory_allocated() == resident
        step_with_a_surprise()
    assert ours.report().kept_bytes < kept_bytes * (1 - share)


def test_a_failed_step_costs_a_smaller_one_nothing_although_both_begin_alike(stack):
    card, ours = card_between(stack, 0.9), budget()

    def train(batch, surprise_bytes=0):
        with ours:
            penalty = stack.model.lm_head.weight.exp().sum()  # The same save for every batch.
            loss = stack.loss(stack.tokens(batch, 64)) + penalty
            torch.empty(surprise_bytes, dtype=torch.uint8, device="sim")
        loss.backward()

    with sim_device.capacity(card):
        for _ in range(2):
            train(1)
        with pytest.raises(torch.OutOfMemoryError):
            train(4, card)
        train(1)
    assert ours.report().recomputed_bytes == ours.report().offloaded_bytes == 0


def test_a_search_for_the_batch_size_ends_no_lower_than_with_checkpointing(stack):
    from accelerate.utils import find_executable_batch_size

    def largest(context):
        @find_executable_batch_size(starting_batch_size=8)
        def train(batch):
            sim_device.free_leftovers()
            try:
                for _ in range(2):
                    step(context, stack, batch)
            except torch.OutOfMemoryError:
                raise RuntimeError("CUDA out of memory.") from None  # accelerate goes by the text.
            return batch

        return train()

    card = sum(reserved_by(stack, checkpointing=True, batch=batch) for batch in (5, 6)) // 2
    with sim_device.capacity(card), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "MemoryBudget could not keep")
        assert 8 > largest(PLAIN) <= largest(budget())


@pytest.mark.parametrize("checkpointing", [True, False])
def test_steps_that_grow_in_ample_room_move_nothing(checkpointing, stack):
    ours = budget(12 * reserved_by(stack, checkpointing=False))
    stack.set_checkpointing(checkpointing)
    for length in range(24, 65, 8):
        step(ours, stack, length=length)
    assert ours.stats.bytes_offloaded == ours.stats.bytes_recomputed == 0


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize(
    ("build", "link"),
    [
        pytest.param(stacks.compiled_inside_checkpoint, 3, id="compiled"),
        pytest.param(stacks.STACKS["experts"], 6, id="experts"),
        pytest.param(stacks.STACKS["qlora_fused"], 3, id="qlora_fused"),
    ],
)
def test_later_steps_do_not_wait_for_a_slow_link_just_above_the_peak_of_checkpointing(build, link):
    with llama.h100(link):
        stack = build("sim", layers=8)
        stack.set_checkpointing(True)
        shape = stack.batch, stack.length
        step(PLAIN, stack, *shape)
        torch.accelerator.reset_peak_memory_stats()
        theirs = step(PLAIN, stack, *shape)
        resident = torch.accelerator.memory_allocated()
        ours = budget(int(resident + 1.05 * (torch.accelerator.max_memory_allocated() - resident)))
        assert later_step(ours, stack, *shape) <= 1.01 * theirs
