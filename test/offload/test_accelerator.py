"""The host tier. On the simulated device, any race fails the test that caused it."""

import contextlib
import ctypes
import functools
import re

import pytest
import torch

import sim_device
import torch_storage_ext as tse
from offload_support import (
    Probe,
    assert_same_as_plain,
    chain,
    gradients,
    leaf,
    no_cycle_collector,
    offloader_for,
    round_trip,
)
from sim_device.transformer import Transformer, random_tokens
from torch_storage_ext.compat.torchtune import OffloadActivations
from torch_storage_ext.offload import _setup
from torch_storage_ext.offload._disk import spill_file

SIZE = 1 << 16
UNIT = SIZE * 4


def train(context, device, steps=2):
    x = leaf(device, SIZE)
    for _ in range(steps):
        with context:
            loss = chain(x, 12)
        loss.backward()
    return [x.grad]


def test_default_offloader_leaves_the_disk_alone(accelerator):
    offloader = tse.ActivationOffloader()
    with offloader:
        loss = chain(leaf(accelerator, SIZE), 3).cpu() + chain(leaf("cpu", SIZE), 2)
    offloader.synchronize()
    assert offloader.stats.bytes_offloaded == 3 * UNIT
    assert offloader.stats.bytes_to_disk == 0
    assert offloader.stats.bytes_kept == {"disk not enabled": 2 * UNIT}
    loss.backward()


def test_each_tensor_returns_on_its_own_device(accelerator, tmp_path):
    devices = ["cpu", *(f"{accelerator}:{i}" for i in range(torch.accelerator.device_count()))]
    offloader = tse.ActivationOffloader(directory=tmp_path)
    restored = round_trip(
        offloader, lambda: [torch.full((SIZE,), 2.0, device=d) for d in devices], accelerator
    )
    assert [str(tensor.device) for tensor in restored] == devices
    assert [tensor.sum().item() for tensor in restored] == [2 * SIZE] * len(devices)
    assert offloader.stats.bytes_restored == len(devices) * UNIT
    assert torch.accelerator.current_device_index() == 0


def test_oldest_activations_go_on_to_disk_past_host_bytes(accelerator, tmp_path):
    def run(context):
        x = leaf(accelerator, SIZE)
        with context:
            loss = chain(x, 12)
        context.synchronize()
        loss.backward()
        return [x.grad]

    offloader = offloader_for(accelerator, tmp_path, host_bytes=4 * UNIT)
    assert_same_as_plain(run, offloader)
    assert offloader.stats.bytes_to_disk == 8 * UNIT
    assert offloader.stats.bytes_offloaded == offloader.stats.bytes_restored == 12 * UNIT


@contextlib.contextmanager
def on_stream(stream):
    """Runs the block on `stream`, after the current stream's work and before its next."""
    previous = torch.accelerator.current_stream()
    stream.wait_stream(previous)
    torch.accelerator.set_stream(stream)
    yield
    torch.accelerator.set_stream(previous)
    previous.wait_stream(stream)


def step_on_another_stream(context, device):
    with on_stream(torch.Stream(device)):
        return train(context, device)


def layers_on_two_streams(context, device):
    side, x = torch.Stream(device), leaf(device, SIZE)
    with context:
        hidden = x + 1
        for _ in range(8):
            hidden.record_stream(side)
            with on_stream(side):
                hidden = hidden.sin()
            hidden.record_stream(torch.accelerator.current_stream())
            hidden = hidden.sin()
        loss = hidden.sum()
    del hidden
    loss.backward()
    return [x.grad]


def restored_for_one_stream_and_used_on_another(context, device):
    side, kept = torch.Stream(device), []
    with context:
        with on_stream(side):
            saved = torch.ones(SIZE).to(device)
            first = Probe.apply(leaf(device, 1), lambda saved: kept.append(saved * 2), saved).sum()
            del saved
        second = chain(leaf(device, 1), 1)
    context.synchronize()
    # The nodes of `second` run first, and prefetch what `first` saved, on this stream.
    torch.autograd.backward([first, second])
    del first
    torch.accelerator.synchronize()
    return kept


class NeverReads(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x * 2)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def prefetch_that_is_never_used(context, device):
    x = leaf(device, SIZE)
    with context:
        loss = chain(NeverReads.apply(x), 1)
    context.synchronize()
    loss.backward()
    return [x.grad]


PROGRAMS = [
    train,
    step_on_another_stream,
    layers_on_two_streams,
    restored_for_one_stream_and_used_on_another,
    prefetch_that_is_never_used,
]


@pytest.mark.parametrize("run", PROGRAMS)
@pytest.mark.parametrize("settings", [{}, {"use_streams": False}, {"host_bytes": 0}], ids=str)
def test_stream_program_matches_plain_autograd(run, settings, accelerator, tmp_path):
    offloader = offloader_for(accelerator, tmp_path, **settings)
    assert_same_as_plain(lambda context: run(context, accelerator), offloader)


def assert_reported(pattern):
    reports = sim_device.take_reports()
    assert any(re.match(pattern, report) for report in reports), reports


