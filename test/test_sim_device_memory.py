"""The simulated device's allocator follows the rules of CUDA's, and so fragments as that does."""

import contextlib
import itertools
import random

import pytest
import torch

import sim_device

pytestmark = pytest.mark.sim

# The sizes are cut by 1,024, as in the miniature H100. This stands for a MiB.
M = 1024


@pytest.fixture(autouse=True)
def empty_miniature_device():
    # An earlier test may have left something alive, so these use the device that few others do.
    with torch.accelerator.device_index(1), sim_device.allocator_scale(2**20 // M):
        torch.sim.reset_accumulated_memory_stats()
        assert torch.sim.memory_reserved() == 0, "an earlier test has left a tensor on sim:1"
        yield


def block(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="sim")


def stats(*names):
    values = torch.sim.memory_stats()
    found = [values[name if name in values else f"{name}.all.current"] for name in names]
    return found if len(found) > 1 else found[0]


def busy_side_stream(tensor):
    side = torch.Stream()
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        tensor.neg_()
    tensor.record_stream(side)
    return side


class TestSegments:
    @pytest.mark.parametrize("scale", [1, 1024])
    @pytest.mark.parametrize(
        ("requested", "allocated", "reserved", "pool"),
        [
            (1, 1, 2, "small"),
            (1.5, 1.5, 20, "large"),
            (9.5, 9.5, 20, "large"),
            (10, 10, 10, "large"),
            (10.5, 10.5, 12, "large"),
            (11, 12, 12, "large"),  # One MiB is not worth splitting off.
        ],
    )
    def test_size_chooses_the_pool_and_segment(self, requested, allocated, reserved, pool, scale):
        mib = 2**20 // scale
        with sim_device.allocator_scale(scale):
            _kept = block(int(requested * mib))
        assert stats("requested_bytes", "allocated_bytes", "inactive_split_bytes") == [
            requested * mib,
            allocated * mib,
            (reserved - allocated) * mib,
        ]
        assert stats(f"reserved_bytes.{pool}_pool.current", "segment") == [reserved * mib, 1]

    @pytest.mark.parametrize(("scale", "unit"), [(1, 512), (4, 128), (1024, 64)])
    def test_requests_round_up_and_share_a_segment(self, scale, unit):
        with sim_device.allocator_scale(scale):
            first, second = block(1), block(unit + 1)
        assert first.data_ptr() % unit == 0
        assert second.data_ptr() - first.data_ptr() == unit
        assert stats("allocated_bytes", "requested_bytes", "segment") == [3 * unit, unit + 2, 1]

    def test_smallest_free_block_wins_and_then_the_oldest(self):
        blocks = [block(size * M) for size in (16, 12, 12, 10)]
        addresses = [x.data_ptr() for x in blocks]
        del blocks
        taken = [block(11 * M) for _ in range(3)]
        assert [x.data_ptr() for x in taken] == [addresses[1], addresses[2], addresses[0]]

    def test_small_request_leaves_large_blocks_alone(self):
        block(20 * M)
        block(M)
        assert stats("reserved_bytes") == 22 * M

    def test_free_neighbours_merge(self):
        first, second, third, fourth = (block(5 * M) for _ in range(4))
        address = first.data_ptr()
        del first, third
        assert stats("inactive_split", "inactive_split_bytes") == [2, 10 * M]
        del second
        assert stats("inactive_split", "inactive_split_bytes") == [1, 15 * M]
        assert block(15 * M).data_ptr() == address
        del fourth
        assert stats("inactive_split", "inactive_split_bytes", "segment") == [0, 0, 1]

    def test_emptying_the_cache_keeps_a_segment_that_is_partly_in_use(self):
        block(40 * M)
        kept = block(2 * M)
        block(50 * M)
        torch.sim.empty_cache()
        assert stats("reserved_bytes", "inactive_split_bytes") == [40 * M, 38 * M]
        del kept
        torch.sim.empty_cache()
        assert stats("reserved_bytes", "segment.all.freed") == [0, 2]

    def test_block_that_another_stream_uses_stays_active_until_a_later_request(self):
        x = block(10 * M)
        side = busy_side_stream(x)
        del x
        side.synchronize()
        assert stats("allocated_bytes", "active_bytes", "active") == [0, 10 * M, 1]
        block(1)
        assert stats("active_bytes", "active") == [0, 0]

    def test_segment_from_another_scale_serves_no_request(self):
        with sim_device.allocator_scale(1):
            _kept = block(1)
        block(1)
        assert stats("reserved_bytes") == 2 * 2**20 + 2 * M


class TestSplitBlocks:
    def test_each_is_filled_with_nan_and_its_neighbours_are_not(self):
        first, second, third = (torch.ones(64, device="sim") for _ in range(3))
        address = second.data_ptr()
        del second
        halves = [torch.empty(32, device="sim") for _ in range(2)]
        assert [half.data_ptr() for half in halves] == [address, address + 128]
        assert torch.cat(halves).isnan().all()
        assert (first + third).tolist() == [2] * 64

    def test_neighbours_do_not_race_and_a_report_counts_from_the_blocks_start(self):
        first, second = block(64), block(64)
        side = busy_side_stream(second)
        first.neg_()
        assert sim_device.take_reports() == []
        second[8:].neg()
        (report,) = sim_device.take_reports()
        assert "reads bytes [8, 64)" in report
        side.synchronize()


class TestRunningOut:
    def test_request_past_the_capacity_fails_after_one_retry(self):
        with sim_device.capacity(20 * M):
            kept = [block(10 * M), block(10 * M)]
            with pytest.raises(torch.OutOfMemoryError, match="out of memory: a request for 1 "):
                block(1)
            assert stats("num_alloc_retries", "num_ooms") == [1, 1]
            assert torch.sim.max_memory_allocated() == torch.sim.memory_allocated() == 20 * M
            kept.pop()
            block(1)
        assert block(40 * M).numel() == 40 * M

    def test_free_segments_are_released_and_the_host_waits_for_the_device(self):
        with sim_device.capacity(30 * M):
            block(20 * M).neg_()
            block(30 * M)
        assert stats("num_alloc_retries", "num_ooms", "reserved_bytes") == [1, 0, 30 * M]
        assert sim_device.counters().host_blocks == 1

    def test_that_wait_orders_no_stream(self):
        x = block(10 * M).neg_()
        block(10 * M)
        torch.sim.empty_cache()
        with torch.Stream():
            x.neg()
        (report,) = sim_device.take_reports()
        assert report.startswith("race")
        torch.accelerator.synchronize()

    def test_host_waits_for_a_block_that_another_stream_still_uses(self):
        with sim_device.capacity(10 * M):
            busy_side_stream(block(10 * M))
            block(10 * M)
        assert (sim_device.counters().host_blocks, stats("num_alloc_retries")) == (1, 1)

    @pytest.mark.parametrize("expandable", [False, True])
    def test_stranded_memory_is_lost_unless_segments_are_expandable(self, expandable):
        with sim_device.capacity(100 * M), sim_device.expandable_segments(expandable):
            block(80 * M)
            _first, middle, _last = block(2 * M), block(76 * M), block(2 * M)
            del middle
            with contextlib.suppress(torch.OutOfMemoryError), torch.Stream():
                block(40 * M)
            assert stats("num_ooms") == (0 if expandable else 1)

    def test_block_cached_earlier_does_not_get_past_a_smaller_capacity(self):
        _kept = block(2 * M)
        with sim_device.capacity(10 * M), pytest.raises(torch.OutOfMemoryError):
            block(9 * M)

    def test_other_processes_take_from_what_is_free(self):
        with sim_device.capacity(50 * M), sim_device.other_processes(30 * M):
            block(12 * M)
            assert torch.sim.mem_get_info() == (8 * M, 50 * M)
            with pytest.raises(torch.OutOfMemoryError, match=f"other processes hold {30 * M}"):
                block(22 * M)
            assert torch.sim.mem_get_info("sim:1") == (20 * M, 50 * M)
        assert torch.sim.mem_get_info(device=1) == (80 * 2**30, 80 * 2**30)

    @pytest.mark.skipif(torch.__version__ < "2.10", reason="get_memory_info came with torch 2.10")
    def test_torch_accelerator_gives_the_same_free_memory(self):
        block(M)
        assert torch.accelerator.get_memory_info(1) == (80 * 2**30 - 2 * M, 80 * 2**30)

    def test_fraction_bounds_new_segments_of_one_device_and_hides_from_free_memory(self):
        with sim_device.capacity(100 * M):
            block(60 * M)
            torch.sim.set_per_process_memory_fraction(0.5)
            assert [torch.sim.get_per_process_memory_fraction(i) for i in (0, 1)] == [1, 0.5]
            block(60 * M)
            with pytest.raises(torch.OutOfMemoryError, match=r"fraction of 0\.5"):
                block(62 * M)
            assert torch.sim.mem_get_info() == (100 * M, 100 * M)
            _kept = block(50 * M)
            with pytest.raises(torch.OutOfMemoryError):
                block(1)


class TestExpandableSegments:
    @pytest.fixture(autouse=True)
    def expandable(self):
        with sim_device.expandable_segments():
            yield

    def test_blocks_lie_end_to_end_and_only_whole_pages_are_counted(self):
        first, second, _small = block(19 * M), block(11 * M), block(64)
        assert second.data_ptr() == first.data_ptr() + 19 * M
        assert stats("allocated_bytes", "reserved_bytes") == [30 * M + 64, 42 * M]
        assert stats("segment", "inactive_split", "inactive_split_bytes") == [0, 0, 0]

    def test_free_pages_are_unmapped_and_the_lowest_hole_is_filled_first(self):
        _first, middle, _last = block(10 * M), block(60 * M), block(10 * M)
        address = middle.data_ptr()
        del middle
        torch.sim.empty_cache()
        assert stats("reserved_bytes") == 40 * M
        assert block(25 * M).data_ptr() == address
        assert stats("reserved_bytes") == 60 * M

    def test_block_that_could_grow_is_kept_for_later(self):
        first, _second = block(10 * M), block(7 * M)
        address = first.data_ptr()
        del first
        assert block(2 * M).data_ptr() == address

    def test_retry_uses_a_block_that_it_waited_for_with_no_new_page(self):
        with sim_device.capacity(20 * M):
            _first, second = block(10 * M), block(10 * M)
            address = second.data_ptr()
            busy_side_stream(second)
            del second
            assert block(5 * M).data_ptr() == address
            assert stats("num_alloc_retries") == 1


class TestSwitchingTheOption:
    @pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch may lack these functions")
    def test_torchs_own_setter_switches_it_and_a_block_puts_it_back(self):
        with sim_device.expandable_segments(None):
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
            block(30 * M)
            assert stats("reserved_bytes", "segment") == [40 * M, 0]
        assert torch._C._accelerator_getAllocatorSettings() == ""
        block(30 * M)
        assert stats("reserved_bytes", "segment") == [70 * M, 1]

    def test_unsetting_turns_it_off(self):
        with sim_device.expandable_segments():
            sim_device.unset_allocator_options()
            block(30 * M)
        assert stats("segment") == 1

    def test_fixed_segment_stays_and_serves_the_best_fit_exactly(self):
        old = torch.ones(M, device="sim")
        with sim_device.expandable_segments():
            grown = block(22 * M)
            inside = block(15 * M + M // 2)
            assert inside.data_ptr() == old.data_ptr() + 4 * M
            assert stats("reserved_bytes", "inactive_split_bytes") == [60 * M, M // 2]
        segments = [each for each in torch.sim.memory_snapshot() if each["device"] == 1]
        kinds = {each["address"]: each["is_expandable"] for each in segments}
        assert kinds == {old.data_ptr(): False, grown.data_ptr(): True}
        assert old.sum() == M

    def test_expandable_blocks_serve_only_while_it_is_on(self):
        with sim_device.expandable_segments():
            address = block(20 * M).data_ptr()
        fixed = block(20 * M)
        assert fixed.data_ptr() != address
        with sim_device.expandable_segments():
            assert block(20 * M).data_ptr() == address

    def test_it_has_no_effect_on_a_device_that_lacks_them(self):
        with sim_device.no_expandable_segments(), sim_device.expandable_segments():
            block(30 * M)
        assert stats("reserved_bytes", "segment") == [30 * M, 1]


def assert_snapshot_shows(live):
    segments = [each["blocks"] for each in torch.sim.memory_snapshot() if each["device"] == 1]
    blocks = list(itertools.chain(*segments))
    used = {each["address"] for each in blocks if each["state"] == "active_allocated"}
    assert used == {x.data_ptr() for x in live}
    assert sum(each["size"] for each in blocks) == stats("reserved_bytes")
    for before, after in itertools.chain(*map(itertools.pairwise, segments)):
        assert before["address"] + before["size"] <= after["address"]


@pytest.mark.parametrize("expandable", [False, True, "at times"])
@pytest.mark.parametrize("seed", range(3))
def test_random_requests_never_overlap_and_the_statistics_add_up(seed, expandable):
    choose, live = random.Random(seed), []
    with sim_device.capacity(400 * M):
        for step in range(600):
            if live and choose.random() < 0.4:
                live.pop(choose.randrange(len(live)))
            else:
                expands = choose.random() < 0.5 if expandable == "at times" else expandable
                with (
                    contextlib.suppress(torch.OutOfMemoryError),
                    sim_device.expandable_segments(expands),
                ):
                    live.append(block(int(2 ** choose.uniform(0, 17))))
            spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in live)
            assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
            assert stats("requested_bytes") == sum(x.nbytes for x in live)
            if step % 50 == 0:
                assert_snapshot_shows(live)
            if step % 50 == 0 and not expandable:
                torch.sim.empty_cache()
                assert stats("reserved_bytes") == sum(stats("active_bytes", "inactive_split_bytes"))
        assert stats("num_alloc_retries") > stats("num_ooms") > 0
        assert torch.sim.max_memory_reserved() <= 400 * M
        live.clear()
        torch.sim.empty_cache()
        assert stats("reserved_bytes", "segment", "inactive_split", "active") == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sim_device.capacity(-1), ValueError, "capacity must be from 0"),
        (lambda: sim_device.other_processes(-1), ValueError, "others hold must be from 0"),
        (lambda: sim_device.allocator_scale(3), ValueError, "power of two"),
        (lambda: torch.sim.set_per_process_memory_fraction(1), TypeError, "must be a float"),
        (lambda: torch.sim.set_per_process_memory_fraction(1.5), ValueError, "from 0 to 1"),
        (lambda: torch.sim.mem_get_info(2), ValueError, "sim:0 and sim:1"),
    ],
)
def test_bad_setting_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
