"""What the simulated driver costs the host, and what it counts."""

import contextlib
import threading

import pytest
import torch

import sim_device
from sim_device import Costs, llama

pytestmark = pytest.mark.sim

M = 1024  # A MiB, in the miniature H100.
MS = 1e-3


@pytest.fixture(autouse=True)
def miniature_h100():
    # An earlier test may have left something alive, so these use the device that few others do.
    with torch.accelerator.device_index(1), llama.h100():
        sim_device.reset_counters()
        yield


def block(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="sim")


def pinned(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)


@contextlib.contextmanager
def taking(seconds):
    began = sim_device.now()
    yield
    assert sim_device.now() - began == pytest.approx(seconds, rel=0.01, abs=1e-9)


def work_for(seconds, tensor):
    def idle(_):
        pass

    sim_device.launch(idle, writes=[tensor], flops=seconds * llama.h100_rates().flops_per_second)


def test_segment_costs_time_to_reserve_and_release_but_not_to_reuse():
    with taking(2 * MS):
        block(100 * M), block(M)
    with taking(0):
        block(100 * M)
    with taking(2 * MS):
        torch.sim.empty_cache()
    counters = sim_device.counters()
    assert (counters.segments_reserved, counters.segments_released) == (2, 2)
    assert counters.driver_calls == 4


def test_each_page_costs_time_to_map_and_unmap():
    with sim_device.expandable_segments():
        with taking(5 * 0.2 * MS):
            block(90 * M)
        with taking(0.2 * MS):
            block(110 * M)
        with taking(6 * 0.2 * MS):
            torch.sim.empty_cache()
    counters = sim_device.counters()
    assert (counters.maps, counters.unmaps, counters.driver_calls) == (2, 1, 3)


@pytest.mark.parametrize(("expandable", "seconds"), [(False, 31 * MS), (True, 10.2 * MS)])
def test_release_first_waits_for_the_device_and_unmapping_for_its_stream(expandable, seconds):
    with sim_device.expandable_segments(expandable):
        freed = block(20 * M)
        with torch.Stream():
            kept = block(64)
            work_for(30 * MS, kept)
        work_for(10 * MS, freed)
        del freed
        with taking(seconds):
            torch.sim.empty_cache()
        torch.accelerator.synchronize()


def test_pinning_a_miniature_gibibyte_costs_what_a_real_one_does_and_only_once():
    with taking(0.36 * 2**30 / 1e9):
        pinned(1024 * M)
    with taking(0):
        pinned(1000 * M)
        sim_device.empty_caches()
    counters = sim_device.counters()
    assert counters.bytes_pinned == counters.bytes_unpinned == 1024 * M


def test_pinning_on_another_thread_holds_up_the_step_too():
    thread = threading.Thread(target=pinned, args=[1024 * M])
    with taking(0.36 * 2**30 / 1e9):
        thread.start()
        thread.join()


def test_unpinning_waits_for_the_device_and_leaves_a_block_that_is_being_copied():
    source, busy = block(64), pinned(64)
    pinned(128)
    work_for(10 * MS, source)
    busy.copy_(source, non_blocking=True)
    del busy
    with taking(10 * MS):
        sim_device.empty_caches()
    assert sim_device.counters().bytes_unpinned == 128


def test_snapshot_costs_time_for_each_block():
    _kept = [block(64) for _ in range(10)]
    blocks = sum(len(segment["blocks"]) for segment in torch.sim.memory_snapshot())
    with taking(blocks * Costs().snapshot_seconds_per_block):
        torch.sim.memory_snapshot()
    assert sim_device.counters().snapshots == 2


def test_costs_can_be_turned_off_and_a_negative_one_is_refused():
    with sim_device.costs(sim_device.NO_COSTS), taking(0):
        block(M), pinned(M)
    with pytest.raises(ValueError, match="page_seconds must be 0 or more"):
        sim_device.costs(Costs(page_seconds=-1))


def test_failure_counts_even_if_the_retry_succeeds_and_the_peak_outlives_torchs():
    block(2**26)
    torch.sim.empty_cache()
    torch.sim.reset_peak_memory_stats()
    with sim_device.capacity(30 * M):
        block(20 * M)
        block(30 * M)
    counters = sim_device.counters()
    assert (counters.failed_allocations, counters.peak_reserved_bytes) == (1, 2**26)


def test_library_takes_only_free_memory_and_the_allocator_then_lacks_it():
    with sim_device.capacity(100 * M):
        block(60 * M)
        with (
            pytest.raises(RuntimeError, match=f"needs {50 * M} bytes of sim:1, but {40 * M} are"),
            sim_device.library_memory(50 * M),
        ):
            pass
        with sim_device.library_memory(40 * M):
            assert torch.sim.mem_get_info() == (0, 100 * M)
            assert torch.sim.memory_reserved() == 60 * M
            with pytest.raises(torch.OutOfMemoryError, match=f"libraries hold {40 * M}"):
                block(62 * M)
        assert torch.sim.mem_get_info() == (100 * M, 100 * M)
