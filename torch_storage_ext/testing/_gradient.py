"""The `gradient` check: derivatives through the class against those through plain tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_storage_ext._torch import opinfo
from torch_storage_ext.testing._calls import Arguments, Call, copies, map_once, tensors_in
from torch_storage_ext.testing._contents import Convert
from torch_storage_ext.testing._outcome import Control, Difference, Outcome, judge, raises
from torch_storage_ext.testing._subject import (
    NEVER_ROUNDED,
    ROUNDED_REPEATEDLY,
    NothingToCompare,
    Subject,
)
from torch_storage_ext.testing._values import close


class _Derivatives(NamedTuple):
    by_name: dict[str, Tensor | None]  # None means zero, as it does in autograd.
    results: list[Tensor]


_Mode = Callable[[Call, Arguments, Convert], _Derivatives]


def _is_differentiable(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.is_complex())


def _variables(call: Call, arguments: Arguments) -> dict[str, Tensor]:
    """The arguments to differentiate by. In the `weight` variant, the weight is frozen."""
    frozen = {id(weight) for weight in call.to_wrap()} if call.variant == "weight" else set()
    named = zip(call.input_names(), tensors_in(call.arguments), tensors_in(arguments), strict=True)
    return {
        name: tensor
        for name, template, tensor in named
        if _is_differentiable(template) and id(template) not in frozen
        # A keyword argument, such as a loss's class weights, is usually not differentiable.
        if name.startswith("args")
    }


def _direction(like: Tensor, seed: int, wrap: Convert) -> Tensor:
    """A tangent or a cotangent for `like`, with the same values on each side of the comparison."""
    generator = torch.Generator().manual_seed(seed)
    direction = torch.randn(like.shape, dtype=like.dtype, generator=generator).to(like.device)
    return direction if type(like) is Tensor else wrap(direction)


def _run(call: Call, arguments: Arguments) -> list[Tensor]:
    (first, *rest), kwargs = arguments
    if call.variant == "inplace":  # Autograd forbids writing to a leaf.
        first = opinfo.map_tensors(torch.clone, first)
    return tensors_in(call.run(((first, *rest), kwargs)))


def _backward(call: Call, arguments: Arguments, wrap: Convert) -> _Derivatives:
    variables = _variables(call, arguments)
    for variable in variables.values():
        variable.requires_grad_()
    results = _run(call, arguments)
    roots = {i: r for i, r in enumerate(results) if r.requires_grad and _is_differentiable(r)}
    if not roots:
        return _Derivatives({}, results)
    gradients = torch.autograd.grad(
        list(roots.values()),
        list(variables.values()),
        [_direction(root, index, wrap) for index, root in roots.items()],
        allow_unused=True,
    )
    names = [f"the gradient of {name}" for name in variables]
    return _Derivatives(dict(zip(names, gradients, strict=True)), results)


def _forward(call: Call, arguments: Arguments, wrap: Convert) -> _Derivatives:
    seeds = {id(v): index for index, v in enumerate(_variables(call, arguments).values())}

    def make_dual(tensor: Tensor) -> Tensor:
        if id(tensor) not in seeds:
            return tensor
        dual: Tensor = forward_ad.make_dual(tensor, _direction(tensor, seeds[id(tensor)], wrap))
        return dual

    with forward_ad.dual_level():
        results = _run(call, map_once(make_dual, arguments))
        tangents = {
            f"the tangent of result {index}": forward_ad.unpack_dual(result).tangent
            for index, result in enumerate(results)
            if _is_differentiable(result)
        }
    return _Derivatives(tangents, results)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _defined(derivatives: _Derivatives) -> dict[str, Tensor]:
    return {name: value for name, value in derivatives.by_name.items() if value is not None}


def _expected(mode: _Mode, call: Call, arguments: Arguments) -> dict[str, Tensor]:
    """Plain torch's derivatives, leaving out those for which there is no single right answer."""
    direct, detour = copies(arguments), copies(arguments)
    try:
        expected = _defined(mode(call, direct, _unchanged))
        with opinfo.PassThrough() as watcher:
            again = _defined(mode(call, detour, _unchanged))
    except Exception:
        return {}
    if watcher.drew_random_numbers:
        return {}
    # Many of torch's formulas have a second version for subclasses. Where the derivative is not
    # unique, as at a tie or for a singular matrix, the two can disagree.
    return {
        name: value
        for name, value in expected.items()
        if name in again and close(again[name], value)
    }


def _check_mode(mode: _Mode, label: str, call: Call, subject: Subject) -> Outcome:
    twins = subject.twins(call)
    expected = _expected(mode, call, twins.plain)
    if not expected or not twins.readable:
        return Outcome(compared=False)
    try:
        actual = mode(call, twins.wrapped, subject.wrap_if_lossless)
    except Exception as error:
        return judge(
            error, "gradient", label, lambda: mode(call, twins.wrapped_by(Control), Control)
        )
    if call.variant == "inplace" and twins.rounding.size:
        # The derivative was taken at a rounded result, which can change it by any amount.
        return Outcome(compared=False)
    derivatives = _defined(actual)
    encoded = any(type(t) is not Tensor for t in [*actual.results, *derivatives.values()])
    slack = ROUNDED_REPEATEDLY if encoded else NEVER_ROUNDED
    for name, value in expected.items():
        if name not in derivatives:
            if not value.to_dense().any():
                continue
            cause, detail = f"{label} loses a derivative", f"{name} is missing"
        elif subject.holds(derivatives[name], value, twins.rounding, slack):
            continue
        else:
            cause = f"{label} gives wrong values"
            detail = subject.describe(name, derivatives[name], value)
        return Outcome(differences=[Difference("gradient", cause, detail)])
    return Outcome()


def check_gradient(call: Call, subject: Subject) -> Outcome:
    if not call.info.supports_autograd or opinfo.leaves_memory_uninitialized(call.info):
        raise NothingToCompare
    arguments = subject.twins(call).wrapped
    if raises(lambda: call.run(arguments)):
        raise NothingToCompare  # The ordinary comparison has reported it.
    backward = _check_mode(_backward, "backward", call, subject)
    return backward.merge(_check_mode(_forward, "forward mode", call, subject))
