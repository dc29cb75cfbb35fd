"""`t`, `Mine(t)` and `unwrap()` are views of each other. The oracle uses `view_as` instead."""

import gc
import random
import weakref

import pytest
import torch
from torch.autograd import forward_ad

import torch_storage_ext as tse
from subclass.kinds import Mine, Rows, Scaled

# Dynamo asks every input for its gradient.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")


class Labelled(tse.WrapperTensor):
    metadata_names = ("label",)


def view(tensor):
    return tensor.view_as(tensor)


def unwrap(tensor):
    return tensor.unwrap() if isinstance(tensor, tse.WrapperTensor) else view(tensor)


def plain(tensor):
    return plain(tensor.unwrap()) if isinstance(tensor, tse.WrapperTensor) else tensor


def derivatives(function):
    """The result, its gradient and that one's gradient."""
    x = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3).requires_grad_()
    result = plain(function(x))
    (first,) = torch.autograd.grad(result.exp().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(plain(first).square().sum(), x)
    return result, plain(first), plain(second)


def tangent(function):
    with forward_ad.dual_level():
        x = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)
        return plain(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent)


def assert_like_plain_views(program, measure):
    expected = measure(lambda x: program(x, view))
    torch.testing.assert_close(measure(lambda x: program(x, Mine)), expected)


@pytest.mark.parametrize("measure", [derivatives, tangent])
@pytest.mark.parametrize("start", [lambda x: x * 1, torch.ones_like], ids=["active", "constant"])
@pytest.mark.parametrize("read", range(3))
@pytest.mark.parametrize("written", range(3))
def test_a_write_to_one_enters_the_history_of_the_others(written, read, start, measure):
    def program(x, wrap):
        t = start(x)
        tensors = t, (w := wrap(t)), unwrap(w)
        tensors[written].add_(x.sin()).relu_()
        return tensors[read]

    assert_like_plain_views(program, measure)


@pytest.mark.parametrize("measure", [derivatives, tangent])
@pytest.mark.parametrize("seed", range(25))
def test_random_chains_of_views_and_writes(seed, measure):
    def program(x, wrap):
        choose = random.Random(seed).choice
        nest = view if wrap is view else lambda t: Labelled(t, "outer")
        steps = [wrap, wrap, nest, unwrap, unwrap, lambda t: t.t(), lambda t: t[len(t) // 3 :]]
        tensors = [choose([wrap, view])(x) * 1]
        for _ in range(8):
            tensors.append(choose(steps)(choose(tensors[-2:])))
            if choose([True, False]):
                choose(tensors).mul_(0.5).add_(x.square().mean())
        return sum(plain(tensor).sin().mean() for tensor in tensors)

    assert_like_plain_views(program, measure)


def test_the_gradient_of_a_plain_tensor_stays_plain():
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    t = x * 1
    Mine(t).relu_()
    t.sum().backward()
    assert (type(x.grad), x.grad.tolist()) == (torch.Tensor, [0, 1])


def test_a_write_crosses_a_change_of_dtype():
    def program(x, wrap):
        z = x * (1 + 2j)
        wrap(torch.view_as_real(z))[1:].mul_(3)
        unwrap(wrap(z.conj())).mul_(1j)
        return torch.view_as_real(z * 1)

    assert_like_plain_views(program, derivatives)


def test_a_wrapper_keeps_its_metadata_when_autograd_makes_it_again():
    w = Labelled(torch.ones(2, requires_grad=True), "kept") * 1
    w.retain_grad()
    values = w.unwrap()
    w.mul_(2)
    values.sum().backward()
    assert (w.grad.label, w.grad.tolist()) == ("kept", [1, 1])


def test_a_hook_on_a_view_in_between_still_runs():
    x = torch.ones(4, requires_grad=True)
    part = x[1:]
    part.register_hook(lambda grad: grad * 5)
    Mine(part).unwrap().sum().backward()
    assert x.grad.tolist() == [0, 5, 5, 5]


def under(mode, function, *args):
    with mode():
        return function(*args)


@pytest.mark.parametrize("wrap", [view, Mine, lambda t: Mine(t).unwrap()])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda wrap, leaf: wrap(leaf), "a view of a leaf"),
        (lambda wrap, leaf: wrap((leaf * 1).unbind()[0]), "returns multiple views"),
        (lambda wrap, leaf: under(torch.no_grad, wrap, leaf * 1), "created in no_grad mode"),
        (lambda wrap, leaf: under(torch.inference_mode, wrap, leaf * 1), "in inference mode"),
    ],
)
def test_writes_that_autograd_cannot_follow_are_refused(wrap, make, message):
    tensor = make(wrap, torch.ones(2, 2, requires_grad=True))
    with pytest.raises(RuntimeError, match=message):
        tensor.mul_(2)


