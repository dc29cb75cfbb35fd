"""`MemoryBudget`: the fastest bit-identical step that fits a limit."""

import os
from typing import Any

import torch

from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.offload._arguments import (
    checked_directory,
    flag,
    parse_limit,
    whole,
    whole_or_none,
)
from torch_storage_ext.offload._hooks import EngineHooks
from torch_storage_ext.offload._limits import Limit
from torch_storage_ext.offload._setup import EngineSetup


class MemoryBudget(EngineHooks):
    """Keeps, offloads or recomputes each saved activation, for the fastest step within a limit.

    >>> budget = MemoryBudget("20GiB")
    >>> x = torch.randn(256, 256, requires_grad=True)
    >>> with budget:
    ...     loss = x.sin().cos().sum()
    >>> loss.backward()

    The model needs no change, and gradients are bit-identical to those of plain autograd. Make one
    budget and use it for every step: the first runs in as little memory as it can, and shows the
    later ones how much there is to spare.

    Args:
        limit: Bounds the total through forward and backward, weights included. That is what each
            accelerator's allocator has handed out, or for a model on the CPU the process's resident
            memory. Give bytes, or text such as "20GiB" or "1.5 GB". None is nine tenths of what the
            device can give, and 0 asks for the least memory. A limit that cannot be met draws one
            warning, and the step then runs in the least memory.
        recompute: Whether activations may be dropped, and their ops run again in backward.
        offload: Whether activations may go to host memory, or from the CPU to disk.
        min_bytes: Smaller storages stay where they are.
        host_bytes: Past this much host memory, an accelerator's oldest activations go on to disk.
            The default is this process's share of half of the free memory.
        directory: Where spill files go. The default is a temporary directory on a real disk.

    Attributes:
        stats: Totals since the budget was made.
    """

    def __init__(
        self,
        limit: int | float | str | None = None,
        *,
        recompute: bool = True,
        offload: bool = True,
        min_bytes: int = 64 << 10,
        host_bytes: int | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(
            limit=parse_limit(limit),
            recompute=flag("recompute", recompute),
            offload=flag("offload", offload),
            min_bytes=whole("min_bytes", min_bytes, 0),
            host_bytes=whole_or_none("host_bytes", host_bytes, 0),
            directory=directory,
        )

    @outside_dynamo
    def _on_open_or_close(self) -> None:
        # Importing torch's checkpointing takes time, which only a budget's users should pay.
        from torch_storage_ext._torch.checkpoint import update_regions

        update_regions(self._engine)

    def _make_setup(self, **arguments: Any) -> EngineSetup:
        offload = arguments["offload"]
        on_cpu = not torch.accelerator.is_available()
        return EngineSetup(
            min_bytes=arguments["min_bytes"],
            host_bytes=arguments["host_bytes"],
            directory=checked_directory(arguments["directory"], needed=offload and on_cpu),
            serves_cpu=True,
            block_pool=True,
            offload=offload,
            recompute=arguments["recompute"],
            make_limit=Limit(arguments["limit"]).on,
        )
