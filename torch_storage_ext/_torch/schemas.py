"""What an op's schema says about aliasing, and what it leaves out."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket

# These return views of their first argument, and hide that from autograd by not declaring it.
_UNDECLARED_VIEWS = {
    "aten::_unsafe_view",
    "aten::unsafe_chunk",
    "aten::unsafe_split",
    "aten::unsafe_split_with_sizes",
}
_ANNOTATED_LIST = re.compile(r"Tensor\(([^)]*)\)\??\[")


class Link(NamedTuple):
    """An argument that the op writes to, or returns a view of."""

    name: str
    position: int
    result: int | None  # The result that is the argument, or a view of it.
    writes: bool  # If false, the result is a view of the argument.
    bumps_version: bool  # Whether we must bump its version, because autograd will not.
    is_out: bool  # Whether it is an `out=` argument, which the op may resize.
    optional_argument: bool
    optional_result: bool


class Plan(NamedTuple):
    """All that `return_and_correct_aliasing` needs to know about one overload."""

    op_name: str
    result_count: int
    links: tuple[Link, ...]
    may_copy: bool  # Only the inner tensors can tell which results are views, and of what.
    shares_version: bool  # Whether views have their base's version counter.
    negates: bool  # Whether the op flips the negative bit of its result.
    relayout: Callable[..., None] | None  # Repeats an in-place view op on the wrapper.


def plan(func: Any, relayout: Callable[..., None] | None = None) -> Plan:
    if not isinstance(func, OpOverload):
        raise TypeError(
            "func must be an OpOverload such as torch.ops.aten.add.Tensor, "
            f"not {type(func).__name__}"
        )
    schema = func._schema
    arguments, returns = schema.arguments, schema.returns
    alias_sets = _alias_sets(schema)
    argument_sets, result_sets = alias_sets[: len(arguments)], alias_sets[len(arguments) :]
    undeclared = schema.name in _UNDECLARED_VIEWS and bool(returns) and not schema.is_mutable
    if undeclared:
        argument_sets[0] = result_sets[0] = {"undeclared"}

    # See Note [What autograd does around __torch_dispatch__] in csrc/aliasing.h.
    tracked = _has_kernel(func, "ADInplaceOrView")
    may_copy = is_composite(func) and not undeclared and not schema.is_mutable
    links = []
    for position, (argument, names) in enumerate(zip(arguments, argument_sets, strict=True)):
        if "Tensor" not in str(argument.type):
            continue
        writes = argument.alias_info is not None and argument.alias_info.is_write
        link = Link(
            name=argument.name,
            position=position,
            result=None,
            writes=writes,
            bumps_version=writes and not tracked and _kernel_bumps_version(func, argument),
            is_out=writes and (argument.kwarg_only or argument.name == "out"),
            optional_argument=_is_optional(argument),
            optional_result=False,
        )
        for index in [index for index, others in enumerate(result_sets) if names & others]:
            # The schema does not settle the relation if the result may alias several arguments,
            # or if it pairs a list with a single tensor. A list of views of one tensor is fine.
            result = returns[index]
            ambiguous = sum(bool(result_sets[index] & others) for others in argument_sets) > 1
            one_to_one = _is_list(argument) == _is_list(result)
            unclear = ambiguous or (not one_to_one and (writes or _is_list(argument)))
            may_copy |= unclear
            is_argument = writes and not unclear
            links.append(
                link._replace(
                    result=index,
                    writes=is_argument,
                    bumps_version=is_argument and link.bumps_version,
                    optional_result=_is_optional(result),
                )
            )
        if writes and not any(other.writes and other.position == position for other in links):
            links.append(link)
    return Plan(
        op_name=str(func),
        result_count=len(returns),
        links=tuple(links),
        may_copy=may_copy,
        shares_version=not undeclared,
        negates=schema.name == "aten::_neg_view",
        relayout=relayout if is_inplace_view(func) else None,
    )


def is_inplace_view(func: OpOverload) -> bool:
    """Whether `func` changes a tensor's layout or storage, and not its values."""
    return torch.Tag.inplace_view in func.tags


def is_composite(func: OpOverload) -> bool:
    """Whether autograd splits `func` into other ops, so that it is seen only in inference mode."""
    return _has_kernel(func, "CompositeImplicitAutograd") and not any(
        _has_kernel(func, key) for key in ("CPU", "CompositeExplicitAutograd")
    )


def decompose(func: OpOverload, args: Any, kwargs: Any) -> Any:
    """Runs a composite op as the ops that autograd would have split it into."""
    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _has_kernel(func: OpOverload, key: str) -> bool:
    # Some overloads, such as the ones that ask for sizes, are unknown to the dispatcher.
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )


def _kernel_bumps_version(func: OpOverload, argument: Any) -> bool:
    """Whether the kernel writes `argument` through other ops, each of which bumps its version."""
    if func.namespace != "aten":
        return True  # Unknown, and a missed bump is a wrong gradient.
    # The rest write through raw pointers: fused optimizers, batch norm's running statistics.
    return is_composite(func) or (_is_list(argument) and not func.name().startswith("aten::_fused"))


def _alias_sets(schema: Any) -> list[set[str]]:
    """The alias set of each argument, then of each result."""
    # Python is not shown the annotation on a list's elements, so that is read from the text.
    of_elements = iter(_ANNOTATED_LIST.findall(str(schema)))
    sets: list[set[str]] = []
    for value in (*schema.arguments, *schema.returns):
        names = set() if value.alias_info is None else set(value.alias_info.before_set)
        if value.alias_info is not None and not names and _is_list(value):
            names = set(re.findall(r"[\w$]+", next(of_elements, "").partition("->")[0]))
        sets.append(names - {"*"})
    return sets


def _is_list(value: Any) -> bool:
    return "List[" in str(value.type)


def _is_optional(value: Any) -> bool:
    return str(value.type).startswith("Optional[")
