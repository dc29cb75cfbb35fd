"""Times alias correction and whole wrapper ops against torch's, in one run.

    python benchmarks/aliasing.py

It exits with an error if a target is missed.
"""

import statistics
import timeit

import torch
from torch.utils import _python_dispatch, _pytree

import torch_storage_ext as tse

aten = torch.ops.aten
WHOLE_ADD_TARGET = 3
ROUNDS = 21
SECONDS_PER_ROUND = 0.02


def by_the_book(correct_aliasing):
    """The wrapper of torch's tutorials, which unwraps and wraps with pytree."""

    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            return torch.Tensor._make_wrapper_subclass(
                cls,
                inner.size(),
                strides=inner.stride(),
                storage_offset=inner.storage_offset(),
                dtype=inner.dtype,
                device=inner.device,
            )

        def __init__(self, inner):
            self.inner = inner

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            inner_args, inner_kwargs = _pytree.tree_map_only(cls, lambda w: w.inner, (args, kwargs))
            out = _pytree.tree_map_only(torch.Tensor, cls, func(*inner_args, **inner_kwargs))
            return correct_aliasing(func, args, kwargs, out)

    return Wrapper


class Mine(tse.WrapperTensor):
    pass


def median_ns(statement, namespaces):
    """The time of `statement` in each namespace. They take turns, so that drift hits all alike."""
    timers = [timeit.Timer(statement, globals=namespace) for namespace in namespaces]
    for timer in timers:
        timer.timeit(10)
    counts = [max(1, int(SECONDS_PER_ROUND * 100 / timer.timeit(100))) for timer in timers]
    rounds = [
        [timer.timeit(count) / count * 1e9 for timer, count in zip(timers, counts, strict=True)]
        for _ in range(ROUNDS)
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def time_the_correction():
    """Prints a table, and yields the name of each missed target."""
    wrapper = by_the_book(_python_dispatch.return_and_correct_aliasing)
    a, b, buffer, result = (wrapper(torch.ones(4, 4)) for _ in range(4))
    calls = {
        "add": (aten.add.Tensor, (a, b), {}, result, 8),
        "view": (aten.view.default, (a, [16]), {}, wrapper(a.inner.view(16)), 4),
        "add_": (aten.add_.Tensor, (a, b), {}, wrapper(a.inner), 50),
        "add, out=": (aten.add.out, (a, b), {"out": buffer}, wrapper(buffer.inner), 20),
    }
    print(f"{'the correction alone':24}{'torch ns':>10}{'ours ns':>10}{'gain':>8}{'target':>8}")
    for name, (func, args, kwargs, out, target) in calls.items():
        call = {"func": func, "args": args, "kwargs": kwargs, "out": out}
        theirs, ours = median_ns(
            "correct(func, args, kwargs, out)",
            [{**call, "correct": m.return_and_correct_aliasing} for m in (_python_dispatch, tse)],
        )
        print(f"{name:24}{theirs:10.0f}{ours:10.0f}{theirs / ours:7.1f}x{target:7}x")
        if theirs / ours < target:
            yield name


def time_whole_ops():
    """Prints a table, and yields the name of each missed target."""
    classes = [by_the_book(m.return_and_correct_aliasing) for m in (_python_dispatch, tse)] + [Mine]
    print(f"\n{'a whole op, us':24}{'by the book':>12}{'+ our function':>18}{'WrapperTensor':>18}")
    for statement in ("w + w", "w.view(16)", "w.add_(1)", "torch.add(w, w, out=out)"):
        namespaces = [
            {"torch": torch, "w": cls(torch.ones(4, 4)), "out": cls(torch.ones(4, 4))}
            for cls in classes
        ]
        book, *others = median_ns(statement, namespaces)
        cells = "".join(f"{ns / 1e3:11.1f} ({book / ns:.1f}x)" for ns in others)
        print(f"{statement:24}{book / 1e3:12.1f}{cells}")
        if statement == "w + w" and book / others[-1] < WHOLE_ADD_TARGET:
            yield statement
    print(f"target: w + w at least {WHOLE_ADD_TARGET}x faster on WrapperTensor")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if missed := [*time_the_correction(), *time_whole_ops()]:
        raise SystemExit(f"missed: {', '.join(missed)}")
