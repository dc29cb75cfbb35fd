"""Spill files: where they go, what is in them, and what happens when the disk fails."""

import errno
import io
import itertools
import os
import resource
import stat
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import torch_storage_ext as tse
from offload_support import (
    MIB,
    assert_identical,
    assert_same_as_plain,
    chain,
    leaf,
    offloader_for,
    round_trip,
    spill_files,
)
from torch_storage_ext import _C
from torch_storage_ext.offload._disk import directory, spill_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def train(context, device="cpu", size=50_000):
    x = leaf(device, size)
    with context:
        loss = chain(x, 4)
    context.synchronize()
    loss.backward()
    return [x.grad]


@pytest.fixture
def file_calls(monkeypatch):
    """Set `.hook` to stand between a spill file and each of its reads and writes."""

    class HookedFile(io.FileIO):
        hook = staticmethod(lambda kind, call, memory: call(memory))

        def write(self, memory):
            return HookedFile.hook("write", super().write, memory)

        def readinto(self, memory):
            return HookedFile.hook("read", super().readinto, memory)

    monkeypatch.setattr(spill_file, "FileIO", HookedFile)
    return HookedFile


def test_spill_file_is_private_nameless_and_direct(tmp_path):
    with offloader_for("cpu", tmp_path) as offloader:
        _loss = chain(leaf("cpu", 50_000), 2)
    offloader.synchronize()
    (file,) = spill_files(tmp_path)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert file.stat().st_nlink == 0  # So not even kill -9 can leave it behind.
    assert list(tmp_path.iterdir()) == []
    flags = int(Path(f"/proc/self/fdinfo/{file.name}").read_text().split()[3], 8)
    assert flags & os.O_DIRECT
    assert flags & os.O_CLOEXEC


@pytest.mark.parametrize("block_pool", [True, False])
def test_nothing_from_outside_the_storage_reaches_the_disk(block_pool, tmp_path):
    def on_used_memory():
        torch.full((MIB,), 0xEE, dtype=torch.uint8)
        return [torch.ones(895_001, dtype=torch.uint8)]

    contents = []
    _C.trim_block_pool(0)  # While it has free pages, the pool serves unasked.
    offloader = offloader_for("cpu", tmp_path, block_pool=block_pool)
    synchronize = offloader.synchronize
    offloader.synchronize = lambda: (
        synchronize(),
        contents.append(spill_files(tmp_path)[0].read_bytes()),
    )
    (restored,) = round_trip(offloader, on_used_memory, "cpu")
    assert contents[0].strip(b"\0") == bytes(restored.tolist()) == b"\1" * 895_001


@pytest.mark.parametrize("block_pool", [True, False])
def test_sizes_of_every_alignment_round_trip(block_pool, tmp_path):
    data = torch.randint(256, (9 * MIB,), dtype=torch.uint8)
    sizes = [1, 4095, 4096, 4097, 8192, MIB, MIB + 1, 8 * MIB + 5000]
    _C.trim_block_pool(0)
    offloader = offloader_for("cpu", tmp_path, block_pool=block_pool)
    restored = round_trip(offloader, lambda: [data[:size].clone() for size in sizes], "cpu")
    assert offloader.stats.bytes_restored == sum(sizes)
    assert all(torch.equal(got, data[:size]) for got, size in zip(restored, sizes, strict=True))


def test_large_activations_need_no_bounce_buffer_either_way(tmp_path, file_calls):
    calls = []

    def hook(kind, call, memory):
        calls.append((kind, len(memory)))
        return call(memory)

    file_calls.hook = hook
    train(offloader_for("cpu", tmp_path), size=MIB)
    assert calls == [("write", 4 * MIB)] * 4 + [("read", 4 * MIB)] * 4