# One kind of ordering covers several of the offloader's waits, so the report tells them apart.
MISSING_WAITS = {
    "before a copy out": ("side stream waits", train, "race: a copy to the host .* while aten::"),
    "before a copy back": ("side stream waits", train, "unsafe reuse: a copy to the device"),
    "before freeing a source": ("default stream waits", train, "unsafe free: .* to the host"),
    "before freeing a prefetch": (
        "record_stream",
        prefetch_that_is_never_used,
        "unsafe free: .* a copy to the device",
    ),
    "before use": (
        "side stream waits",
        restored_for_one_stream_and_used_on_another,
        "race: aten::mul .* while a copy to the device",
    ),
    "record_stream": (
        "record_stream",
        restored_for_one_stream_and_used_on_another,
        "unsafe free: memory allocated on stream 0 .* while aten::mul",
    ),
}


@pytest.mark.sim
@pytest.mark.parametrize(("ordering", "run", "report"), MISSING_WAITS.values(), ids=MISSING_WAITS)
def test_missing_wait_is_reported(ordering, run, report):
    with sim_device.ignoring(ordering):
        run(tse.ActivationOffloader(min_bytes=0), "sim")
    assert_reported(report)


@pytest.mark.sim
@pytest.mark.parametrize("allocator", [contextlib.nullcontext, sim_device.no_statistics])
def test_only_a_foreign_allocator_makes_the_device_wait_for_an_unused_prefetch(allocator):
    copy_seconds, x = 1.0, leaf("sim", SIZE)
    with allocator(), sim_device.rates(sim_device.Rates(link_bytes_per_second=UNIT / copy_seconds)):
        offloader = tse.ActivationOffloader(min_bytes=UNIT)
        with offloader:
            loss = NeverReads.apply(x).sum().sin()
        offloader.synchronize()
        torch.accelerator.synchronize()
        began = sim_device.now()
        loss.backward()
        torch.accelerator.current_stream().synchronize()
        waited = sim_device.now() - began >= copy_seconds
    assert waited == (allocator is sim_device.no_statistics)


@pytest.fixture
def disk_accesses_are_checked(monkeypatch):
    """Shows the race detector the disk thread's reads and writes of pinned memory."""

    def reporting(transfer, write):
        def steps(file, memory, position):
            for piece in memory.pieces:
                array = (ctypes.c_char * len(piece)).from_buffer(piece)
                sim_device.host_access(torch.frombuffer(array, dtype=torch.uint8), write=write)
            yield from transfer(file, memory, position)

        return steps

    file = spill_file.SpillFile
    monkeypatch.setattr(file, "write", reporting(file.write, write=False))
    monkeypatch.setattr(file, "read", reporting(file.read, write=True))


@pytest.mark.sim
@pytest.mark.usefixtures("disk_accesses_are_checked")
def test_disk_waits_for_the_device_and_missing_that_wait_is_reported(tmp_path):
    train(offloader_for("sim", tmp_path, host_bytes=0, window_bytes=2 * UNIT), "sim")
    assert sim_device.take_reports() == []
    with sim_device.ignoring("event synchronize"):
        train(offloader_for("sim", tmp_path, host_bytes=0, window_bytes=2 * UNIT), "sim")
    assert_reported("race: host code on the host reads .* while a copy to the host")


def transformer_step(context, model, tokens):
    """Returns the peak device bytes and the virtual seconds."""
    model.zero_grad()
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    sim_device.reset_counters()
    began = sim_device.now()
    with context:
        loss = model(tokens)
    loss.backward()
    counters = sim_device.counters()
    torch.accelerator.synchronize()
    return torch.accelerator.max_memory_allocated(), sim_device.now() - began, counters


@pytest.mark.sim
def test_steady_step_is_small_overlapped_and_never_blocks_the_host():
    others = torch.accelerator.memory_allocated()  # What earlier tests left in torch's caches.
    model, tokens = Transformer(6, 128).to("sim"), random_tokens(8, 128, "sim")
    plain_peak, plain_seconds, _ = transformer_step(contextlib.nullcontext(), model, tokens)
    expected = [grad.cpu() for grad in gradients(model)]
    offloader = OffloadActivations()
    transformer_step(offloader, model, tokens)
    peak, seconds, counters = transformer_step(offloader, model, tokens)
    assert all(map(torch.equal, [grad.cpu() for grad in gradients(model)], expected))
    assert peak - others <= 0.27 * (plain_peak - others)
    assert seconds <= 1.02 * plain_seconds  # Virtual time, so this cannot flake.
    assert counters.host_blocks == 0
    assert counters.pinned_allocations == 0
    assert counters.pinned_bytes <= 1.25 * counters.bytes_to_host


@pytest.mark.sim
@pytest.mark.parametrize("sizes", [[2**18 + 1], [300] * 50, [100_001, 3000, 2**20 + 7, 65_537] * 3])
def test_pinned_memory_is_at_most_a_quarter_more_than_is_used(sizes):
    offloader = tse.ActivationOffloader(min_bytes=0)
    for order in (sizes, sizes[::-1]):
        round_trip(offloader, lambda o=order: [torch.ones(n, device="sim") for n in o], "sim")
    assert 4 * sum(sizes) <= sim_device.counters().peak_pinned_bytes <= 1.25 * 4 * sum(sizes)


