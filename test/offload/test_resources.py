"""Memory, disk space and descriptors are given back."""

import copy
import gc
import pickle
import sys
import threading
import time
import weakref
from pathlib import Path

import psutil
import pytest
import torch

from offload_support import (
    MIB,
    Probe,
    chain,
    disk_bytes,
    leaf,
    no_cycle_collector,
    offloader_for,
    pool_live_bytes,
    spill_files,
)
from torch_storage_ext import _C

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def _no_cycle_collector():
    with no_cycle_collector():
        yield


def test_offloaded_storage_is_really_freed(device, tmp_path):
    with offloader_for(device, tmp_path) as offloader:
        hidden = leaf(device, 1000).exp()
        storage = weakref.ref(hidden.untyped_storage())
        _loss = hidden.sum()
        del hidden
    offloader.synchronize()
    assert storage() is None


@pytest.mark.parametrize("settled", [True, False])
def test_dropping_a_graph_frees_its_memory_and_disk(settled, tmp_path):
    x, before = leaf("cpu", MIB), pool_live_bytes()
    with offloader_for("cpu", tmp_path, keep_bytes=8 * MIB) as offloader:
        loss = chain(x, 10).exp()
    if settled:
        offloader.synchronize()
        assert disk_bytes(tmp_path) >= 32 * MIB
    del loss
    assert spill_files(tmp_path) == []
    assert _C.block_pool_stats()[:2] == (False, before)


def test_dropping_one_of_two_graphs_frees_its_share_of_the_disk(tmp_path):
    offloader, losses = offloader_for("cpu", tmp_path), []
    for _ in range(2):
        with offloader:
            losses.append(chain(leaf("cpu", MIB), 2))
        offloader.synchronize()
    both = disk_bytes(tmp_path)
    del losses[0]
    assert both - disk_bytes(tmp_path) >= 8 * MIB


def test_surviving_branches_pin_neither_their_files_space_nor_many_descriptors(tmp_path):
    offloader, metrics = offloader_for("cpu", tmp_path), []
    for _ in range(100):
        with offloader:
            metrics.append(chain(leaf("cpu", 1024), 1))
            loss = chain(leaf("cpu", 64 << 10), 2)
        offloader.synchronize()
        loss.backward()
    offloader.synchronize()
    assert len(spill_files(tmp_path)) <= 64
    assert disk_bytes(tmp_path) <= 100 * 3 * 4096


def test_retained_graph_does_not_fill_memory_up_again(tmp_path):
    peaks, before = [], pool_live_bytes()
    hidden = leaf("cpu", 1)
    with offloader_for("cpu", tmp_path, window_bytes=2 * MIB) as offloader:
        for _ in range(20):
            saved = torch.ones(MIB, dtype=torch.uint8)
            hidden = Probe.apply(hidden, lambda _: peaks.append(pool_live_bytes()), saved)
    del saved
    offloader.synchronize()
    hidden.backward(retain_graph=True)
    assert max(peaks) - before <= 4 * MIB
    offloader.synchronize()
    assert pool_live_bytes() == before


def test_prefetches_for_a_dead_branch_do_not_pile_up(tmp_path):
    peaks, dead, before = [], [], pool_live_bytes()
    hidden, other = leaf("cpu", 1), leaf("cpu", MIB // 4)
    with offloader_for("cpu", tmp_path, window_bytes=2 * MIB) as offloader:
        for _ in range(20):
            dead.append(chain(other, 1))
            hidden = Probe.apply(hidden, lambda _: peaks.append(pool_live_bytes()), hidden + 1)
    offloader.synchronize()
    hidden.backward()
    assert max(peaks) - before <= 4 * MIB


def test_200_steps_leave_memory_disk_and_descriptors_flat(device, tmp_path):
    offloader = offloader_for(device, tmp_path, host_bytes=MIB // 2)
    process, x = psutil.Process(), leaf(device, 64 << 10)

    def usage_after(steps):
        for step in range(steps):
            with offloader:
                loss = chain(x, 8)
            if step % 4:
                loss.backward()
        del loss
        counts = process.num_fds(), threading.active_count(), disk_bytes(tmp_path)
        rss = process.memory_info().rss
        gc.collect()  # Empties Python's free lists, whose blocks count as allocated.
        return counts, rss, sys.getallocatedblocks()

    counts, rss, blocks = usage_after(20)
    later_counts, later_rss, later_blocks = usage_after(200)
    assert later_counts == counts
    assert later_rss - rss < 8 * MIB  # A step saves 2 MiB.
    assert later_blocks - blocks < 200


def test_dropped_offloader_is_freed_without_the_cycle_collector(device, tmp_path):
    with offloader_for(device, tmp_path) as offloader:
        loss = chain(leaf(device, 1000), 4)
    stats = weakref.ref(offloader.stats)
    del offloader
    loss.backward()  # The graph has kept what it needs.
    del loss
    assert stats() is None


def test_large_spill_file_is_closed_at_once_and_freed_soon(tmp_path):
    with offloader_for("cpu", tmp_path) as offloader:
        loss = chain(leaf("cpu", 4 * MIB), 5)
    offloader.synchronize()
    assert disk_bytes(tmp_path) >= 80 * MIB
    del loss
    assert spill_files(tmp_path) == []
    deadline = time.monotonic() + 60
    while str(tmp_path) in Path("/proc/self/maps").read_text():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_offloader_for_each_live_graph_shares_the_descriptors(tmp_path):
    losses, x = [], leaf("cpu", 1024)
    for _ in range(150):
        with offloader_for("cpu", tmp_path) as offloader:
            losses.append(chain(x, 1))
        offloader.synchronize()
    assert offloader.stats.bytes_to_disk == x.nbytes
    assert len(spill_files(tmp_path)) <= 64
    sum(losses).backward()
    assert torch.equal(x.grad, torch.autograd.grad(sum(chain(x, 1) for _ in losses), x)[0])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copy_of_an_offloader_is_a_fresh_one_with_its_settings(duplicate, device, tmp_path):
    def offloaded_by(offloader):
        with offloader:
            _loss = chain(leaf(device, 1024), 5)
        offloader.synchronize()
        return offloader.stats.bytes_offloaded

    original = offloader_for(device, tmp_path, keep_bytes=8192)
    assert offloaded_by(original) == offloaded_by(duplicate(original)) == 3 * 4096
    assert original.stats.bytes_offloaded == 3 * 4096


def test_result_of_a_function_that_records_a_graph_inside_makes_no_cycle(tmp_path):
    class Inner(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                result = x.exp().detach()
            ctx.save_for_backward(result)
            return result

    with offloader_for("cpu", tmp_path):
        result = Inner.apply(leaf("cpu", 1024))
    alive = weakref.ref(result)
    del result
    assert alive() is None
