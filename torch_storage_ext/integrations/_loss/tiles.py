"""Sizes the tiles of TRL's own loss.

TRL's trainers never call the output head. They hand its weight to an `autograd.Function` that works
on tiles of tokens by words, with Triton kernels where it can, and that also gives their metrics.
That Function stays, and only its `chunk_size`, the number of words in a tile, is made smaller.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from typing import Any

from torch_storage_ext.integrations._loss.logits import Tally
from torch_storage_ext.integrations._loss.sizing import aligned, chunk_tokens

_lock = threading.Lock()
_tallies: dict[int, list[Tally]] = {}  # Of the open blocks, by thread.


@contextlib.contextmanager
def sized_tiles(tally: Tally) -> Iterator[None]:
    """A block in which this thread's tiles are small. It does nothing without TRL."""
    kernels = sys.modules.get("trl.kernels.chunked_logprob")
    function: Any = getattr(kernels, "ChunkedLogProbFunction", None)
    if function is None:
        yield
        return
    thread = threading.get_ident()
    with _lock:
        _tallies.setdefault(thread, []).append(tally)
        function.apply = classmethod(_apply)
    try:
        yield
    finally:
        with _lock:
            _tallies[thread].pop()
            if not _tallies[thread]:
                del _tallies[thread]
            if not _tallies:
                del function.apply  # The class inherits its own.


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    apply = super(function, function).apply
    if not (tallies := _tallies.get(threading.get_ident())):
        return apply(*args, **kwargs)
    call = inspect.signature(function.forward).bind(None, *args, **kwargs)
    hidden, weight = call.arguments["hidden"], call.arguments["weight"]
    words, width = weight.shape
    tokens = tallies[-1].chunk_tokens or chunk_tokens(tokens=len(hidden), width=width, words=words)
    # A tile gets as many elements as that many tokens' logits. Its part of the weight is cast, and
    # that is to be no larger either.
    rows = min(len(hidden), sys.modules[function.__module__].TOKEN_CHUNK_SIZE)
    tile_words = aligned(tokens * words // max(rows, width))
    call.arguments["chunk_size"] = min(tile_words, call.arguments["chunk_size"])
    tallies[-1].chunked_count += 1
    return apply(*call.args[1:], **call.kwargs)
