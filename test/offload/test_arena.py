"""The arena, which users know as the block pool."""

import random
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from offload_support import MIB, chain, leaf, no_cycle_collector, offloader_for, pool_live_bytes
from support import run_code
from torch_storage_ext import _C

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SLACK_BYTES = 4 * MIB


def pool_is_serving():
    return _C.block_pool_stats()[0]


def pool_cached_bytes():
    return _C.block_pool_stats()[2]


def resident_bytes():
    return psutil.Process().memory_info().rss


def page_faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def filled(nbytes, value=1):
    return torch.full((nbytes,), value, dtype=torch.uint8)


def warm_up(nbytes, count):
    """Leaves the pages of `count` blocks in the cache."""
    for _ in range(3):
        blocks = [filled(nbytes) for _ in range(count)]
        del blocks
    assert pool_cached_bytes() >= nbytes * count


@pytest.fixture
def leased():
    lease = _C.lease_block_pool()
    _C.trim_block_pool(0)
    yield
    del lease
    _C.trim_block_pool(0)


@pytest.fixture(autouse=True)
def _no_cycle_collector():
    with no_cycle_collector():
        yield


def test_pool_serves_from_the_block_to_the_end_of_backward(tmp_path):
    x = leaf("cpu", MIB)
    assert not pool_is_serving()
    with offloader_for("cpu", tmp_path):
        assert torch.empty(128 << 10, dtype=torch.uint8).data_ptr() % 4096 == 0
        loss = chain(x, 2)
    assert pool_is_serving()
    loss.backward()
    assert not pool_is_serving()


def test_pool_can_be_switched_off(tmp_path):
    with offloader_for("cpu", tmp_path, block_pool=False):
        assert not pool_is_serving()


def test_blocks_of_other_sizes_reuse_pages_without_faults(leased):
    warm_up(MIB, 64)
    faults = page_faults()
    for nbytes, count in [(60 * MIB, 1), (384 << 10, 100), (7 * MIB, 8), (60 * MIB, 1)]:
        blocks = [filled(nbytes) for _ in range(count)]
        del blocks
    assert page_faults() - faults < 25


def test_scattered_pages_make_a_large_block_without_faults(leased):
    warm_up(8 * MIB, 16)
    blocks = [filled(8 * MIB, index) for index in range(16)]
    del blocks[::2]
    before, faults = resident_bytes(), page_faults()
    large = filled(40 * MIB, 99)
    assert page_faults() - faults < 10  # It takes 20 huge pages.
    assert resident_bytes() - before < MIB
    assert [block.aminmax() for block in [*blocks, large]] == [
        (value, value) for value in [*range(1, 16, 2), 99]
    ]


def test_the_optimizer_and_the_next_step_reuse_pages_without_faults(tmp_path):
    _C.trim_block_pool(0)
    offloader = offloader_for("cpu", tmp_path)
    with offloader:
        warm_up(4 * MIB, 16)
    assert not pool_is_serving()
    faults, cached = page_faults(), pool_cached_bytes()
    update = filled(32 * MIB)
    assert pool_cached_bytes() <= cached - 32 * MIB
    del update
    with offloader:
        filled(48 * MIB)
    assert page_faults() - faults < 20


def test_pool_stops_serving_without_a_lease_once_its_cache_is_empty():
    _C.trim_block_pool(0)
    before = pool_live_bytes()
    _block = filled(MIB)
    assert pool_live_bytes() == before


def test_cache_is_given_back_when_training_stops_even_if_a_graph_survives(leased):
    warm_up(4 * MIB, 16)
    survivor = filled(16 * MIB)
    before, deadline = resident_bytes(), time.monotonic() + 60
    while pool_cached_bytes() > 0:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    del survivor
    assert pool_cached_bytes() == 0
    assert before - resident_bytes() >= 63 * MIB


def test_trim_keeps_what_it_is_told_to(leased):
    warm_up(MIB, 64)
    _C.trim_block_pool(20 * MIB)
    assert 18 * MIB <= pool_cached_bytes() <= 20 * MIB
    _C.trim_block_pool(2**64 - 1)
    assert pool_cached_bytes() >= 18 * MIB


def test_peak_is_the_most_that_was_live_since_it_was_last_taken(leased):
    before = pool_live_bytes()
    _C.take_block_pool_peak()
    _kept = filled(MIB)
    filled(8 * MIB)
    assert _C.take_block_pool_peak() == before + 9 * MIB
    assert _C.take_block_pool_peak() == before + MIB


@pytest.mark.parametrize("seed", range(3))
def test_random_blocks_stay_intact_and_the_cache_is_bounded_and_resident(seed, leased):
    choose, blocks, high_water = random.Random(seed), [], pool_live_bytes()
    for turn in range(600):
        if len(blocks) > choose.randrange(40):
            block, value = blocks.pop(choose.randrange(len(blocks)))
            assert value is None or block[::4096].aminmax() == (value, value)
            del block
        else:
            nbytes = int(2 ** choose.uniform(17, 24))
            if choose.random() < 0.1:
                blocks.append((torch.empty(nbytes, dtype=torch.uint8), None))
            else:
                value = choose.choice([0, turn % 256])  # Linux drops pages of zeros when it can.
                blocks.append((filled(nbytes, value), value))
        _, live, cached = _C.block_pool_stats()
        high_water = max(high_water, live)
        assert live + cached <= high_water + SLACK_BYTES
        if turn % 200 == 199:
            before = resident_bytes()
            _C.trim_block_pool(0)
            high_water = live
            assert before - resident_bytes() == pytest.approx(cached, abs=MIB)


