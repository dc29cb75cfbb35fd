"""Prefetching follows the backward pass that is running, and one thread's stall is its own."""

import io
import random
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_storage_ext as tse
from offload_support import MIB, Probe, bytes_in_use, chain, leaf, offloader_for
from torch_storage_ext.offload._disk import spill_file

SIZE = 1024
UNIT = 4 * SIZE


@pytest.mark.parametrize("log_first", [True, False])
def test_saves_that_backward_never_visits_hold_nothing_back(log_first, device, tmp_path):
    def most_in_use(logged):
        used, log, hidden = [], [], leaf(device, MIB // 4)
        with offloader_for(device, tmp_path, window_bytes=2 * MIB) as offloader:
            for _ in range(30):
                before = hidden
                log += [before.norm()] if logged and log_first else []
                hidden = before.sin()
                log += [before.norm()] if logged and not log_first else []
                hidden.register_hook(lambda _: used.append(bytes_in_use(device)))
            loss = hidden.sum()
        del hidden, before
        offloader.synchronize()
        start = bytes_in_use(device)
        loss.backward()
        return max(used) - start

    assert most_in_use(logged=True) <= most_in_use(logged=False) + MIB <= 6 * MIB


def test_towers_built_on_four_threads_are_read_once(device, tmp_path):
    offloader, x, losses = offloader_for(device, tmp_path, window_count=4), leaf(device, SIZE), []

    def build():
        with offloader:
            losses.append(chain(x, 40))

    threads = [threading.Thread(target=build) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    offloader.synchronize()
    sum(losses).backward()
    assert offloader.stats.bytes_restored == offloader.stats.bytes_offloaded == 160 * UNIT


def test_graphs_run_backward_in_any_order_are_read_once(device, tmp_path):
    offloader, x = offloader_for(device, tmp_path), leaf(device, SIZE)
    with offloader:
        losses = [chain(x, 3) for _ in range(160)]
    offloader.synchronize()
    random.Random(0).shuffle(losses)
    for loss in losses:
        loss.backward()
    assert offloader.stats.bytes_restored == offloader.stats.bytes_offloaded == 480 * UNIT


def test_partial_backward_reads_only_what_it_needs(device, tmp_path):
    with offloader_for(device, tmp_path) as offloader:
        middle = chain(leaf(device, SIZE), 8) + torch.zeros(SIZE, device=device)
        loss = chain(middle, 2)
    offloader.synchronize()
    torch.autograd.grad(loss, middle)
    assert offloader.stats.bytes_restored == 2 * UNIT


@pytest.mark.parametrize("retain_graph", [False, True])
def test_reentrant_checkpointing_offloads_only_its_checkpoints(retain_graph, device, tmp_path):
    def layer(hidden):
        for _ in range(9):
            hidden = hidden.sin()
        return hidden

    with offloader_for(device, tmp_path) as offloader:
        hidden = leaf(device, SIZE) + 1
        for _ in range(7):
            hidden = checkpoint(layer, hidden, use_reentrant=True)
        offloader.synchronize()
        assert offloader.stats.bytes_offloaded == 7 * UNIT
        hidden.sum().backward(retain_graph=retain_graph)
    # A custom backward may have written to what it read, so a retained checkpoint leaves anew.
    assert offloader.stats.bytes_offloaded <= (14 if retain_graph else 7) * UNIT


def test_failed_backward_leaves_nothing_in_the_way_of_the_next(device, tmp_path):
    failures = [KeyError()]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    x = leaf(device, SIZE)
    with offloader_for(device, tmp_path) as offloader:
        loss = chain(Probe.apply(x.sin().sin(), fail_once, x.detach() + 1), 3)
    with pytest.raises(KeyError):
        loss.backward(retain_graph=True)
    offloader.synchronize()
    loss.backward()
    expected = torch.autograd.grad(chain(x.sin().sin(), 3), x)[0]
    assert torch.equal(x.grad.cpu(), expected.cpu())


def test_thread_that_waits_for_the_disk_holds_up_no_other(tmp_path, monkeypatch):
    writing, may_write = threading.Event(), threading.Event()

    class SlowFile(io.FileIO):
        def write(self, memory):
            writing.set()
            assert may_write.wait(60)
            return super().write(memory)

    def stalls():
        with offloader:
            _loss = chain(leaf("cpu", SIZE), 8)

    monkeypatch.setattr(spill_file, "FileIO", SlowFile)
    offloader = offloader_for("cpu", tmp_path, window_count=1)
    other, x = offloader_for("cpu", tmp_path, keep_bytes=8 * UNIT), leaf("cpu", SIZE)
    stalled = threading.Thread(target=stalls)
    stalled.start()
    try:
        assert writing.wait(60)
        for _ in range(50):
            with other:
                loss = chain(x, 8)
            loss.backward()
        assert stalled.is_alive()
    finally:
        may_write.set()
        stalled.join()
    assert offloader.stats.stall_seconds > 0 == other.stats.stall_seconds


def test_small_records_under_a_limit_of_0_are_read_once(device):
    budget = tse.MemoryBudget(0, recompute=False, min_bytes=0)
    with budget:
        hidden = leaf(device, 4096)
        for _ in range(200):
            hidden = hidden.sin()
        loss = hidden.sum()
    loss.backward()
    assert budget.stats.bytes_restored <= budget.stats.bytes_offloaded == 199 * 4096 * 4
