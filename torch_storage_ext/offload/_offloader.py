"""`ActivationOffloader`: every activation that may leave does so."""

import os
from typing import Any

import torch

from torch_storage_ext.offload._arguments import checked_directory, flag, whole, whole_or_none
from torch_storage_ext.offload._hooks import EngineHooks
from torch_storage_ext.offload._setup import EngineSetup


class ActivationOffloader(EngineHooks):
    """Moves the activations that autograd saves out of the way, and brings them back for backward.

    >>> offloader = ActivationOffloader()
    >>> x = torch.randn(256, 256, requires_grad=True)
    >>> with offloader:
    ...     loss = x.sin().cos().sum()
    >>> loss.backward()

    An accelerator's activations go to pinned host memory; the CPU's go to disk. Gradients are
    bit-identical to those of plain autograd. One offloader serves any number of blocks, which may
    nest and may be on several threads. Reuse it: it owns the pinned memory.

    Args:
        keep_bytes: The newest activations, up to this size on each device, stay where they are.
        min_bytes: Smaller storages stay where they are.
        window_bytes: Bounds what is in flight each way, though one storage always may be. The
            default is 32 MiB for the disk, and no bound but `window_count` for an accelerator.
        window_count: The same, in storages. The default is 32, or 5 for an accelerator when
            `window_bytes` is not given.
        host_bytes: Past this much host memory, an accelerator's oldest activations go on to disk.
            The default is this process's share of half of the free memory.
        directory: Where spill files go. The default is a temporary directory on a real disk. On a
            machine with an accelerator, the CPU's own activations leave only if this or
            `host_bytes` is given.
        pin_memory: Whether host buffers are pinned, which copies need in order to overlap compute.
        use_streams: Whether an accelerator's copies get a stream of their own.
        block_pool: Whether large CPU tensors, in the whole process, come from an allocator that
            returns freed memory to the system, for as long as a block or its graph is alive.
            Without it, malloc keeps most of what offloading to disk frees.

    Attributes:
        stats: Totals since the offloader was made.
    """

    def __init__(
        self,
        *,
        keep_bytes: int = 0,
        min_bytes: int = 64 << 10,
        window_bytes: int | None = None,
        window_count: int | None = None,
        host_bytes: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        pin_memory: bool = True,
        use_streams: bool = True,
        block_pool: bool = True,
    ) -> None:
        super().__init__(
            keep_bytes=whole("keep_bytes", keep_bytes, 0),
            min_bytes=whole("min_bytes", min_bytes, 0),
            window_bytes=whole_or_none("window_bytes", window_bytes, 1),
            window_count=whole_or_none("window_count", window_count, 1),
            host_bytes=whole_or_none("host_bytes", host_bytes, 0),
            directory=directory,
            pin_memory=flag("pin_memory", pin_memory),
            use_streams=flag("use_streams", use_streams),
            block_pool=flag("block_pool", block_pool),
        )

    def _make_setup(self, **arguments: Any) -> EngineSetup:
        needed = arguments["host_bytes"] is not None or not torch.accelerator.is_available()
        directory = arguments["directory"] = checked_directory(
            arguments["directory"], needed=needed
        )
        arguments["block_pool"] &= directory is not None
        return EngineSetup(serves_cpu=directory is not None, **arguments)