def test_threads_never_share_a_block(leased):
    def work(value):
        choose, blocks = random.Random(value), []
        for _ in range(100):
            blocks.append(filled(int(2 ** choose.uniform(17, 23)), value))
            if len(blocks) > 4:
                assert blocks.pop(choose.randrange(5))[::4096].aminmax() == (value, value)

    before = pool_live_bytes()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(1, 5)))
    assert pool_live_bytes() == before


def test_mappings_stay_well_below_the_systems_limit(leased):
    def mappings():
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    before = mappings()
    live = pool_live_bytes()
    torch.empty(128 << 10, dtype=torch.uint8)  # Left unwritten, so the rest need no memory.
    blocks = [torch.empty(128 << 10, dtype=torch.uint8) for _ in range(20_000)]
    assert 0 < pool_live_bytes() - live <= 16_384 * (128 << 10)
    del blocks[::2]
    assert mappings() - before < 16_384


def test_unwritten_pages_stay_out_of_resident_memory_and_forks_and_limits_work():
    run_code(
        """
        import os, resource, psutil, torch
        from test_arena import MIB, _C, filled, pool_cached_bytes, resident_bytes, warm_up

        torch.set_num_threads(1)
        lease = _C.lease_block_pool()

        def growth_from_a_sixteenth_of_each_row(rows, count):
            before = resident_bytes()
            blocks = [torch.empty(rows, 32768) for _ in range(count)]
            for block in blocks:
                block[:, :2048] = 1
            return resident_bytes() - before

        def assert_near_plain():
            for rows, count in [(1024, 1), (8, 128)] * 3:
                assert growth_from_a_sixteenth_of_each_row(rows, count) < 16 * MIB

        filled(MIB // 2)
        assert_near_plain()
        warm_up(4 * MIB, 16)
        assert_near_plain()

        kept = filled(4 * MIB, 7)
        if (child := os.fork()) == 0:
            inherited = pool_cached_bytes()
            warm_up(4 * MIB, 4)
            os._exit(0 if inherited == 0 and kept.aminmax() == (7, 7) else 1)
        assert os.waitpid(child, 0)[1] == 0

        for kind, field in [(resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms")]:
            warm_up(4 * MIB, 32)
            used = getattr(psutil.Process().memory_info(), field)
            unlimited = resource.getrlimit(kind)
            resource.setrlimit(kind, (used + 16 * MIB, unlimited[1]))
            for nbytes, count in [(120 * MIB, 1), (MIB, 120), (30 * MIB, 4), (136 * MIB, 1)] * 2:
                blocks = [filled(nbytes) for _ in range(count)]
                del blocks
            try:
                filled(512 * MIB)
            except RuntimeError as error:
                assert "allocate memory" in str(error)
            else:
                raise AssertionError("the limit does not hold")
            resource.setrlimit(kind, unlimited)
        """,
        cwd=Path(__file__).parent,
    )


def test_pool_keeps_the_profilers_memory_events(tmp_path):
    profile = torch.profiler.profile(profile_memory=True, acc_events=True)
    with offloader_for("cpu", tmp_path), profile:
        torch.empty(MIB)
    usage = {event.name: event.cpu_memory_usage for event in profile.events()}
    assert usage == {"aten::empty": 4 * MIB, "[memory]": -4 * MIB}


def test_pool_reports_an_impossible_allocation_as_torch_does(tmp_path):
    with offloader_for("cpu", tmp_path), pytest.raises(RuntimeError, match="allocate memory"):
        torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_memory_crosses_the_pools_start_and_end():
    run_code(
        """
        import torch, torch_storage_ext as tse

        before = torch.ones(1 << 20).to_mkldnn()
        with tse.ActivationOffloader():
            during = torch.ones(1 << 20).to_mkldnn()
            del before
        assert during.to_dense().sum() == 1 << 20
        del during
        """
    )


def test_pool_yields_to_an_allocator_that_the_user_installed():
    run_code(
        """
        import ctypes, os, torch, torch_storage_ext as tse

        (path,) = {line.split()[-1] for line in open("/proc/self/maps") if "/libc10.so" in line}
        c10 = ctypes.CDLL(path)
        get_mobile = c10._ZN3c1028GetDefaultMobileCPUAllocatorEv
        get_mobile.restype = ctypes.c_void_p
        c10._ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh(ctypes.c_void_p(get_mobile()), 0)

        x = torch.ones(1 << 20, requires_grad=True)
        with tse.ActivationOffloader() as offloader:
            loss = (x + 1).sin().sum()
            assert tse._C.block_pool_stats() == (False, 0, 0)
        offloader.synchronize()
        loss.backward()
        assert torch.equal(x.grad, (x + 1).cos())
        """
    )
