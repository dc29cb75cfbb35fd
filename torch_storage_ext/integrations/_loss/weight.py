"""The head's weight, as it was when the head ran.

Note [Reading the logits late]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
Logits have the values that the head would have given them, or reading them raises. So a recipe owns
a copy of everything that it reads, but for the head's weight, which is often the model's largest.

1. The weight is held by an alias, so `weight.data = other` changes nothing.
2. It is copied where it is likely to change. FSDP frees it when the head returns. A pass without
   gradients or labels is often a teacher's, with weights that have been swapped in. And a trained
   weight is copied if the logits are still alive when backward begins or the block ends.
3. A write through `.data` or by a fused optimizer leaves no trace in torch. So the logits of one
   made-up token are computed at once, and again before each use that comes after the model has
   returned. That waits for the device, which the model's own loss never does.
"""

import torch
from torch import Tensor

from torch_storage_ext._torch.deferral import write_count


class HeadWeight:
    """See Note [Reading the logits late].

    Attributes:
        is_late: Whether the model has returned, so that other code may have written to the weight.
    """

    def __init__(self, weight: Tensor, *, copies: bool) -> None:
        weight = weight.view_as(weight) if torch.is_grad_enabled() else weight.detach()
        self.tensor = weight.clone() if copies else weight
        self._write_count = write_count(self.tensor)
        self._probe = None if copies else _probe(weight)
        self.is_late = False

    @property
    def probe(self) -> Tensor | None:
        """For `check_weight`, if there is any need."""
        return self._probe if self.is_late else None

    def check(self) -> None:
        if not self._is_unchanged():
            raise _changed()

    def copy(self) -> None:
        """Makes later changes harmless. Gradients still reach the original."""
        if self._probe is not None and self._is_unchanged():
            with torch.enable_grad():
                self.tensor = self.tensor.clone()
            self._write_count, self._probe = write_count(self.tensor), None

    def _is_unchanged(self) -> bool:
        return write_count(self.tensor) == self._write_count and _agrees(self.tensor, self.probe)


def check_weight(weight: Tensor, probe: Tensor | None) -> None:
    if not _agrees(weight, probe):
        raise _changed()


def _probe(weight: Tensor) -> Tensor:
    token = torch.linspace(1, 2, weight.shape[1], dtype=weight.dtype, device=weight.device)
    with torch.autocast(weight.device.type, enabled=False):
        return torch.mv(weight.detach(), token)


def _agrees(weight: Tensor, probe: Tensor | None) -> bool:
    return probe is None or torch.allclose(_probe(weight), probe, rtol=0, atol=0, equal_nan=True)


def _changed() -> RuntimeError:
    return RuntimeError(
        "These logits come from a chunked loss, so they are computed when they are used, and again "
        "in backward. The output head's weight has been written to since the forward pass. Use the "
        "logits before that write, or call the model outside the chunked loss's block."
    )
