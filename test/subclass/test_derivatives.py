"""Forward mode and torch.func across a wrapper's boundary, and overrides of composite ops."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import torch_storage_ext as tse
from subclass.kinds import Mine, Rows, Scaled, scaled

aten = torch.ops.aten


def test_a_tangent_flows_into_and_out_of_a_wrapper():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        result = Mine(dual) * 3 + dual
        for tensor in (result, result.unwrap()):
            assert forward_ad.unpack_dual(tensor).tangent.tolist() == [4, 4]
    t = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda t: (Mine(t) ** 3).unwrap(), t, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(
        lambda t: (Mine(t) ** 3).unwrap(), t, check_fwd_over_rev=True
    )


def test_batched_gradients_flow_through_a_wrapper():
    jacobian = torch.autograd.functional.jacobian
    result = jacobian(lambda t: (Mine(t) * 2).unwrap(), torch.ones(2), vectorize=True)
    assert result.tolist() == [[2, 0], [0, 2]]


TRANSFORMS = [
    torch.vmap,
    torch.func.grad,
    lambda f: lambda x: torch.func.jvp(f, (x,), (x,))[1],
]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_wrapping_inside_a_transform_says_what_to_do(transform):
    with pytest.raises(RuntimeError, match="Make it outside, and pass it"):
        transform(lambda x: Mine(x).sum())(torch.ones(2))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("w", [Mine(torch.arange(2.0)), scaled(2)])
@pytest.mark.parametrize("use", [lambda w: w, lambda w: w.unwrap(), lambda w: Mine(w)])
def test_a_wrapper_from_outside_works_inside_a_transform(transform, w, use):
    x, plain = torch.ones(2), w.decode()
    expected = transform(lambda x: (x * plain).sum())(x)
    assert transform(lambda x: (x * use(w)).sum())(x).tolist() == expected.tolist()


def overriding(op, base=Scaled):
    """A class whose override of `op` is no use to autograd, and the list of that one's calls."""
    calls = []

    class Overriding(base):
        pass

    @Overriding.implements(op)
    def _(func, *args, **kwargs):
        calls.append(func)
        plain = [a.decode() if isinstance(a, Overriding) else a for a in args]
        return func(*plain, **kwargs).detach()

    return Overriding, calls


def weight_of(cls, dtype=torch.float32):
    return cls(torch.randint(-9, 9, (3, 4)).char(), torch.tensor(0.5, dtype=dtype), dtype=dtype)


@pytest.mark.parametrize("name", [aten.linear, aten.linear.default, F.linear])
@pytest.mark.parametrize("spelling", [F.linear, aten.linear, aten.linear.default])
@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_an_override_of_linear_runs_once_in_every_mode(name, spelling, mode):
    cls, calls = overriding(name)
    w, x, bias = weight_of(cls), torch.ones(2, 5, 4, requires_grad=True), torch.ones(3)
    plain = w.decode()
    with mode():
        actual, expected = spelling(x, w, bias), F.linear(x, plain, bias)
    assert calls == [aten.linear.default]
    assert (type(actual), actual.requires_grad) == (torch.Tensor, expected.requires_grad)
    torch.testing.assert_close(actual, expected)
    if expected.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))


@pytest.mark.parametrize(
    ("op", "program"),
    [
        (aten.linear, lambda x, w, b: F.linear(x, w, b).mul_(x.sum())),
        (aten.linear, lambda x, w, b: F.linear(x[0], w) * b),
        (aten.linear, lambda x, w, b: F.linear(x, weight=w, bias=b)),
        (aten.matmul, lambda x, w, b: (w @ x.t()).t().mul_(b)),
    ],
)
def test_an_overridden_composite_has_every_derivative_of_the_op(op, program):
    cls, calls = overriding(op, Mine)
    inputs = [torch.randn(size).double().requires_grad_() for size in ((2, 4), (3, 4), (3,))]

    def function(x, w, b):
        result = program(x, cls(w), b)
        return result.unwrap() if isinstance(result, cls) else result

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert calls


def test_training_through_an_override_of_linear_neither_decodes_nor_saves_the_input():
    class Fast(Scaled):
        def decode(self):
            decodes.append(1)
            return super().decode()

    Fast.implements(F.linear)(lambda func, x, w: x @ w.codes.float().t() * w.scale)
    w, decodes, saved = weight_of(Fast), [], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda _: w):
        F.linear(torch.ones(4, requires_grad=True), w)
    assert (decodes, [type(t) for t in saved]) == ([], [Fast])


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_override_of_linear_is_compiled(dynamic):
    class Doubling(Scaled):
        pass

    Doubling.implements(F.linear)(lambda func, x, w, *bias: 2 * func(x, w.decode(), *bias))
    layer, x = torch.nn.Linear(4, 3), torch.randn(2, 4, requires_grad=True)
    layer.weight = torch.nn.Parameter(weight_of(Doubling), requires_grad=False)

    def program(x):
        return layer(x) + layer.weight.sum()

    torch.compiler.reset()
    compiled = torch.compile(program, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    results = compiled(x), program(x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, layer.bias)) for y in results))


