"""How many tokens go into a chunk.

It follows from the shapes alone, so that a step gives the same bits under any limit. The bounds are
multiples of the model's width. With as many tokens as that, a chunk's logits are as large as the
head's weight, which every chunk has to read.
"""

# Below this, reading the weight takes most of the time, and little more memory is saved.
_LEAST_WIDTHS = 1 / 16
# Above this, a larger chunk is hardly faster.
_MOST_WIDTHS = 1 / 4
# Between the bounds, a chunk grows with the batch. With this many, it takes less memory than the
# backward pass of one layer does in most models.
_CHUNKS = 16
# With fewer, a chunk's buffers and the gradients could take more memory than plain logits do.
_LEAST_CHUNKS = 4
_ALIGNMENT = 8  # Tensor cores need aligned rows.


def is_worth_chunking(*, tokens: int, width: int, words: int) -> bool:
    return tokens >= max(width * _LEAST_WIDTHS, _LEAST_CHUNKS) and words >= width


def chunk_tokens(*, tokens: int, width: int) -> int:
    least = max(tokens / _CHUNKS, width * _LEAST_WIDTHS)
    return aligned(int(min(least, width * _MOST_WIDTHS, tokens / _LEAST_CHUNKS)))


def chunk_growth(*, tokens: int, width: int) -> float:
    """How many times larger the chunks of any larger batch can be."""
    return max(width * _MOST_WIDTHS / chunk_tokens(tokens=tokens, width=width), 1)


def aligned(count: int) -> int:
    return count // _ALIGNMENT * _ALIGNMENT or max(count, 1)
