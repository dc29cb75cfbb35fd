"""A nameless file that bytes are written to once, past the page cache.

Buffered writes would only move activations from the process into the page cache, which a
container's memory limit counts just the same. Direct I/O avoids that, but needs the address, the
file position and the length to be aligned. What is aligned goes straight from the tensor; the rest
goes through a bounce buffer, padded with zeros, so only the tensor's bytes reach the disk.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from torch_storage_ext import _C

if sys.platform == "linux":
    import fcntl

ALIGNMENT = 4096  # A multiple of every usual logical block size.
# Bounds how long a cancellation or a fork waits, and is far below Linux's 2 GiB limit on one call.
_DIRECT_STEP_BYTES = 8 << 20
_BOUNCE_BYTES = 1 << 20


def round_down(position: int, unit: int = ALIGNMENT) -> int:
    return position - position % unit


def round_up(position: int, unit: int = ALIGNMENT) -> int:
    return round_down(position + unit - 1, unit)


@dataclass(frozen=True)
class HostBytes:
    """Pieces of host memory that count as one run of bytes, and what keeps them alive."""

    owner: object
    pieces: Sequence[memoryview]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.pieces))

    def between(self, start: int, stop: int) -> Iterator[memoryview]:
        for piece in self.pieces:
            if start < len(piece) and stop > 0:
                yield piece[max(start, 0) : stop]
            start, stop = start - len(piece), stop - len(piece)

    def is_aligned_with(self, position: int) -> bool:
        """Whether each piece lies in memory as it will in the file, and they meet at boundaries."""
        for index, piece in enumerate(self.pieces):
            address = ctypes.addressof(ctypes.c_char.from_buffer(piece))
            if (address - position) % ALIGNMENT or (index and position % ALIGNMENT):
                return False
            position += len(piece)
        return True


class SpillFile:
    """Only its user can open it, and the system deletes it when the process ends in any way.

    `write` and `read` are generators for the I/O thread, which is the only one to seek.
    """

    def __init__(self, directory: Path) -> None:
        with tempfile.TemporaryFile(dir=directory) as temporary:
            descriptors = [os.dup(temporary.fileno())]
        self._file = FileIO(descriptors[0], "r+", closefd=False)
        self.close = functools.partial(_close, self._file, descriptors)
        self._close_when_dropped = _C.finalizer(self.close)
        self._direct = _set_direct(self._file.fileno(), True)
        self._released: deque[tuple[int, int]] = deque()
        self._reserving = threading.RLock()
        self.nbytes = 0
        _open_files.add(weakref.ref(self, _open_files.discard))

    def is_open(self) -> bool:
        return not self._file.closed

    def reserve(self, nbytes: int) -> tuple[int, object]:
        """An aligned position, and an object whose death releases the space."""
        with self._reserving:
            start = self.nbytes
            stop = self.nbytes = round_up(start + nbytes)
        release = functools.partial(self._released.append, (start, stop))
        return start, _C.finalizer(release)

    def write(self, source: HostBytes, position: int) -> Iterator[None]:
        for start, stop, direct in _steps(source, position):
            pieces = source.between(start - position, stop - position)
            if direct:
                self._transfer(self._file.write, next(pieces), start)
            else:
                blocks, at = _bounce_blocks(stop - start), 0
                for piece in pieces:
                    blocks[at : at + len(piece)] = piece
                    at += len(piece)
                blocks[at:] = bytes(len(blocks) - at)
                self._transfer(self._file.write, blocks, start)
            yield
        self._drop_from_page_cache()

    def read(self, target: HostBytes, position: int) -> Iterator[None]:
        if not self.is_open():
            raise OSError("the file belongs to the process that this one was forked from")
        for start, stop, direct in _steps(target, position):
            pieces = target.between(start - position, stop - position)
            if direct:
                self._transfer(self._file.readinto, next(pieces), start)
            else:
                blocks, at = _bounce_blocks(stop - start), 0
                self._transfer(self._file.readinto, blocks, start)
                for piece in pieces:
                    piece[:] = blocks[at : at + len(piece)]
                    at += len(piece)
            yield
        self._drop_from_page_cache()

    def sweep(self) -> None:
        """Returns the released space to the file system, in as few calls as possible."""
        if not self._released:
            return
        released = []
        with contextlib.suppress(IndexError):
            while True:
                released.append(self._released.popleft())
        starts, stops = {start for start, _ in released}, {stop for _, stop in released}
        for start, stop in zip(sorted(starts - stops), sorted(stops - starts), strict=True):
            _C.punch_hole(self._file.fileno(), start, stop - start)

    def _transfer(
        self, call: Callable[[memoryview], int | None], memory: memoryview, position: int
    ) -> None:
        self._file.seek(position)
        while memory:
            try:
                count = call(memory)
            except OSError as error:
                # A file system may accept the flag and refuse the transfer: it needs a coarser
                # alignment, cannot pin this memory, or left us unaligned by a short count.
                if not self._direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self._direct = _set_direct(self._file.fileno(), False)
                continue
            if not count:
                raise OSError(errno.EIO, f"the spill file ended {len(memory)} bytes too soon")
            memory = memory[count:]

    def _drop_from_page_cache(self) -> None:
        if not self._direct and hasattr(os, "posix_fadvise"):
            os.fdatasync(self._file.fileno())  # Only clean pages can be dropped.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _steps(memory: HostBytes, position: int) -> Iterator[tuple[int, int, bool]]:
    """Cuts a transfer into file ranges, and says of each whether it needs no bounce buffer."""
    first, end = position, position + memory.nbytes
    aligned = memory.is_aligned_with(position)
    while position < end:
        direct = aligned and position < round_down(end)
        if direct:
            piece = next(memory.between(position - first, end - first))
            stop = min(position + _DIRECT_STEP_BYTES, round_down(position + len(piece)))
        else:
            stop = min(position + _BOUNCE_BYTES, end)
        yield position, stop, direct
        position = stop


@functools.cache
def _bounce_buffer() -> memoryview:
    return memoryview(mmap.mmap(-1, _BOUNCE_BYTES, access=mmap.ACCESS_COPY))


def _bounce_blocks(nbytes: int) -> memoryview:
    return _bounce_buffer()[: round_up(nbytes)]


def _set_direct(descriptor: int, direct: bool) -> bool:
    """Returns whether direct I/O is now on."""
    if sys.platform == "linux":
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | (os.O_DIRECT if direct else 0))
            return direct
    return False


def _close(file: FileIO, descriptors: list[int]) -> None:
    file.close()
    while descriptors:
        _C.close_file(descriptors.pop())


def open_files() -> list[SpillFile]:
    return [file for reference in list(_open_files) if (file := reference()) is not None]


def sweep_files() -> None:
    """Frees the disk space of spills that have died while others in their files live on."""
    for file in open_files():
        file.sweep()


def _close_inherited_files() -> None:
    # A DataLoader worker would otherwise hold on to the disk space for as long as it lives.
    for file in open_files():
        file.close()
    _open_files.clear()


_open_files: set[weakref.ref[SpillFile]] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_files)
