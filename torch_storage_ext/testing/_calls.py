"""The calls that a sweep makes: OpInfo samples, each in several variants."""

import copy
import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_storage_ext._torch import opinfo
from torch_storage_ext._torch.pytree import tree_leaves

VARIANTS = ("functional", "method", "inplace", "out", "out_empty", "weight")
# The `gradient` check reports under these names what is wrong with wrapping and unwrapping.
BOUNDARY_OPS = ("wrap", "unwrap")

# The position of the weight among the arguments of the ops that layers use. A quantized class has
# special kernels for a quantized weight with plain activations, which only this variant reaches.
_WEIGHT_POSITIONS = {
    "addmm": 2,
    "bmm": 1,
    "matmul": 1,
    "mm": 1,
    "nn.functional.conv1d": 1,
    "nn.functional.conv2d": 1,
    "nn.functional.conv3d": 1,
    "nn.functional.linear": 1,
}

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def seed_torch(*, accelerators: bool) -> None:
    # `torch.manual_seed` is slow, because it records a stack trace for each idle accelerator.
    (torch if accelerators else torch.default_generator).manual_seed(0)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def select_ops(names: Sequence[str] | None) -> list[Any]:
    """The OpInfos of these names. `div` means all of its forms, `div.floor_rounding` one."""
    infos = opinfo.database()
    if names is None:
        return infos
    known = {name for info in infos for name in (info.name, opinfo.full_name(info))}
    for name in names:
        if name not in known:
            near = [other for other in sorted(known) if other.endswith(f".{name}")]
            near = near or difflib.get_close_matches(name, known)
            hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
            raise ValueError(f"torch {torch.__version__} has no OpInfo named {name!r}.{hint}")
    return [info for info in infos if info.name in names or opinfo.full_name(info) in names]


def boundary_ops() -> list[Any]:
    """An OpInfo for each of `BOUNDARY_OPS`. Only its samples are used, which are single tensors."""
    infos = [copy.copy(find_op("neg")) for _ in BOUNDARY_OPS]
    for info, name in zip(infos, BOUNDARY_OPS, strict=True):
        info.name = name
    return infos


def find_op(full_name: str) -> Any:
    if full_name in BOUNDARY_OPS:
        return boundary_ops()[BOUNDARY_OPS.index(full_name)]
    return next(info for info in select_ops([full_name]) if opinfo.full_name(info) == full_name)


def copy_with_layout(tensor: Tensor) -> Tensor:
    """A copy with the same strides and offset, which `clone` does not keep."""
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone()
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def map_once(function: Callable[[Tensor], Tensor], arguments: Arguments) -> Arguments:
    """Applies `function` once to each tensor, so that a tensor passed twice stays one tensor."""
    distinct = {id(tensor): tensor for tensor in tensors_in(arguments)}
    mapped = {key: function(tensor) for key, tensor in distinct.items()}
    result: Arguments = opinfo.map_tensors(lambda tensor: mapped[id(tensor)], arguments)
    return result


def copies(arguments: Arguments) -> Arguments:
    return map_once(copy_with_layout, arguments)


def _is_method(function: Any) -> bool:
    return function is not None and getattr(Tensor, function.__name__, None) is function


def has_variant(info: Any, variant: str) -> bool:
    return {
        "functional": True,
        "method": _is_method(info.method_variant),
        "inplace": info.inplace_variant is not None,
        "out": bool(info.supports_out),
        "out_empty": bool(info.supports_out),
        "weight": info.name in _WEIGHT_POSITIONS,
    }[variant]


@dataclass(frozen=True)
class Call:
    """One variant of one sample. Its arguments are templates: run it on copies."""

    info: Any
    variant: str
    arguments: Arguments

    @classmethod
    def of(cls, info: Any, variant: str, sample: Arguments) -> "Call | None":
        """None if the op has no such variant, or if torch itself refuses the sample."""
        if not has_variant(info, variant):
            return None
        if variant == "method" and not isinstance(sample[0][0], Tensor):
            return None
        if variant not in ("out", "out_empty"):
            return cls(info, variant, sample)
        try:
            result = cls(info, "functional", sample).run(copies(sample))
        except Exception:
            return None
        # The buffers hold an unlikely value, so that we notice an `out` that is never written.
        buffers = [
            torch.full(t.shape if variant == "out" else (0,), 7, dtype=t.dtype, device=t.device)
            for t in tensors_in(result)
        ]
        out = buffers[0] if isinstance(result, Tensor) else tuple(buffers)
        return cls(info, variant, (sample[0], {**sample[1], "out": out}))

    def to_wrap(self) -> list[Tensor]:
        """The arguments that are offered to `wrap`."""
        if self.variant == "weight":
            return tensors_in(self.arguments[0][_WEIGHT_POSITIONS[self.info.name] :][:1])
        return tensors_in(self.arguments)

    def run(self, arguments: Arguments, *, compiled: bool = False) -> Any:
        args, kwargs = arguments
        function = self.info.op
        if self.variant in ("method", "inplace"):
            function = getattr(self.info, f"{self.variant}_variant")
            if _is_method(function) and isinstance(args[0], Tensor):
                function = getattr(type(args[0]), function.__name__)  # The class's own, if any.
        if compiled:
            function = _compile(function, as_method=self.variant in ("method", "inplace"))
        seed_torch(accelerators=not all(t.is_cpu for t in tensors_in(self.arguments)))
        return function(*args, **kwargs)

    def repeats_functional(self, arguments: Arguments) -> bool:
        """Whether this method call reaches the class exactly as the functional variant does."""
        if self.variant != "method":
            return False
        tensor, method = arguments[0][0], self.info.method_variant
        overridden = getattr(type(tensor), method.__name__) is not method
        return not (overridden or torch.overrides.has_torch_function(tensors_in(arguments)))

    def input_names(self) -> list[str]:
        """A name for each of `tensors_in(arguments)`."""
        args, kwargs = self.arguments
        named = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
        return [
            name if isinstance(value, Tensor) else f"{name}[{index}]"
            for name, value in named.items()
            for index in range(len(tensors_in(value)))
        ]

    def __str__(self) -> str:
        args, kwargs = opinfo.map_tensors(_Sketch, self.arguments)
        parts = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        suffix = "_" if self.variant == "inplace" and not self.info.name.endswith("_") else ""
        receiver = f"{parts.pop(0)}." if self.variant == "method" else ""
        return " ".join(f"{receiver}{self.info.name}{suffix}({', '.join(parts)})".split())


def _compile(function: Any, *, as_method: bool) -> Any:
    name = getattr(function, "__name__", "")
    as_method = as_method and hasattr(Tensor, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if as_method:  # Dynamo cannot trace every unbound method.
            return getattr(args[0], name)(*args[1:], **kwargs)
        return function(*args, **kwargs)

    torch.compiler.reset()
    # A subclass is taken apart before Inductor would see the graph, so Inductor would only add
    # time. Without `fullgraph`, a class that cannot be traced would run eagerly and always pass.
    return torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=False)


@dataclass(frozen=True, repr=False)
class _Sketch:
    """Prints as a tensor's dtype and shape, such as `float32[2, 3]`."""

    tensor: Tensor

    def __repr__(self) -> str:
        return f"{str(self.tensor.dtype).removeprefix('torch.')}{list(self.tensor.shape)}"
