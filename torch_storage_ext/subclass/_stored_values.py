"""Python values as JSON, for the stored format of _state_dict.py.

None, booleans, numbers, strings and lists stand for themselves. Anything else is an object with one
key, which names its kind. Reading imports nothing, and builds only the classes that it is given.
"""

import base64
import dataclasses
import enum
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_SEQUENCE_KINDS = {cls: kind for kind, cls in _SEQUENCES.items()}
_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS = {str(value): value for value in vars(torch).values() if type(value) in _CONSTANT_TYPES}


class MissingClassError(ValueError):
    """The file is sound, but needs a class that the caller did not name."""


class Classes:
    """The classes that a file may build.

    One is found by its name, so a file still loads when its class has moved to another module. The
    module decides only between classes of the same name.
    """

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes = set(classes)
        for cls in self._classes:
            if not isinstance(cls, type):
                raise TypeError(f"classes must hold classes, not {cls!r}")

    def find(self, stored_name: str) -> Any:
        module, name = stored_name.split(":")
        found = [cls for cls in self._classes if cls.__name__ == name]
        if len(found) > 1:
            found = [cls for cls in found if cls.__module__ == module]
        if len(found) != 1:
            raise MissingClassError(
                f"this state dict needs the class {module}.{name}. If you trust that class, pass "
                "it in classes=, and no other class of that name."
            )
        return found[0]


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__name__}"


def to_json(value: Any, write_tensor: Callable[[Tensor], Any]) -> Any:
    def write(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return [write(item) for item in value]
        if isinstance(value, Tensor):
            return {"tensor": write_tensor(value)}
        if kind in _SEQUENCE_KINDS:
            return {_SEQUENCE_KINDS[kind]: write(list(value))}
        if isinstance(value, dict):
            return {"dict": [[write(key), write(item)] for key, item in value.items()]}
        if kind in _CONSTANT_TYPES:
            return {"constant": str(value)}
        if kind is torch.device:
            return {"device": str(value)}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, enum.Enum):
            return {"enum": [name_of(kind), write(value.value)]}
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return {"namedtuple": [name_of(kind), write(list(value))]}
        if dataclasses.is_dataclass(kind):
            fields = {f.name: write(getattr(value, f.name)) for f in dataclasses.fields(kind)}
            return {"dataclass": [name_of(kind), fields]}
        raise TypeError(
            f"it holds a {kind.__name__}, which cannot be stored as text. Use numbers, strings, "
            "dtypes, enums, containers or dataclasses."
        )

    return write(value)


def from_json(node: Any, classes: Classes, read_tensor: Callable[[Any], Tensor]) -> Any:
    def read(node: Any) -> Any:
        if isinstance(node, list):
            return [read(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "tensor":
            return read_tensor(content)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](read(list(content)))
        if kind == "dict":
            return dict(read(content))
        if kind == "constant":
            return _CONSTANTS[content]
        if kind == "device":
            return torch.device(content)
        if kind == "bytes":
            return base64.b64decode(content, validate=True)
        name, state = content
        cls = classes.find(name)
        if kind == "enum" and issubclass(cls, enum.Enum):
            return cls(read(state))
        if kind == "namedtuple" and issubclass(cls, tuple):
            return cls._make(read(state))
        if kind == "dataclass" and state.keys() == {f.name for f in dataclasses.fields(cls)}:
            instance = object.__new__(cls)  # As pickle does: `__post_init__` has run once already.
            for field, item in state.items():
                object.__setattr__(instance, field, read(item))
            return instance
        raise ValueError(f"a stored {kind} does not fit the class {cls.__name__}")

    return read(node)
