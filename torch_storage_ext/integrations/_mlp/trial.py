"""Whether a feed-forward block can run in chunks, and if not, why.

Note [Trying a block]
~~~~~~~~~~~~~~~~~~~~~
A name does not say that a block works token by token, and fused kernels hide its ops. So the block
is tried, once, on a few made-up tokens. It is chunked only if all of this holds:

1. Changing some tokens leaves the others' results exactly as they were. Some become NaN, which
   spreads even through a weight that is still zero.
2. The results are the same in another order and in smaller calls.
3. It changes neither its input nor itself.
4. It chooses no experts. A capacity binds only with many tokens, and a router's loss may show only
   in backward. A mixture's router therefore runs whole, and the experts that it calls are chunked.

The trial leaves the block and the generators as they were.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_storage_ext._torch.deferral import name_in_torch
from torch_storage_ext._torch.modules import is_watched, substituted, without_modes
from torch_storage_ext._torch.reruns import in_unknown_function
from torch_storage_ext.integrations._mlp.call import Call

_TOKENS = 8
_CHOICES = {"topk", "argmax", "multinomial"}
# Other shapes get other kernels, which round differently.
_TOLERANCE = 0.01

_verdicts = weakref.WeakKeyDictionary[nn.Module, dict[object, str | None]]()


def obstacle_to_chunking(module: nn.Module, call: Call, tensors: Sequence[Tensor]) -> str | None:
    parts = list(module.modules())
    if any(map(is_watched, parts[1:])):
        return "a module inside it has hooks, or is sharded by itself"
    if any(hasattr(each, "placements") for each in module.parameters()):
        return "its weights are spread over several processes"
    if any(type(each) is not nn.Parameter for each in module.parameters() if each.requires_grad):
        return "it trains a tensor subclass"
    if any("capacity" in name for each in parts for name in vars(each)):
        return "its experts have a capacity"
    if any(each.is_nested or each.shape[: len(call.tokens)] != call.tokens for each in tensors):
        return "it takes a tensor that has no row for each token"
    if not all(isinstance(each, int | float | str | None) for each in call.constants):
        return "it takes an object that may hold state"
    if in_unknown_function():
        return "it runs inside a custom Function, such as another library's checkpoint"
    known = _verdicts.setdefault(module, {})
    key = len(call.tokens), len(tensors), *((type(each), each.training) for each in parts)
    if key not in known:
        known[key] = _try(module, call, tensors)
    return known[key]


class _Unchunkable(Exception):
    pass


class _Watch(TorchFunctionMode):
    """Turns dropout off. `eval()` would also hide what a block does only in training."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_in_torch(func)
        if func is functional.dropout or func is torch.dropout:
            return args[0]
        if "distributed" in (getattr(func, "__module__", None) or ""):
            raise _Unchunkable("it communicates with other processes")
        result = func(*args, **(kwargs or {}))
        gives_places = name in _CHOICES or (name in ("max", "sort") and isinstance(result, tuple))
        if gives_places and args and args[0].is_floating_point():
            raise _Unchunkable("it chooses experts itself")
        return result


def _try(module: nn.Module, call: Call, tensors: Sequence[Tensor]) -> str | None:
    """See Note [Trying a block]."""
    device = tensors[0].device
    devices = [] if device.type == "cpu" else [device]
    with (
        torch.no_grad(),
        without_modes(),  # Selective checkpointing would count the trial's ops.
        torch.random.fork_rng(devices, device_type=device.type),
        substituted(module, {name: each.clone() for name, each in module.named_buffers()}),
    ):
        before = _attributes(module)
        try:
            samples = _samples(call, tensors)
            _run(call, samples)  # Quantized layers set themselves up in their first call.
            ready, buffers = _attributes(module), [each.clone() for each in module.buffers()]
            _compare(call, samples)
            is_same = all(map(_are_equal, buffers, module.buffers()))
            if not (is_same and _identities(ready) == _identities(_attributes(module))):
                raise _Unchunkable("it keeps state from one call to the next")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            for part, attributes in zip(module.modules(), before, strict=False):
                vars(part).clear()
                vars(part).update(attributes)
            if isinstance(error, _Unchunkable):
                return str(error)
            return f"it fails on fewer tokens, with {type(error).__name__}"
    return None


def _samples(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Two sequences, if the call has sequences. Only integers come from the real tokens."""
    generator, samples = torch.Generator().manual_seed(0), []
    shape = (*[1] * (call.token_dim - 1), 2, _TOKENS // 2) if call.token_dim else (_TOKENS,)
    for tensor in tensors:
        if tensor.is_floating_point():
            size = _TOKENS, *tensor.shape[len(call.tokens) :]
            rows = torch.randn(size, generator=generator, device="cpu").to(tensor)
        else:
            rows = tensor.flatten(0, call.token_dim)
            rows = rows[torch.arange(_TOKENS, device=rows.device) % len(rows)]
        samples.append(rows.unflatten(0, shape))
    return samples


def _run(call: Call, samples: Sequence[Tensor]) -> Tensor:
    """A row for each token."""
    copies, rank = [each.clone() for each in samples], len(call.tokens)
    with _Watch():
        result = call(*copies)
    if not isinstance(result, Tensor) or result.shape[:rank] != samples[0].shape[:rank]:
        raise _Unchunkable("it does not return one tensor with a row for each token")
    if not all(map(_are_equal, copies, samples)):
        raise _Unchunkable("it writes to its input")
    return result.flatten(0, call.token_dim).float()


def _compare(call: Call, samples: Sequence[Tensor]) -> None:
    whole = _run(call, samples)
    changed = [each.clone() for each in samples]
    for each in filter(Tensor.is_floating_point, changed):
        rows = each.flatten(0, call.token_dim)
        rows[1], rows[6] = torch.nan, 64 * rows[6]
    kept = [0, 2, 3, 4, 5, 7]
    if not _are_equal(_run(call, changed)[kept], whole[kept]):
        raise _Unchunkable("it mixes tokens")
    backwards = [call.in_one_row(each).flip(call.token_dim) for each in samples]
    parts = zip(*(each.tensor_split([3], call.token_dim) for each in backwards), strict=True)
    pieces = torch.cat([_run(call, part) for part in parts]).flip(0)
    if (pieces - whole).norm() > _TOLERANCE * whole.norm():
        raise _Unchunkable("its results depend on the tokens' places or number, or are random")


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _attributes(module: nn.Module) -> list[dict[str, Any]]:
    """Lists are copied, since a block may append to one."""
    return [
        {name: each.copy() if type(each) is list else each for name, each in vars(part).items()}
        for part in module.modules()
    ]


def _identities(attributes: list[dict[str, Any]]) -> list[dict[str, int]]:
    return [
        {name: len(each) if type(each) is list else id(each) for name, each in part.items()}
        for part in attributes
    ]
