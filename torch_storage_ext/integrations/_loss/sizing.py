"""How many tokens go into a chunk.

It follows from the shapes alone, so that a step gives the same bits under any limit. The bounds are
multiples of the model's width. With as many tokens as that, a chunk's logits are as large as the
head's weight, which every chunk has to read.
"""

# Below this, reading the weight takes most of the time, and little more memory is saved.
_LEAST_WIDTHS = 1 / 16
# Above this, a larger chunk is hardly faster.
_MOST_WIDTHS = 1 / 4
_ALIGNMENT = 8  # Tensor cores need aligned rows.


def chunk_tokens(*, tokens: int, width: int, words: int) -> int:
    """Within the bounds, a chunk has as many logits as the batch has hidden values."""
    even = tokens * width / words
    return aligned(int(min(max(even, width * _LEAST_WIDTHS), width * _MOST_WIDTHS)))


def aligned(count: int) -> int:
    return count // _ALIGNMENT * _ALIGNMENT or max(count, 1)
