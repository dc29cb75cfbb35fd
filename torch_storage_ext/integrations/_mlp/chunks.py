"""Runs one call of a feed-forward block in chunks.

Note [Summing the weights' gradients]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
One product over all tokens sums in float32, and rounds once. Autograd would sum the chunks' shares
in bfloat16, and round at every chunk. So each chunk gets an alias of the weight, whose gradient
goes to a float32 tensor that has the weight's shape and no memory. Autograd sums there, and rounds
on the way to the weight. Only each share's own rounding is added, which does not grow with their
number. Under autocast the alias also keeps the chunks from sharing one
cached cast, at which the sum would be in bfloat16 again.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torch_storage_ext._torch.modules import substituted
from torch_storage_ext._torch.reruns import second_run_ends_within
from torch_storage_ext.integrations._mlp.call import Call

# By then a chunk's activations are about as large as the hidden states. More would only cost time.
_MOST_CHUNKS = 16
# Summing a weight's gradient takes about as much memory as this many activations for each element.
_ACTIVATIONS_PER_WEIGHT = 1.5


def chunk_count(module: nn.Module, hidden: Tensor) -> int:
    """From the shapes alone. Up to as many tokens as the model is wide are one chunk."""
    tokens, width = hidden.shape[:-1].numel(), max(hidden.shape[-1], 1)
    if tokens <= width:
        return 1
    if trained := [each for each in module.parameters() if each.requires_grad]:
        widest = max(max(each.shape, default=1) for each in trained)
        if tokens * widest < _ACTIVATIONS_PER_WEIGHT * sum(each.numel() for each in trained):
            return 1
    return min(math.ceil(tokens / width), _MOST_CHUNKS)


def run_in_chunks(module: nn.Module, call: Call, tensors: Sequence[Tensor], count: int) -> Tensor:
    size = math.ceil(math.prod(call.tokens) / count)
    splits = [call.in_one_row(each).split(size, call.token_dim) for each in tensors]
    chunks = list(zip(*splits, strict=True))
    if torch.is_grad_enabled():
        results = _run_as_regions(module, call, chunks)
    else:
        results = [call(*chunk) for chunk in chunks]
    whole = torch.cat(results, call.token_dim)
    return whole.reshape(*call.tokens, *whole.shape[len(call.tokens) :])


def _run_as_regions(module: nn.Module, call: Call, chunks: list[tuple[Tensor, ...]]) -> list[Any]:
    if second_run_ends_within(chunks):
        # The layer is running again only for these inputs, and torch stops it once it has them all.
        for chunk in chunks:
            checkpoint(lambda *_: None, *chunk, use_reentrant=False)
    sums = _places_to_sum(module, torch.is_autocast_enabled(chunks[0][0].device.type))

    def run(*chunk: Tensor) -> Any:
        weights = dict(module.named_parameters()) if sums else {}
        aliases = {name: _StandIn.apply(sums[name], weights[name].detach()) for name in sums}
        with substituted(module, aliases):
            return call(*chunk)

    return [checkpoint(run, *chunk, use_reentrant=False) for chunk in chunks]


def _places_to_sum(module: nn.Module, is_autocast_on: bool) -> dict[str, Tensor]:
    """See Note [Summing the weights' gradients]."""
    sums = {}
    for name, weight in module.named_parameters():
        dtype = torch.promote_types(weight.dtype, torch.float32)
        if weight.requires_grad and (is_autocast_on or weight.dtype != dtype):
            nothing = weight.new_empty((), dtype=dtype).expand(weight.shape)
            sums[name] = _StandIn.apply(weight, nothing)
    return sums


class _StandIn(torch.autograd.Function):
    """Has the values of its second argument, and passes its gradient to the first."""

    @staticmethod
    def forward(ctx: Any, receiver: Tensor, values: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient, None
