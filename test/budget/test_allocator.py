"""What a budget asks of the allocators and the driver, and what it leaves to others."""

import contextlib
import gc
import sys
import types

import pytest
import torch

import sim_device
import torch_storage_ext as tse
from offload_support import assert_identical, gradients, leaf
from sim_device import llama, stacks
from sim_device.graphs import capture
from torch_storage_ext._torch.allocator import add_allocator_option, allocator_options

pytestmark = [
    pytest.mark.sim,
    pytest.mark.skipif(torch.__version__ < "2.10", reason="torch cannot give the capacity"),
]
PLAIN = contextlib.nullcontext()


@pytest.fixture
def stack():
    with llama.h100():
        built = stacks.STACKS["plain"]("sim", layers=4)
        built.set_checkpointing(True)
        yield built


def step(context, stack, length=128):
    stack.model.zero_grad()
    with context:
        loss = stack.loss(stack.tokens(2, length))
    loss.backward()


def half_way(stack):
    peaks = []
    for checkpointing in (False, True):
        stack.set_checkpointing(checkpointing)
        torch.accelerator.reset_peak_memory_stats()
        step(PLAIN, stack)
        peaks.append(torch.accelerator.max_memory_allocated())
    stack.model.zero_grad()
    sim_device.empty_caches()
    sim_device.reset_counters()
    return sum(peaks) // 2


def report_of_a_small_step():
    with tse.MemoryBudget() as budget:
        loss = leaf("sim", 1 << 20).exp().sum()
    loss.backward()
    return str(budget.report())


class TestExpandableSegments:
    def test_a_budget_turns_them_on_and_says_so(self):
        assert "turned on by the budget" in report_of_a_small_step()
        assert sim_device.counters().maps > 0

    @pytest.mark.skipif(torch.__version__ < "2.13", reason="torch cannot give its options")
    def test_the_users_other_options_stay(self):
        add_allocator_option("garbage_collection_threshold:0.8")
        report_of_a_small_step()
        assert allocator_options() == "garbage_collection_threshold:0.8,expandable_segments:True"

    def test_the_user_can_refuse(self, monkeypatch):
        monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")
        with sim_device.expandable_segments(False):
            assert "off, as you have set" in report_of_a_small_step()
        assert sim_device.counters().maps == 0

    def test_they_stay_off_beside_vllm(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
        assert "off, because vLLM" in report_of_a_small_step()
        assert sim_device.counters().maps == 0


def test_steady_steps_of_changing_length_neither_call_the_driver_nor_pin(stack):
    budget = llama.budget()
    with sim_device.capacity(half_way(stack)):
        for length in [128, 128, 64, 128, 96, 128]:
            step(budget, stack, length)
        before = sim_device.counters()
        for length in [32] * 20 + [128, 96, 128]:
            step(budget, stack, length)
        after = sim_device.counters()
        with sim_device.library_memory(torch.sim.mem_get_info()[1] // 20):
            step(budget, stack)
    assert budget.stats.bytes_offloaded > 0
    assert (after.driver_calls, after.bytes_pinned) == (before.driver_calls, before.bytes_pinned)
    assert after.failed_allocations == 0


def test_pinned_memory_goes_back_to_the_system_with_the_budget(stack):
    budget = llama.budget(half_way(stack))
    for _ in range(2):
        step(budget, stack)
    assert sim_device.counters().pinned_bytes > 0
    del budget
    gc.collect()
    assert sim_device.counters().pinned_bytes == 0


def test_a_model_on_the_accelerator_leaves_the_cpus_allocator_alone():
    with tse.MemoryBudget():
        assert not tse._C.block_pool_stats()[0]
        loss = leaf("sim", 1 << 20).exp().sum() + leaf("cpu", 1 << 20).exp().sum()
        assert not tse._C.block_pool_stats()[0]
    loss.backward()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="only CUDA can say that it is capturing")
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
class TestGraphCapture:
    @pytest.mark.parametrize("warm_steps", [0, 2])
    @pytest.mark.parametrize("is_block_outside", [False, True])
    def test_a_budget_works_during_and_after_it(self, warm_steps, is_block_outside, stack):
        def train(context):
            torch.manual_seed(0)
            for _ in range(warm_steps):
                step(context, stack)
            tokens = stack.tokens(2, 128)
            outer, inner = (context, PLAIN) if is_block_outside else (PLAIN, context)
            with outer, capture():
                with inner:
                    loss = stack.model.lm_head(stack.model.model.embed_tokens(tokens)).exp().sum()
                loss.backward()
            torch.accelerator.synchronize()
            step(context, stack)
            return [each.cpu() for each in gradients(stack.model)]

        assert_identical(train(llama.budget()), train(PLAIN))

    def test_its_pool_is_not_taken_for_free_memory(self, stack):
        card, pool_bytes = half_way(stack), 4 << 20
        with sim_device.capacity(card + pool_bytes):
            with capture() as _graph:
                torch.empty(pool_bytes, dtype=torch.uint8, device="sim")
            budget = llama.budget()
            for _ in range(3):
                step(budget, stack)
        assert sim_device.counters().failed_allocations == 0