@pytest.mark.sim
def test_host_bytes_and_the_window_bound_pinned_memory(tmp_path):
    offloader = offloader_for("sim", tmp_path, host_bytes=4 * UNIT, window_bytes=2 * UNIT)
    with offloader:
        loss = chain(leaf("sim", SIZE), 60)
    loss.backward()
    assert sim_device.counters().peak_pinned_bytes <= 1.25 * (4 + 2 * 2) * UNIT


@pytest.mark.sim
def test_dropping_a_graph_frees_its_device_memory_at_once():
    x = leaf("sim", SIZE)
    with no_cycle_collector():
        before = torch.accelerator.memory_allocated()
        with tse.ActivationOffloader() as offloader:
            loss = chain(x, 12)
        del loss
        assert torch.accelerator.memory_allocated() == before
    assert offloader.stats.bytes_offloaded > 0


@pytest.mark.sim
def test_failed_pinning_falls_back_to_pageable_memory_with_one_warning():
    with sim_device.failing_pinning(), pytest.warns(RuntimeWarning, match="pin") as caught:
        assert_same_as_plain(lambda context: train(context, "sim"), tse.ActivationOffloader())
    assert len(caught) == 1


@pytest.mark.sim
def test_device_without_streams_gets_plain_copies():
    offloader = tse.ActivationOffloader()
    x = leaf("sim", SIZE)
    with sim_device.no_streams(), offloader:
        loss = chain(x, 4)
    offloader.synchronize()
    assert offloader.stats.bytes_offloaded == 4 * UNIT
    assert torch.equal(*(torch.autograd.grad(y, x)[0].cpu() for y in (loss, chain(x, 4))))


@pytest.mark.sim
def test_pinned_memory_is_kept_while_lengths_vary_and_is_given_back_at_the_end():
    offloader, pinned = tse.ActivationOffloader(), set()
    for size in [16 * SIZE] + [SIZE] * 20 + [16 * SIZE]:
        round_trip(offloader, lambda n=size: [torch.ones(n, device="sim") for _ in range(4)], "sim")
        pinned.add(sim_device.counters().bytes_pinned)
    assert len(pinned) == 1
    assert pinned.pop() >= 64 * UNIT
    del offloader
    assert sim_device.counters().pinned_bytes == 0


@pytest.mark.sim
def test_storages_of_odd_sizes_go_on_to_disk_with_no_bounce_buffer(tmp_path, monkeypatch):
    bounced, bounce_blocks = [], spill_file._bounce_blocks
    monkeypatch.setattr(
        spill_file, "_bounce_blocks", lambda nbytes: bounced.append(nbytes) or bounce_blocks(nbytes)
    )
    sizes = [SIZE + 17 * i for i in range(1, 13)]
    offloader = offloader_for("sim", tmp_path, host_bytes=0)
    restored = round_trip(offloader, lambda: [torch.arange(n).to("sim") for n in sizes], "sim")
    assert all(torch.equal(got.cpu(), torch.arange(len(got))) for got in restored)
    assert offloader.stats.bytes_to_disk == 8 * sum(sizes)
    assert sum(bounced) <= 2 * 4096 * len(sizes)  # The last page of each, both ways.


@pytest.mark.sim
@pytest.mark.parametrize("make", [tse.ActivationOffloader, functools.partial(tse.MemoryBudget, 0)])
def test_rank_on_another_device_touches_only_that_device(make, tmp_path):
    with torch.accelerator.device_index(1):
        sim_device.reset_counters()
        offloader = make(host_bytes=0, directory=tmp_path)
        train(offloader, "sim:1")
        assert offloader.stats.bytes_to_disk > 0
        del offloader
        assert sim_device.touched_devices() == {1}


def test_past_half_of_the_hosts_memory_the_rest_goes_to_disk_with_a_warning(
    accelerator, monkeypatch
):
    monkeypatch.setattr(_setup, "available_host_bytes", lambda: 16 * UNIT)
    monkeypatch.setattr(_setup, "local_ranks", lambda: 2)
    offloader = tse.ActivationOffloader()
    with pytest.warns(RuntimeWarning, match="reached 1.0 MiB.*host_bytes=") as caught:
        assert_same_as_plain(lambda context: train(context, accelerator), offloader)
    assert len(caught) == 1
    assert offloader.stats.bytes_to_disk >= offloader.stats.bytes_offloaded - 2 * 4 * UNIT > 0


@pytest.mark.sim
def test_allocator_without_statistics_serves_an_offloader_but_not_a_budget():
    with sim_device.no_statistics():
        assert_same_as_plain(lambda context: train(context, "sim"), tse.ActivationOffloader())
        with pytest.raises(RuntimeError, match="cannot measure the memory of sim:0"):
            train(tse.MemoryBudget("1GiB"), "sim")
