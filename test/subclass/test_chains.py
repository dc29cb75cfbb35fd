"""Random chains of views and mutations leave wrappers as they leave plain tensors."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from subclass.kinds import Book, Mine, aliases, layout, values

# Each takes two tensors of the pool and a small number, and gives a tensor to add to the pool.
STEPS = {
    "slice": lambda a, b, n: a[n:],
    "step": lambda a, b, n: a[..., :: n + 1],
    "select": lambda a, b, n: a[n],
    "transpose": lambda a, b, n: a.transpose(0, -1),
    "unsqueeze": lambda a, b, n: a.unsqueeze(n),
    "view": lambda a, b, n: a.view(n + 1, -1),
    "reshape": lambda a, b, n: a.reshape(-1),
    "contiguous": lambda a, b, n: a.contiguous(),
    "split": lambda a, b, n: a.split(n + 1)[-1],
    "unsafe_chunk": lambda a, b, n: a.unsafe_chunk(n + 1)[-1],
    "diagonal": lambda a, b, n: a.diagonal(n),
    "detach": lambda a, b, n: a.detach(),
    "clone": lambda a, b, n: a.clone(),
    "add": lambda a, b, n: a + b,
    "add_": lambda a, b, n: a.add_(n + 1),
    "copy_": lambda a, b, n: a.copy_(b.clone()),
    "setitem": lambda a, b, n: a.__setitem__(n, -1) or a,
    "foreach": lambda a, b, n: (torch._foreach_add_([a, b], 1), a)[1],
    "out": lambda a, b, n: torch.neg(a, out=a.new_empty(0)),
    "t_": lambda a, b, n: a.t_(),
    "squeeze_": lambda a, b, n: a.squeeze_(),
    "unsqueeze_": lambda a, b, n: a.unsqueeze_(0),
    "resize_": lambda a, b, n: a.resize_(n + 1, 9).fill_(n),
    "set_": lambda a, b, n: a.set_(b),
    "set_ to nothing": lambda a, b, n: a.set_(),
}
position = st.integers(0, 15)
chains = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), position, position, st.integers(0, 2), st.booleans()),
    min_size=4,
    max_size=12,
)


def run(wrap, chain):
    pool, refused = [wrap(torch.arange(24.0).view(4, 6)), wrap(torch.ones(6))], []
    for index, (name, a, b, n, inference) in enumerate(chain):
        a, b = pool[a % len(pool)], pool[b % len(pool)]
        # In inference mode, and only there, a plain unsafe chunk remembers its base.
        inference = inference and name != "unsafe_chunk"
        # An inference tensor may be written only in inference mode.
        inference = inference or a.is_inference() or b.is_inference()
        try:
            with torch.inference_mode() if inference else contextlib.nullcontext():
                pool.append(STEPS[name](a, b, n))
        except (RuntimeError, IndexError):
            refused.append(index)
    return {
        "refused": refused,
        "identity": [[a is b for b in pool] for a in pool],
        "aliasing": [[aliases(a, b) for b in pool] for a in pool],
        "layouts": [layout(t) for t in pool],
        "versions": [None if t.is_inference() else t._version for t in pool],
        "values": [values(t) for t in pool],
    }


@pytest.mark.parametrize("cls", [Book, Mine])
@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(chain=chains)
def test_a_chain_of_views_and_mutations_ends_as_it_does_for_plain_tensors(cls, chain):
    assert run(cls, chain) == run(lambda t: t, chain)


@pytest.mark.parametrize("length", [30, 300])
def test_write_through_a_long_chain_of_views_is_replayed_in_a_few_ops(length):
    class Counting(Mine):
        slices = 0

    @Counting.implements(torch.ops.aten.slice)
    def _(func, *args):
        Counting.slices += 1
        return NotImplemented

    def gradient(wrap):
        x = torch.arange(3.0 * (length + 2)).view(-1, 3).requires_grad_()
        view = root = wrap(x * 1)
        for index in range(length):
            view = view[1:].t().t() if index % 7 else view[:-1]
        Counting.slices = 0
        view.mul_(view.detach().clone())
        (root.square().sum() + view.sum()).backward()
        return values(x.grad)

    expected = gradient(lambda t: t)
    assert gradient(Counting) == expected
    assert Counting.slices < 60