def test_a_class_that_overrides_linear_is_otherwise_unchanged():
    cls, calls = overriding(F.linear)
    child = type("Child", (cls,), {})
    w, x = weight_of(child), torch.ones(2, 4)
    assert (type(w + 1), type(copy.deepcopy(w)), type(torch.nn.Parameter(w))) == (
        torch.Tensor,
        child,
        child,
    )
    assert torch.equal(torch.vmap(F.linear, (0, None))(x, w), F.linear(x, w.decode()))
    calls.clear()
    F.linear(x, w)
    F.linear(x, scaled(3, 4))
    assert len(calls) == 1


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_a_random_op_has_the_gradient_of_the_numbers_that_it_drew(mode):
    cls, calls = overriding(aten.dropout, Mine)
    w = cls(torch.ones(64), requires_grad=True)
    with mode():
        result = torch.dropout(w, 0.5, True)
    if result.requires_grad:
        assert torch.autograd.grad(result.sum(), w)[0].tolist() == result.tolist()
    assert len(calls) == (mode is torch.no_grad)


def declining(op):
    """A transparent class whose override of `op` always asks for the default."""
    cls = type("Declining", (Mine,), {})
    cls.implements(op)(lambda *args, **kwargs: NotImplemented)
    return cls


def test_an_overridden_batch_norm_updates_its_running_statistics_once():
    x, means = torch.randn(3, 4, requires_grad=True), []
    for wrap in (torch.clone, declining(aten.batch_norm)):
        means.append(torch.zeros(4))
        F.batch_norm(wrap(x), means[-1], torch.ones(4), training=True)
    torch.testing.assert_close(*means)


@pytest.mark.parametrize("base_requires_grad", [False, True])
@pytest.mark.parametrize(
    ("op", "view"),
    [
        (aten.einsum, lambda w: torch.einsum("ij->ji", w)),
        (aten.atleast_3d, aten.atleast_3d),
        (aten.sum_to_size, lambda w: w.sum_to_size(2, 3)),
    ],
)
def test_a_write_to_an_undeclared_view_enters_the_history_of_its_base(op, view, base_requires_grad):
    x, factor = torch.randn(2, 3, requires_grad=base_requires_grad), torch.tensor(2.0)
    inputs, gradients = [factor.requires_grad_(), x][: 1 + base_requires_grad], []
    for wrap in (torch.clone, declining(op)):
        base = wrap(x * 1)
        view(base).mul_(factor)
        gradients.append([g.tolist() for g in torch.autograd.grad(base.sum(), inputs)])
    torch.testing.assert_close(*gradients)


def test_unwrapped_values_keep_their_gradient_when_the_encoding_is_written_later():
    class Cast(tse.WrapperTensor):
        def decode(self):
            return self.inner.to(self.dtype)  # With equal dtypes this is the inner tensor itself.

        def encode(self, values):
            return Cast(values)

    w, x = Cast(torch.ones(2)), torch.ones(2, requires_grad=True)
    loss = (x * w.unwrap()).sum()
    w.add_(5)
    assert torch.autograd.grad(loss, x)[0].tolist() == [1, 1]
    torch.compiler.reset()
    compiled = torch.compile(lambda w: w.unwrap() * 2, backend="aot_eager", fullgraph=True)
    assert compiled(w).tolist() == [12, 12]


def test_an_override_of_einsum_is_reached_where_torch_can_redispatch():
    cls, calls = type("Counting", (Mine,), {}), []
    cls.implements(aten.einsum)(lambda *args: calls.append(1) or NotImplemented)
    assert torch.einsum("i,i", cls(torch.ones(2)), torch.ones(2)).item() == 2
    assert len(calls) == hasattr(torch.overrides, "redispatch_function")


def test_an_override_is_reached_from_a_python_function_where_torch_can_redispatch():
    cls, calls = overriding(aten.layer_norm)
    w, x = weight_of(cls), torch.randn(3, 4)
    assert torch.equal(F.layer_norm(x, (3, 4), w), F.layer_norm(x, (3, 4), w.decode()))
    assert len(calls) == hasattr(torch.overrides, "redispatch_function")


def test_another_subclass_still_gets_its_torch_function():
    class Other(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "other"

    w, other = weight_of(overriding(F.linear)[0]), torch.ones(4).as_subclass(Other)
    assert torch.add(w, other) == torch.add(other, w) == F.linear(w, other) == "other"


def test_only_a_composite_op_may_be_named_by_its_function():
    with pytest.raises(TypeError, match="not <function relu"):
        tse.WrapperTensor.implements(F.relu)


def test_override_and_encode_may_call_the_constructor_in_forward_mode():
    class Own(tse.WrapperTensor):
        pass

    Own.implements(aten.neg)(lambda func, tensor: Own(func(tensor.inner)))
    with forward_ad.dual_level():
        negated = forward_ad.unpack_dual(-Own(forward_ad.make_dual(torch.ones(2), torch.ones(2))))
        assert negated.primal.tolist() == negated.tangent.tolist() == [-1, -1]
        written = forward_ad.make_dual(Rows.of(-torch.ones(1, 2)), torch.ones(1, 2)).abs_()
        assert [each.tolist() for each in forward_ad.unpack_dual(written)] == [[[1, 1]], [[-1, -1]]]
