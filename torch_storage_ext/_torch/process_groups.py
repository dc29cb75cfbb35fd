"""Process groups in a forked child."""

import datetime
from typing import Any

import torch
import torch.distributed

_dist: Any = torch.distributed

# Inherited backends are kept here forever. Their destructors would wait for threads that a forked
# child does not have.
_inherited_backends: list[Any] = []


def _gloo_groups() -> list[Any]:
    if not (_dist.is_available() and _dist.is_initialized()):
        return []
    groups = _dist.distributed_c10d._world.pg_map
    return [group for group in groups if "cpu:gloo" in _dist.get_backend_config(group)]


def revive_after_fork() -> None:
    """Gives each gloo group of one rank new threads. Without them a collective waits forever."""
    cpu = torch.device("cpu")
    for group in _gloo_groups():
        if group.size() == 1:
            _inherited_backends.append(group._get_backend(cpu))
            options = _dist.ProcessGroupGloo._Options()
            options._devices = [_dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = datetime.timedelta(minutes=1)
            backend = _dist.ProcessGroupGloo(_dist.HashStore(), 0, 1, options)
            # A group keeps its first backend of each type, so the new one needs another type.
            group._register_backend(cpu, _dist.ProcessGroup.BackendType.CUSTOM, backend)
            group._set_default_backend(_dist.ProcessGroup.BackendType.CUSTOM)
