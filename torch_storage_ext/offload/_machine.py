"""How much memory the machine, its cgroup and its accelerators have, and how much is in use."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_storage_ext.offload._ranks import local_ranks

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROC = Path("/proc")


def available_host_bytes() -> int:
    """What this process could take on top of what it has, without swapping or being killed."""
    try:
        available = _numbers(_PROC / "meminfo")["MemAvailable:"] * 1024
    except OSError:  # Not Linux.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return max(min([available, *_cgroup_headrooms()]), 0)


class HostCapacity:
    """The most RAM that this process may have: what it has, and its share of what is free."""

    def __init__(self) -> None:
        self._nbytes = 0
        self._stale_at = -math.inf

    def read(self, used_bytes: int) -> int:
        # Reading the system's files takes longer than a small model's whole step.
        if (now := time.monotonic()) >= self._stale_at:
            self._nbytes = used_bytes + available_host_bytes() // local_ranks()
            self._stale_at = now + 1
        return self._nbytes


def accelerator_capacity(device: torch.device) -> int | None:
    """The most that this process's allocator could reserve, or None if torch cannot say."""
    module = torch.get_device_module(device)
    if device.type == "mps":
        return int(module.recommended_max_memory())
    if hasattr(module, "mem_get_info"):
        (free, total), reserved = module.mem_get_info(device), module.memory_reserved(device)
    elif hasattr(torch.accelerator, "get_memory_info"):
        free, total = torch.accelerator.get_memory_info(device)
        reserved = torch.accelerator.memory_reserved(device)
    else:
        return None
    if hasattr(module, "get_per_process_memory_fraction"):
        total *= module.get_per_process_memory_fraction(device)
    return int(min(free + reserved, total))


def allocator_counts(device: torch.device) -> tuple[int, ...]:
    """`AllocatorCounts` of csrc/offload/base/python_side.h, where C++ cannot read them."""
    module = torch.get_device_module(device)
    if not hasattr(module, "memory_stats_as_nested_dict"):
        current = module.current_allocated_memory() if device.type == "mps" else 0
        return current, current, 0, current, 0, 0, 0
    stats = module.memory_stats_as_nested_dict(device)
    counts = stats["allocated_bytes"]["all"]
    stranded = stats.get("inactive_split_bytes", {}).get("all", {}).get("current", 0)
    return (
        counts["current"],
        counts["peak"],
        counts["allocated"],
        stats.get("reserved_bytes", {}).get("all", counts)["current"],
        stranded,
        stats.get("num_ooms", 0),
        stats.get("allocation", {}).get("all", {}).get("allocated", 0),
    )


def _cgroup_headrooms() -> Iterator[int]:
    """One for each limit of each cgroup, from the process's own up to the root."""
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers == "":
            # Past `memory.high` the kernel does not kill the process, but slows it to a crawl.
            root, limits, usage, prefix = _CGROUP_ROOT, ["max", "high"], "current", ""
        elif "memory" in controllers.split(","):
            root = _CGROUP_ROOT / "memory"
            limits, usage, prefix = ["limit_in_bytes"], "usage_in_bytes", "total_"
        else:
            continue
        own = Path(name.lstrip("/"))
        for group, limit in itertools.product((own, *own.parents), limits):
            # A group may be hidden from a container, and its limit may be the word "max".
            with contextlib.suppress(OSError, ValueError):
                most, used = (
                    int((root / group / f"memory.{file}").read_text()) for file in (limit, usage)
                )
                stats = _numbers(root / group / "memory.stat")
                page_cache = (stats.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield most - used + sum(page_cache)


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
