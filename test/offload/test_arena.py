"""The arena, which users know as the block pool."""

import sys

import pytest
import torch

from offload_support import MIB, chain, leaf, no_cycle_collector, offloader_for
from support import run_code
from torch_storage_ext import _C

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def pool_is_serving():
    return _C.block_pool_stats()[0]


def pool_cached_bytes():
    return _C.block_pool_stats()[2]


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
    assert pool_cached_bytes() == 0


def test_pool_can_be_switched_off(tmp_path):
    with offloader_for("cpu", tmp_path, block_pool=False):
        assert not pool_is_serving()


def test_pool_reuses_blocks_and_caches_at_most_32_mib(tmp_path):
    with offloader_for("cpu", tmp_path):
        blocks = [torch.empty(MIB) for _ in range(20)]
        addresses = {block.data_ptr() for block in blocks}
        del blocks
        assert pool_cached_bytes() == 32 * MIB
        reused = torch.empty(MIB)
        assert reused.data_ptr() in addresses
        assert pool_cached_bytes() == 28 * MIB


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
