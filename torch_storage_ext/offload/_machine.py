"""How much memory the machine, its cgroup and its accelerators have, and how much is in use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROC = Path("/proc")


def available_host_bytes() -> int:
    """What this process could take on top of what it has, without swapping or being killed."""
    try:
        available = _numbers(_PROC / "meminfo")["MemAvailable:"] * 1024
    except OSError:  # Not Linux.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return max(min([available, *_cgroup_headrooms()]), 0)


def obtainable_bytes(device: torch.device, used_bytes: int) -> int:
    """The most that this process could have on a device where it is using `used_bytes`."""
    if device.type == "cpu":
        return used_bytes + available_host_bytes()
    module = torch.get_device_module(device)
    if device.type == "mps":
        return int(module.recommended_max_memory())
    if hasattr(module, "mem_get_info"):
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device))
    if not hasattr(torch.accelerator, "get_memory_info"):
        raise RuntimeError(
            f"torch {torch.__version__} cannot say how much memory {device} has. "
            "Pass MemoryBudget a limit."
        )
    return torch.accelerator.get_memory_info(device)[0] + torch.accelerator.memory_reserved(device)


def allocator_counts(device: torch.device) -> tuple[int, ...]:
    """`AllocatorCounts` of csrc/offload/base/torch_internals.h, where C++ cannot read them."""
    module = torch.get_device_module(device)
    if not hasattr(module, "memory_stats_as_nested_dict"):
        current = module.current_allocated_memory() if device.type == "mps" else 0
        return current, current, 0, 0, 0
    stats = module.memory_stats_as_nested_dict(device)
    counts = stats["allocated_bytes"]["all"]
    stranded = stats.get("inactive_split_bytes", {}).get("all", {}).get("current", 0)
    return (
        counts["current"],
        counts["peak"],
        counts["allocated"],
        stranded,
        stats.get("num_ooms", 0),
    )


def _cgroup_headrooms() -> Iterator[int]:
    """One for each cgroup with a limit, from the process's own up to the root."""
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers == "":
            root, files = _CGROUP_ROOT, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root = _CGROUP_ROOT / "memory"
            files = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
        else:
            continue
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            # A group may be hidden from a container, and its limit may be the word "max".
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((root / group / file).read_text()) for file in files[:2])
                yield limit - used + _numbers(root / group / "memory.stat")[files[2]]


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
