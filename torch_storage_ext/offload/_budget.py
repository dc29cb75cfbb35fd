"""`MemoryBudget`: the fastest bit-identical step that fits a limit."""

import os
from typing import Any, TypeVar

import torch
from torch.types import Device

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
from torch_storage_ext.offload._weights import Manager, Roster
from torch_storage_ext.offload.stats import OffloadStats

_Model = TypeVar("_Model", bound=torch.nn.Module)


class MemoryBudget(EngineHooks):
    """Keeps, offloads or recomputes each saved activation, for the fastest step within a limit.

    >>> budget = MemoryBudget("80%")  # Or a size, such as "20GiB".
    >>> x = torch.randn(256, 256, requires_grad=True)
    >>> with budget:
    ...     loss = x.sin().cos().sum()
    >>> loss.backward()

    The model needs no change, and gradients are bit-identical to those of the same program with no
    budget. Leave checkpointing on: inside the block, a checkpointed region runs again only if the
    limit demands it. Make one budget and use it for every step, because it learns from each.

    Args:
        limit: Bounds the total through forward and backward, weights included. That is what each
            accelerator's allocator has handed out, or for a model on the CPU the process's resident
            memory. Give bytes, text such as "20GiB", "1.5 GB" or "512M", or a share of what the
            device can give, such as "80%". None aims at nine tenths of that, and 0 asks for the
            least memory. A step that misses the limit goes on, and draws a warning.
        recompute: Whether the budget may choose what is computed again in backward. With False, no
            op is replayed, and checkpointed regions are left to torch.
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
    def manage(
        self,
        model: _Model,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        device: Device = None,
    ) -> _Model:
        """Puts the model's frozen weights, and the optimizer's state, under the limit too.

        What does not fit lies in pinned host memory, or from the CPU in a file. The parameters stay
        the same objects on the same device, and can be read and written at any time. If everything
        fits, nothing moves. Call it again for another model, or for an optimizer that comes later.

        Args:
            model: Any module. Its buffers count as frozen weights.
            optimizer: Its state is under the limit from its first update on.
            device: First does what `model.to(device)` does, even for a model that is larger than
                the card.

        Returns:
            The model.

        Raises:
            RuntimeError: If the model is sharded or offloaded already, a graph is being captured,
                or there is no room for what must leave. The model is then as it was.
        """
        self._weights.manage(self._engine, model, optimizer, device)
        self._limit.job.add(model, [optimizer])
        return model

    @outside_dynamo
    def _on_open_or_close(self) -> None:
        # Importing torch's checkpointing takes time, which only a budget's users should pay.
        from torch_storage_ext._torch.checkpoint import update_regions

        update_regions(self._engine)

    def _more_facts(self, facts: dict[str, Any]) -> dict[str, Any]:
        return self._limit.more_facts(facts)

    def _make_setup(self, **arguments: Any) -> EngineSetup:
        offload = arguments["offload"]
        on_cpu = not torch.accelerator.is_available()
        self._limit = Limit(arguments["limit"], OffloadStats())
        directory = checked_directory(arguments["directory"], needed=offload and on_cpu)
        self._weights = Manager(Roster(arguments["limit"], arguments["min_bytes"], directory))
        return EngineSetup(
            min_bytes=arguments["min_bytes"],
            host_bytes=arguments["host_bytes"],
            directory=directory,
            serves_cpu=True,
            block_pool=True,
            offload=offload,
            recompute=arguments["recompute"],
            make_limit=self._limit.on,
            refresh_weights=self._weights.refresh,
            caller=self._limit.caller,
            stats=self._limit.stats,
        )
