"""torchtune's activation offloading interface. Import it in place of `torchtune.training`."""

import contextlib

from torch import nn

from torch_storage_ext.compat._shared import CompatOffloader, Directory, NoOpManager
from torch_storage_ext.integrations._output_head import exempt_like_torchtune

__all__ = ["NoOpManager", "OffloadActivations", "get_act_offloading_ctx_manager"]


class OffloadActivations(CompatOffloader):
    """`ActivationOffloader` with torchtune's arguments.

    >>> with OffloadActivations():
    ...     loss = nn.Linear(64, 64)(torch.ones(64, 64)).sin().sum()
    >>> loss.backward()

    Args:
        use_pin_memory: Whether host buffers are pinned.
        use_streams: Whether copies overlap compute.
        max_fwd_stash_size: How many storages may be copied at once, in each direction.
        min_offload_size: Storages with fewer bytes than this stay where they are.
        directory, keep_bytes, host_bytes: As for `ActivationOffloader`.
    """

    def __init__(
        self,
        use_pin_memory: bool = True,
        use_streams: bool = True,
        max_fwd_stash_size: int = 5,
        min_offload_size: int = 1024,
        *,
        directory: Directory = None,
        keep_bytes: int = 0,
        host_bytes: int | None = None,
    ) -> None:
        super().__init__(
            use_pin_memory,
            use_streams,
            max_fwd_stash_size,
            min_offload_size,
            directory=directory,
            keep_bytes=keep_bytes,
            host_bytes=host_bytes,
        )


def get_act_offloading_ctx_manager(
    model: nn.Module,
    enable_activation_offloading: bool,
    use_streams: bool = True,
    *,
    directory: Directory = None,
    keep_bytes: int = 0,
    host_bytes: int | None = None,
) -> OffloadActivations | contextlib.nullcontext[None]:
    """Returns an offloader that skips the model's output head, or a null context if disabled."""
    if not enable_activation_offloading:
        return contextlib.nullcontext()
    offloader = OffloadActivations(
        use_streams=use_streams, directory=directory, keep_bytes=keep_bytes, host_bytes=host_bytes
    )
    exempt_like_torchtune(model)
    return offloader
