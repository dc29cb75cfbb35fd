"""One call of a feed-forward block."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class Call:
    """Calls `forward` with other tensors, and keeps none of those that it was made from.

    Attributes:
        tokens: The shape of the first tensor without its last dimension.
    """

    def __init__(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]):
        given = dict([*enumerate(args), *kwargs.items()])
        tensors = tensors_among(args, kwargs)
        self._forward = forward
        self._keys = [key for key, each in given.items() if isinstance(each, Tensor)]
        self._given = {**given, **dict.fromkeys(self._keys)}
        self.tokens = tuple(tensors[0].shape[:-1])

    def __call__(self, *tensors: Tensor) -> Any:
        named: dict[Any, Any] = {**self._given, **dict(zip(self._keys, tensors, strict=True))}
        args = [named.pop(key) for key in self._given if isinstance(key, int)]
        return self._forward(*args, **named)

    @property
    def constants(self) -> list[Any]:
        return [each for key, each in self._given.items() if key not in self._keys]

    @property
    def token_dim(self) -> int:
        """Where the tokens are in the result of `in_one_row`."""
        return len(self.tokens) - 1

    def in_one_row(self, tensor: Tensor) -> Tensor:
        """All sequences as one, with as many dimensions as before."""
        rank = len(self.tokens)
        count = math.prod(tensor.shape[:rank])
        return tensor.reshape(*[1] * self.token_dim, count, *tensor.shape[rank:])


def tensors_among(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