def test_a_constant_that_was_wrapped_under_no_grad_takes_a_recorded_write():
    t, x = torch.ones(2), torch.ones(2, requires_grad=True)
    under(torch.no_grad, Mine, t).add_(x)
    assert torch.autograd.grad(t.sum(), x)[0].tolist() == [1, 1]


def detached_slice(x):
    return torch.ones(6, 3, dtype=x.dtype)[2:].detach().add_(x)


@pytest.mark.parametrize("part", [view, lambda t: t[:2]])
def test_a_write_is_followed_in_a_tensor_that_starts_inside_its_storage(part):
    def program(x, wrap):
        t = detached_slice(x)
        wrap(part(t))[1:].mul_(3)
        return t

    assert_like_plain_views(program, derivatives)


def test_a_write_that_torch_would_misplace_raises():
    t = detached_slice(torch.ones(4, 3, requires_grad=True))
    Mine(t).unwrap()[:1].mul_(3)
    with pytest.raises(RuntimeError, match="Clone that slice"):
        t.sum().backward()


def test_a_change_of_layout_stays_with_the_tensor_that_it_is_made_to():
    t = torch.ones(2, 3)
    w = Mine(t).t_()
    t.unsqueeze_(0)
    assert (t.shape, w.shape, (w + 1).shape) == ((1, 2, 3), (3, 2), (3, 2))


def test_views_across_the_boundary_leave_no_cycle():
    t = torch.ones(4, requires_grad=True) * 1
    values = Mine(t)[1:].unwrap().mul_(2)
    storage = weakref.ref(t.untyped_storage())
    gc.disable()
    try:
        del t, values
        assert storage() is None
    finally:
        gc.enable()


def test_a_write_to_an_encoded_tensor_leaves_the_activation_that_it_was_made_of():
    class Cast(tse.WrapperTensor):
        def decode(self):
            return self.inner.to(self.dtype)

        def encode(self, values):
            return Cast(values)

    t = torch.tensor([-1.0, 1.0], requires_grad=True) * 1
    assert (Cast(t).relu_().tolist(), t.tolist()) == ([0, 1], [-1, 1])


def rows():
    return Rows.of(torch.ones(2, 2))


def mine():
    return Mine(torch.ones(2, 2)) * 1


