"""TRL's activation offloading interface, in place of `trl.models.activation_offloading`."""

from torch import nn

from torch_storage_ext.compat._shared import CompatOffloader, Directory, NoOpManager
from torch_storage_ext.integrations._output_head import exempt_like_trl

__all__ = ["NoOpManager", "OffloadActivations", "get_act_offloading_ctx_manager"]


class OffloadActivations(CompatOffloader):
    """`ActivationOffloader` with TRL's arguments.

    >>> with OffloadActivations():
    ...     loss = nn.Linear(64, 64)(torch.ones(64, 64)).sin().sum()
    >>> loss.backward()

    Args:
        use_pin_memory: Whether host buffers are pinned.
        use_streams: Whether copies overlap compute.
        min_offload_size: Storages with fewer bytes than this stay where they are.
        max_fwd_stash_size: How many storages may be copied at once, in each direction.
        directory, keep_bytes, host_bytes: As for `ActivationOffloader`.
    """

    def __init__(
        self,
        use_pin_memory: bool = True,
        use_streams: bool = True,
        min_offload_size: int = 1024,
        max_fwd_stash_size: int = 5,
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

    def update_model_params(self, model: nn.Module) -> None:
        """Does nothing, because a storage that the model holds is never copied anyway."""


def get_act_offloading_ctx_manager(
    model: nn.Module,
    use_pin_memory: bool = True,
    use_streams: bool = True,
    min_offload_size: int = 1024,
    max_fwd_stash_size: int = 5,
    warn_if_no_head: bool = True,
    *,
    directory: Directory = None,
    keep_bytes: int = 0,
    host_bytes: int | None = None,
) -> OffloadActivations:
    """Returns an offloader that skips the model's output head and Liger modules, as TRL's does."""
    offloader = OffloadActivations(
        use_pin_memory,
        use_streams,
        min_offload_size,
        max_fwd_stash_size,
        directory=directory,
        keep_bytes=keep_bytes,
        host_bytes=host_bytes,
    )
    exempt_like_trl(model, warn=warn_if_no_head)
    return offloader
