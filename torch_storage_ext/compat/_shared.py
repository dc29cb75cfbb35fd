"""What torchtune's and TRL's interfaces have in common."""

import math
import os

from torch_storage_ext import _C
from torch_storage_ext._torch.dynamo import outside_dynamo
from torch_storage_ext.integrations import _output_head
from torch_storage_ext.offload import ActivationOffloader
from torch_storage_ext.offload._hooks import NativeBlock

Directory = str | os.PathLike[str] | None

# Version 0.1.0 left its hooks on the model, so models that it pickled ask for these two names.
_before_exempt_module = _output_head.pause_for_module
_after_exempt_module = _output_head.resume_after_module


class CompatOffloader(ActivationOffloader):
    """An `ActivationOffloader` with those libraries' arguments. See Note [Exempt modules]."""

    def __init__(
        self,
        use_pin_memory: bool,
        use_streams: bool,
        max_fwd_stash_size: int,
        min_offload_size: int,
        *,
        directory: Directory,
        keep_bytes: int,
        host_bytes: int | None,
    ) -> None:
        # Both libraries ignore the stash size when there are no streams.
        if use_streams and max_fwd_stash_size < 1:
            raise ValueError(f"max_fwd_stash_size should be at least 1 but is {max_fwd_stash_size}")
        self.use_pin_memory = use_pin_memory
        self.use_streams = use_streams
        self.max_fwd_stash_size = max_fwd_stash_size
        self.min_tensor_size_bytes = min_offload_size
        super().__init__(
            min_bytes=max(math.ceil(min_offload_size), 0),
            window_count=max_fwd_stash_size if use_streams else 1,
            pin_memory=bool(use_pin_memory),
            use_streams=bool(use_streams),
            directory=directory,
            keep_bytes=keep_bytes,
            host_bytes=host_bytes,
        )

    @outside_dynamo
    def _on_open_or_close(self) -> None:
        _output_head.update_sparing(self._engine)


class NoOpManager(NativeBlock):
    """A context manager whose saved tensors stay where they are, whatever hooks are around it.

    >>> with ActivationOffloader() as offloader, NoOpManager():
    ...     loss = torch.ones(256, 256, requires_grad=True).exp().sin().sum()
    >>> offloader.stats.bytes_offloaded
    0
    """

    def __init__(self) -> None:
        super().__init__(_C.keep_hook, _C.unpack_hook)