def test_storage_above_2_gib_round_trips(tmp_path):
    size, marks = 2**31 + 12_345, [0, 2**31 - 1, 2**31, 2**31 + 12_344]

    def huge():
        tensor = torch.zeros(size, dtype=torch.uint8)
        tensor[marks] = 7
        return [tensor]

    offloader = offloader_for("cpu", tmp_path)
    (restored,) = round_trip(offloader, huge, "cpu")
    assert offloader.stats.bytes_restored == size
    assert restored[marks].tolist() == [7] * 4
    assert torch.count_nonzero(restored) == 4


def test_full_disk_keeps_tensors_in_memory_and_warns_once(device, tmp_path):
    offloader = offloader_for(device, tmp_path, host_bytes=0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))  # Room for one and a half.
    try:
        with pytest.warns(RuntimeWarning, match="could not write activations.*too large") as caught:
            assert_same_as_plain(lambda context: train(context, device), offloader)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(caught) == 1
    assert offloader.stats.bytes_to_disk == 200_000
    assert offloader.stats.bytes_kept == ({"write failed": 600_000} if device == "cpu" else {})


def test_directory_that_vanishes_keeps_tensors_in_memory(tmp_path):
    offloader = offloader_for("cpu", tmp_path)
    train(offloader)
    tmp_path.rmdir()
    with pytest.warns(RuntimeWarning, match="No such file or directory"):
        assert_same_as_plain(train, offloader)
    assert offloader.stats.bytes_kept == {"write failed": 800_000}


def test_truncated_spill_file_raises(device, tmp_path):
    x = leaf(device, 50_000)
    with offloader_for(device, tmp_path, host_bytes=0) as offloader:
        loss = chain(x, 4)
    offloader.synchronize()
    os.truncate(spill_files(tmp_path)[0], 300_000)
    with pytest.raises(RuntimeError, match=r"could not read an offloaded activation.*too soon"):
        loss.backward()
    assert x.grad is None


def test_fault_at_each_call_gives_the_right_gradient_or_an_error(device, tmp_path, file_calls):
    torch.manual_seed(0)
    expected = train(offloader_for(device, tmp_path), device)
    outcomes = set()
    for failing_call in itertools.count():
        calls, failed = itertools.count(), []

        def hook(kind, call, memory, calls=calls, failing_call=failing_call, failed=failed):
            if next(calls) != failing_call:
                return call(memory)
            failed.append(kind)
            raise OSError(errno.EIO, "injected")

        file_calls.hook = hook
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                actual = train(offloader_for(device, tmp_path, host_bytes=0), device)
            except RuntimeError as error:
                outcome = "raised" if "injected" in str(error) else error
            else:
                assert_identical(actual[0].cpu(), expected[0].cpu())
                outcome = "warned" if caught else "silent"
        if not failed:
            break
        outcomes.add((*failed, outcome))
    assert outcomes == {("write", "warned"), ("read", "raised")}


@pytest.mark.parametrize("limit", [4096, 1000])
def test_short_reads_and_writes_are_continued(limit, tmp_path, file_calls):
    file_calls.hook = lambda kind, call, memory: call(memory[:limit])
    assert_same_as_plain(train, offloader_for("cpu", tmp_path))


def test_file_system_without_direct_io_works(tmp_path, monkeypatch):
    def refuse(descriptor, command, *flags, fcntl=spill_file.fcntl.fcntl):
        if flags and flags[0] & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no direct I/O here")
        return fcntl(descriptor, command, *flags)

    dropped = []
    monkeypatch.setattr(spill_file.fcntl, "fcntl", refuse)
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: dropped.append(arguments[-1]))
    assert_same_as_plain(train, offloader_for("cpu", tmp_path))
    assert set(dropped) == {os.POSIX_FADV_DONTNEED}


def test_ram_backed_directory_draws_a_warning_and_works():
    with pytest.warns(RuntimeWarning, match="/dev/shm is backed by RAM"):
        offloader = tse.ActivationOffloader(directory="/dev/shm")
    assert_same_as_plain(train, offloader)


def test_default_directory_avoids_a_ram_backed_temporary_directory(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert directory.spill_directory(None) != Path("/dev/shm")
