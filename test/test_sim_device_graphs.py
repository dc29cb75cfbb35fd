"""The capture of a graph on the simulated device forbids what CUDA's does, and keeps its memory."""

import contextlib

import pytest
import torch

import sim_device
from sim_device.graphs import capture

pytestmark = pytest.mark.sim

MIB = 2**20


@pytest.fixture(autouse=True)
def empty_device():
    # An earlier test may have left something alive, so these use the device that few others do.
    with torch.accelerator.device_index(1):
        yield


def block(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="sim")


def test_stream_captures_in_backward_too_and_so_does_one_that_waits_for_it():
    seen = []
    with capture():
        side = torch.Stream()
        y = torch.ones(4, device="sim", requires_grad=True)
        y.register_hook(lambda _: seen.append(torch.sim.is_current_stream_capturing()))
        y.sum().backward()
        for _ in range(2):
            with side:
                seen.append(torch.sim.is_current_stream_capturing())
            side.wait_stream(torch.accelerator.current_stream())
    assert seen == [True, False, True]
    with side:
        assert not torch.sim.is_current_stream_capturing()


@pytest.mark.skipif(not hasattr(torch.Stream, "is_capturing"), reason="this torch cannot ask")
def test_torchs_own_stream_says_so_too():
    with capture():
        stream = torch.accelerator.current_stream()
        assert stream.is_capturing()
    assert not stream.is_capturing()


@pytest.mark.parametrize(
    "action",
    [
        lambda event: event.query(),
        lambda event: event.synchronize(),
        lambda event: event.elapsed_time(event),
        lambda _: torch.accelerator.current_stream().query(),
        lambda _: torch.accelerator.current_stream().synchronize(),
        lambda _: torch.accelerator.synchronize(),
        lambda _: torch.accelerator.empty_cache(),
        lambda _: block(1).item(),
        lambda _: block(1).cpu(),
        lambda _: capture().__enter__(),
    ],
)
def test_query_or_wait_raises_and_spoils_the_capture(action):
    event = torch.Event(enable_timing=True)
    event.record()
    with (
        pytest.raises(RuntimeError, match="the capture has failed"),
        capture(),
        pytest.raises(RuntimeError, match="not permitted while a stream is capturing"),
    ):
        action(event)
    assert event.query()


@pytest.mark.parametrize("joins", [True, False])
def test_work_on_a_side_stream_must_be_waited_for(joins):
    failure = pytest.raises(RuntimeError, match="nothing waited for the work on stream")
    with contextlib.nullcontext() if joins else failure, capture():
        main, side = torch.accelerator.current_stream(), torch.Stream()
        side.wait_stream(main)
        with side:
            block(1).neg_()
        if joins:
            main.wait_stream(side)


def test_pool_serves_only_its_capture_and_stays_until_the_graph_dies():
    with sim_device.capacity(30 * MIB):
        with capture() as graph:
            stream = torch.accelerator.current_stream()
            for _ in range(2):
                block(20 * MIB)
        (segment,) = (each for each in torch.sim.memory_snapshot() if each["device"] == 1)
        assert segment["segment_pool_id"] != (0, 0)
        with stream, pytest.raises(torch.OutOfMemoryError):
            block(20 * MIB)
        assert (torch.sim.memory_allocated(), torch.sim.memory_reserved()) == (0, 20 * MIB)
        del graph
        assert block(30 * MIB).numel() == 30 * MIB


def test_request_that_does_not_fit_releases_nothing_during_a_capture():
    with sim_device.capacity(30 * MIB), capture():
        with torch.Stream():
            block(20 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            block(20 * MIB)
