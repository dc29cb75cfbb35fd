"""Chooses and checks the directory for spill files."""

import os
import tempfile
import warnings
from pathlib import Path

from torch_storage_ext._build import user_cache_dir

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}


def spill_directory(chosen: str | os.PathLike[str] | None) -> Path:
    """The directory that the user chose, or else the first usual one that is on a real disk."""
    directory = _default_directory() if chosen is None else Path(chosen).expanduser().absolute()
    if error := _why_unusable(directory):
        message = f"cannot use directory= for spill files: {error.strerror}"
        raise OSError(error.errno, message, str(directory))
    if _is_in_memory(directory):
        warnings.warn(
            f"{directory} is backed by RAM, so offloading to it saves no memory. "
            "Pass a directory= that is on a disk.",
            RuntimeWarning,
            stacklevel=7,
        )
    return directory


def _default_directory() -> Path:
    usual = [Path(tempfile.gettempdir()), Path("/var/tmp"), user_cache_dir(), Path.cwd()]
    on_disk = (path for path in usual if not _why_unusable(path) and not _is_in_memory(path))
    return next(on_disk, usual[0])


def _why_unusable(directory: Path) -> OSError | None:
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        return error
    return None


def _is_in_memory(directory: Path) -> bool:
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:  # Not Linux.
        return False
    device = directory.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    return any(
        mount.split()[2] == number and mount.partition(" - ")[2].split()[0] in _IN_MEMORY
        for mount in mounts
    )
