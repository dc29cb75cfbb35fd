"""Moves runs of host bytes to spill files and back, in the background.

The engine calls this from any training thread, and holds no lock while it does.
"""

import contextlib
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch_storage_ext._torch.autograd import profiler_range
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.offload._disk.io_thread import Job
from torch_storage_ext.offload._disk.spill_file import HostBytes, SpillFile, open_files
from torch_storage_ext.offload.stats import OffloadStats, Reason

_FILE_BYTES = 4 << 30
_MAX_OPEN_FILES = 64

# Returns when a device has finished with the memory. It is called on the I/O thread.
WaitForDevice = Callable[[], None] | None
# What keeps the memory alive, and its pieces.
Memory = tuple[object, Sequence[memoryview]]

_current_files: dict[Path, weakref.ref[SpillFile]] = {}


def start_new_files() -> None:
    """Called as a forward pass begins.

    Files are only appended to, and each is kept open by the spills in it. A forward pass gets a
    file of its own, so dropping its graph frees its disk space in one close. With very many live
    graphs, passes share files instead, whichever offloaders they belong to.
    """
    if len(open_files()) < _MAX_OPEN_FILES:
        _current_files.clear()


def _current_file(directory: Path) -> SpillFile:
    reference = _current_files.get(directory)
    file = None if reference is None else reference()
    if file is None or not file.is_open() or file.nbytes >= _FILE_BYTES:
        file = SpillFile(directory)
        _current_files[directory] = weakref.ref(file)
    return file


class Disk:
    """One offloader's use of a directory. `holds_originals` is true for the CPU's activations."""

    def __init__(self, directory: Path, stats: OffloadStats, *, holds_originals: bool) -> None:
        self.directory = directory
        self.stats = stats
        self._holds_originals = holds_originals
        self._has_warned = False
        self._timed_seconds, self._timed_bytes = 0.0, 0

    @outside_dynamo
    def write(self, source: Memory, wait_for_device: WaitForDevice) -> "Spill":
        return Spill(self, HostBytes(*source), wait_for_device)

    @outside_dynamo
    def seconds_per_byte(self) -> float:
        """The rate of the writes since the last call, or of the earlier ones if there were none."""
        rate = self._timed_seconds / self._timed_bytes if self._timed_bytes else 0.0
        self._timed_seconds, self._timed_bytes = rate, int(rate > 0)
        return rate

    def note_write(self, nbytes: int, seconds: float) -> None:
        self._timed_seconds += seconds
        self._timed_bytes += nbytes

    def note_failure(self, nbytes: int, error: Exception) -> None:
        self.stats.bytes_to_disk -= nbytes
        if self._holds_originals:
            self.stats.bytes_offloaded -= nbytes
            self.stats.bytes_kept[Reason.WRITE_FAILED] += nbytes
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"could not write activations to {self.directory}: {error}. Those that cannot be "
                "written stay in memory; gradients are not affected.",
                RuntimeWarning,
                stacklevel=1,
            )

    def wait_for(self, job: Job) -> Exception | None:
        if job.is_done():
            return job.wait()
        began = time.perf_counter()
        with profiler_range("torch_storage_ext::stall"):
            error = job.wait()
        waited = time.perf_counter() - began
        self.stats.stall_seconds += waited
        return error


class Spill:
    """A run of bytes that is in a spill file, or on its way there. Dropping it stops the write."""

    def __init__(self, disk: Disk, source: HostBytes, wait_for_device: WaitForDevice) -> None:
        self._disk = disk
        self._nbytes = nbytes = source.nbytes
        # Emptied by the I/O thread, so that the memory is free the moment that it is written.
        self._unwritten = unwritten = [source]
        self._writing: Job | None = None
        disk.stats.bytes_to_disk += nbytes
        try:
            self._file = _current_file(disk.directory)
        except OSError as error:
            disk.note_failure(nbytes, error)
            return

        def on_success(seconds: float) -> None:
            disk.note_write(nbytes, seconds)
            unwritten.clear()

        self._position, self._space = self._file.reserve(nbytes)
        steps = self._file.write(source, self._position)
        self._writing = Job(_job("disk_write", wait_for_device, steps, on_success))

    @outside_dynamo
    def is_done(self) -> bool:
        job = self._writing
        return job is None or job.is_done()

    @outside_dynamo
    def finish(self) -> None:
        """Waits for the write. If that has failed, the source stays in memory for good."""
        if (job := self._writing) is not None:
            error = self._disk.wait_for(job)
            is_first_to_know, self._writing = self._writing is not None, None
            if error is not None and is_first_to_know:
                self._disk.note_failure(self._nbytes, error)

    @outside_dynamo
    def start_read(self, target: Memory, wait_for_device: WaitForDevice) -> Job:
        steps = self._file.read(HostBytes(*target), self._position)
        return Job(_job("disk_read", wait_for_device, steps))

    @outside_dynamo
    def finish_read(self, job: Job) -> None:
        if (error := self._disk.wait_for(job)) is not None:
            raise RuntimeError(
                f"could not read an offloaded activation of {self._nbytes} bytes back from its "
                f"spill file: {error}"
            ) from error


def _job(
    name: str,
    wait_for_device: WaitForDevice,
    steps: Iterator[None],
    on_success: Callable[[float], None] | None = None,
) -> Iterator[None]:
    if wait_for_device is not None:
        wait_for_device()
    began = time.perf_counter()
    with contextlib.suppress(StopIteration):
        while True:
            with profiler_range(f"torch_storage_ext::{name}"):
                next(steps)
            yield
    if on_success is not None:
        on_success(time.perf_counter() - began)