@pytest.mark.parametrize(
    ("make", "saved", "write"),
    [
        (mine, lambda w: w, lambda w: w.inner.add_(1)),
        (mine, lambda w: w.t().decode(), lambda w: w.add_(1)),
        (mine, lambda w: w, lambda w: w[0].inner.add_(1)),
        (mine, lambda w: w, lambda w: under(torch.inference_mode, lambda: w.unwrap().add_(1))),
        (
            lambda: torch.ones(2),
            view,
            lambda t: under(torch.inference_mode, lambda: Mine(t).neg_()),
        ),
        (rows, lambda w: w, lambda w: w.codes.zero_()),
        (rows, lambda w: w.t(), lambda w: w.scales.zero_()),
        (lambda: torch.nn.Parameter(rows(), False), lambda w: w.scales, lambda w: w[0].mul_(4)),
        (lambda: rows().clone(), lambda w: w, lambda w: w.scales.zero_()),
    ],
)
def test_autograd_notices_a_write_on_the_other_side_of_what_it_saved(make, saved, write):
    tensor = make()
    loss = (torch.ones(2, requires_grad=True) * saved(tensor)).sum()
    write(tensor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_through_data_goes_unnoticed_as_for_a_plain_tensor():
    w = mine()
    w.data.add_(1)
    assert (w._version, w.inner._version) == (0, 0)


def test_wrapping_leaves_the_version_of_a_tensor_that_the_caller_holds():
    scale = torch.ones(()).add_(1)
    Scaled(torch.ones(2), scale)
    assert scale._version == 1


@pytest.fixture
def compiled():
    torch.compiler.reset()

    def compile_unless_oracle(function, wrap, **options):
        return function if wrap is view else torch.compile(function, backend="aot_eager", **options)

    return compile_unless_oracle


def gradient(function):
    x = torch.linspace(-1, 1, 12).view(4, 3).requires_grad_()
    result = plain(function(x))
    return result, plain(torch.autograd.grad(result.sum(), x)[0])


def writes_inside(x, wrap, compile):
    def inside(t):
        wrap(t).relu_()
        w = wrap(t * 2)
        unwrap(w * 1).add_(t)
        unwrap(w).add_(-1).relu_()
        return unwrap(w) + t

    t = x * 1
    return compile(inside)(t) + t


def writes_to_a_view_that_it_takes(x, wrap, compile):
    t = x * 1
    return compile(lambda w: unwrap(w.relu_()) + 1)(wrap(t[1:])[1:]) + t[:2]


def takes_views(x, wrap, compile):
    values = unwrap((wrap(x) * 1)[1:])[1:]
    return compile(lambda w, values: unwrap(w) * values)(wrap(x[1:])[1:], values)


def returns_a_wrapper_of_its_input(x, wrap, compile):
    t = x * 1
    w = compile(lambda t: wrap(t)[1:])(t)
    t.mul_(3)
    w.relu_()
    return plain(w).sum() + t


def returns_its_input_unwrapped(x, wrap, compile):
    w = wrap(x) * 1
    compile(lambda w: unwrap(w))(w).relu_()
    return w


def returns_both_sides(x, wrap, compile):
    def both(x):
        t = x * 1
        return wrap(t)[1:], t[:3]

    w, t = compile(both)(x)
    w.relu_()
    return t


@pytest.mark.parametrize(
    ("program", "dynamic"),
    [
        (writes_inside, False),
        (writes_to_a_view_that_it_takes, False),
        (takes_views, True),
        (returns_a_wrapper_of_its_input, True),
        (returns_its_input_unwrapped, False),
        (returns_both_sides, False),
    ],
)
def test_views_hold_in_and_around_a_compiled_graph(program, dynamic, compiled):
    def run(x, wrap):
        return program(x, wrap, lambda f: compiled(f, wrap, fullgraph=True, dynamic=dynamic))

    assert_like_plain_views(run, gradient)


def test_views_hold_across_graph_breaks(compiled):
    def broken(x, wrap):
        t = x * 1
        w = wrap(t)
        torch._dynamo.graph_break()
        w.relu_()
        torch._dynamo.graph_break()
        return t * 2

    assert_like_plain_views(lambda x, wrap: compiled(broken, wrap)(x, wrap), gradient)


def test_a_compiled_output_that_cannot_be_replayed_refuses_a_write(compiled):
    z = torch.ones(2, requires_grad=True) * 1j
    w = compiled(lambda z: Mine(torch.view_as_real(z)), Mine, fullgraph=True)(z)
    with pytest.raises(RuntimeError, match="cannot follow a write to this output"):
        w.relu_()


@pytest.mark.parametrize("make", [mine, rows])
def test_a_compiled_backward_notices_a_write_to_the_wrapper(make, compiled):
    w = make()
    loss = compiled(lambda x, w: plain(x @ w).sum(), Mine)(torch.ones(2, requires_grad=True), w)
    w.mul_(4)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
