"""Counts the training processes that share this machine's RAM.

Each one that opens a block locks one byte of an empty file, and counts the bytes that others have
locked. That needs no launcher's help, the lock ends with its process, and a forked data loader does
not inherit it. What launchers say is used too, since the first rank may count before the last has
arrived.
"""

import contextlib
import functools
import os
import re
import time

_ROSTER = "/dev/shm/torch_storage_ext-ranks"
_SEATS = 256
# Those of torchrun, DeepSpeed, Open MPI, MPICH and srun. The last may read "8(x2),4".
_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def local_ranks() -> int:
    """How many there are, this one included. The answer may be a second old."""
    return _count(os.getpid(), int(time.monotonic()))


@functools.lru_cache(1)
def _count(pid: int, _second: int) -> int:
    is_one_machine = os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    said = " ".join(
        os.environ.get(name, "") for name in _VARIABLES + ("WORLD_SIZE",) * is_one_machine
    )
    roster = _take_a_seat(pid)
    others = 0 if roster is None else sum(not _lock(roster, os.F_TEST, n) for n in range(_SEATS))
    return max([others + 1, *map(int, re.findall(r"(?<![x\d])\d+", said))])


@functools.cache
def _take_a_seat(_pid: int) -> int | None:
    """Returns the file's descriptor, which stays open, or None where there is no such file."""
    with contextlib.suppress(OSError):
        roster = os.open(f"{_ROSTER}-{os.getuid()}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if any(_lock(roster, os.F_TLOCK, seat) for seat in range(_SEATS)):
            return roster
        os.close(roster)
    return None


def _lock(roster: int, command: int, seat: int) -> bool:
    try:
        os.lseek(roster, seat, os.SEEK_SET)
        os.lockf(roster, command, 1)
    except OSError:
        return False
    return True
