"""Sizes the tiles of TRL's own losses.

Most of TRL's trainers never call the output head. They hand its weight to an `autograd.Function`
that works on tiles of tokens by words, with Triton kernels where it can, and that also gives their
metrics. Those Functions stay, and only the number of words in a tile is made smaller.
"""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext import _C
from torch_storage_ext._torch.reruns import Reach
from torch_storage_ext.integrations._loss.logits import LazyLogits, Tally
from torch_storage_ext.integrations._loss.sizing import aligned, chunk_growth, chunk_tokens
from torch_storage_ext.integrations._patching import replaced, shared


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.blocks: list[tuple[Tally, Reach]] = []


_thread = _ThreadState()


@contextlib.contextmanager
def sized_tiles(tally: Tally, reach: Reach) -> Iterator[None]:
    """A block in which this thread's tiles are small. It does nothing without TRL."""
    with ExitStack() as stack:
        for module, name, change in _CHANGES:
            if hasattr(sys.modules.get(module), name):
                stack.enter_context(shared(change, sys.modules[module]))
        _thread.blocks.append((tally, reach))
        stack.callback(_thread.blocks.pop)
        yield


def only_sized_tiles() -> AbstractContextManager[None]:
    """The same, without a block of `chunking`."""
    return sized_tiles(Tally(), Reach(only_sized_tiles))


def _is_in_block() -> bool:
    return bool(_thread.blocks) and _thread.blocks[-1][1].includes_caller()


def _tile_words(module: Any, hidden: Tensor, weight: Tensor) -> int:
    """A tile gets as many elements as a chunk of logits, and so does its part of the weight."""
    (tally, reach), (words, width) = _thread.blocks[-1], weight.shape
    reach.extend_to_second_runs()
    tally.chunked_count += 1
    _C.note_chunked_loss(hidden.device, chunk_growth(tokens=len(hidden), width=width), 0)
    tokens = tally.chunk_tokens or chunk_tokens(tokens=len(hidden), width=width)
    return aligned(tokens * words // max(min(len(hidden), module.TOKEN_CHUNK_SIZE), width))


def _smaller_logprob_tiles(module: Any) -> AbstractContextManager[None]:
    function = module.ChunkedLogProbFunction
    theirs = function.apply

    def apply(*args: Any, **kwargs: Any) -> Any:
        if not _is_in_block():
            return theirs(*args, **kwargs)
        call = inspect.signature(function.forward).bind(None, *args, **kwargs)
        words = _tile_words(module, call.arguments["hidden"], call.arguments["weight"])
        call.arguments["chunk_size"] = min(words, call.arguments["chunk_size"])
        return theirs(*call.args[1:], **call.kwargs)

    return replaced(function, "apply", staticmethod(apply))


def _smaller_divergence_tiles(module: Any) -> AbstractContextManager[None]:
    function = module.ChunkedDivergenceFunction
    theirs = function.apply

    def apply(hidden: Tensor, weight: Tensor, *args: Any) -> Any:
        if not _is_in_block():
            return theirs(hidden, weight, *args)
        words = min(_tile_words(module, hidden, weight), module.VOCAB_CHUNK_SIZE)
        return _with_tile_words(function, words).apply(hidden, weight, *args)

    return replaced(function, "apply", staticmethod(apply))


@functools.lru_cache(maxsize=16)
def _with_tile_words(function: Any, words: int) -> Any:
    """This Function reads the size from a global, in backward too, so it gets its own globals."""
    methods = {}
    for name in ("forward", "backward"):
        method = getattr(function, name)
        names = {**method.__globals__, "VOCAB_CHUNK_SIZE": words}
        copy = types.FunctionType(
            method.__code__, names, name, method.__defaults__, method.__closure__
        )
        methods[name] = staticmethod(copy)
    return type(function.__name__, (torch.autograd.Function,), methods)


def _no_kernel_for_lazy_logits(module: Any) -> AbstractContextManager[None]:
    """The other trainers give logits to a Triton kernel, which would need all of them."""
    theirs = module._supports_trl_loss_kernel

    def supports(logits: Tensor, *args: Any, **kwargs: Any) -> bool:
        return not isinstance(logits, LazyLogits) and theirs(logits, *args, **kwargs)

    return replaced(module, "_supports_trl_loss_kernel", supports)


_CHANGES = [
    ("trl.kernels.chunked_logprob", "ChunkedLogProbFunction", _smaller_logprob_tiles),
    ("trl.kernels.chunked_divergence", "VOCAB_CHUNK_SIZE", _smaller_divergence_tiles),
    ("trl.trainer.utils", "_supports_trl_loss_kernel", _no_kernel_for_lazy_logits),
]
