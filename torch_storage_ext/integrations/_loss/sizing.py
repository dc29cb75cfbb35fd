"""How many tokens go into a chunk.

The bounds are multiples of the model's width. With as many tokens as that, a chunk's logits are as
large as the head's weight, which every chunk has to read.
"""

import torch

from torch_storage_ext.offload._room import spare_bytes

# Below this, reading the weight takes most of the time, and little more memory is saved.
_LEAST_WIDTHS = 1 / 16
# Above this, a larger chunk is no faster.
_MOST_WIDTHS = 2
# Where no budget says how much room there is.
_DEFAULT_WIDTHS = 1 / 4
# The rest is for what libraries allocate by themselves, and for the allocator's rounding.
_SHARE_OF_SPARE = 3 / 4


def fitting_tokens(device: torch.device, *, width: int, token_bytes: int, fixed_bytes: int) -> int:
    """The chunk for work that takes `fixed_bytes`, and `token_bytes` more for each token.

    It is a power of two, so that an allocator sees the same few sizes in every step.
    """
    spare = spare_bytes(device)
    if spare is None:
        tokens = width * _DEFAULT_WIDTHS
    else:
        tokens = (spare - fixed_bytes) * _SHARE_OF_SPARE / max(token_bytes, 1)
    bounded = max(min(tokens, width * _MOST_WIDTHS), width * _LEAST_WIDTHS, 1)
    return 1 << (int(bounded).bit_length() - 1)
