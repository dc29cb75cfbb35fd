"""Wrappers under torch.compile and export."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from subclass.kinds import Book, Mine, Scaled, aliases, scaled, values

both_classes = pytest.mark.parametrize("cls", [Book, Mine])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_inductor_trains_with_dynamic_shapes_in_one_graph():
    def loss(x, weight):
        return (x @ weight.t()).relu().sum()

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(loss, backend=counter, fullgraph=True, dynamic=True)
    for rows in (5, 7, 9):
        plain = [torch.randn(size, requires_grad=True) for size in ((rows, 3), (4, 3))]
        wrapped = [Mine(t, requires_grad=True) for t in plain]
        expected, actual = loss(*plain), compiled(*wrapped)
        expected.backward()
        actual.backward()
        torch.testing.assert_close(actual.inner, expected.detach())
        torch.testing.assert_close([w.grad.inner for w in wrapped], [t.grad for t in plain])
    assert counter.frame_count == 1


@both_classes
@pytest.mark.parametrize("dynamic", [False, True])
def test_mutations_and_views_of_an_input_survive_compilation(cls, dynamic):
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=dynamic)
    def program(x):
        x[1:].mul_(2)
        return x.t(), x + 1

    w = cls(torch.ones(2, 3))
    view, fresh = program(w)
    assert values(w) == [[1, 1, 1], [2, 2, 2]]
    assert (values(view), values(fresh)) == ([[1, 2]] * 3, [[2, 2, 2], [3, 3, 3]])
    assert (aliases(view, w), aliases(fresh, w)) == (True, False)


@both_classes
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_may_alias(cls, dynamic):
    w = cls(torch.ones(2, 3))
    add = torch.compile(lambda a, b: a + b, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert values(add(w, w.detach())) == [[2] * 3] * 2


@pytest.mark.parametrize(("cls", "dynamic"), [(Book, False), (Mine, False), (Mine, True)])
def test_a_view_can_be_an_input(cls, dynamic):
    compiled = torch.compile(lambda x: x * 2, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert values(compiled(cls(torch.arange(6.0).view(3, 2))[1:].t())) == [[4, 8], [6, 10]]
    t = torch.randn(9, 5)
    for view in (lambda x: x[2:], lambda x: x[3:7, 1:], lambda x: x[4]):
        assert values(compiled(view(cls(t)))) == (view(t) * 2).tolist()


@pytest.mark.parametrize("alias", [lambda w: w.detach(), lambda w: w[:], lambda w: w.unwrap()])
def test_mutating_aliased_inputs_is_refused_rather_than_wrong(alias):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def program(a, b):
        a.mul_(2)
        return b + 1

    w = Mine(torch.ones(2)).clone()
    with pytest.raises(RuntimeError, match="aliased inputs that are mutated"):
        program(w, alias(w))


def test_a_wrapper_can_be_made_and_opened_inside_a_graph():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def program(t, w):
        return Mine(t * 2).sin(), w.inner + 1, w.data * 3

    t = torch.ones(2, requires_grad=True)
    made, opened, data = program(t, Mine(torch.ones(2)))
    made.backward(torch.ones_like(made))
    torch.testing.assert_close(t.grad, 2 * torch.full((2,), 2.0).cos())
    assert (type(made), opened.tolist(), values(data)) == (Mine, [2, 2], [3, 3])


def test_unwrap_is_differentiable_inside_a_graph():
    w = Mine(torch.ones(2), requires_grad=True)
    result = torch.compile(lambda w: (w * w).unwrap(), backend="aot_eager", fullgraph=True)(w)
    result.sum().backward()
    assert (type(result), values(w.grad)) == (torch.Tensor, [2, 2])


def test_graph_breaks_do_not_compile_the_wrappers_own_code():
    def program(w):
        w = w + 1
        w.tolist()
        return copy.deepcopy(w) * w.nonzero().shape[0]

    graphs = []
    for x in (torch.ones(2), Mine(torch.ones(2))):
        counter = CompileCounterWithBackend("eager")
        assert values(torch.compile(program, backend=counter)(x)) == [4, 4]
        graphs.append(counter.frame_count)
    assert graphs[1] <= graphs[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_of_an_encoded_tensor_compile(dynamic):
    def program(x, w):
        return x.transpose(0, 1) @ w[1:].t()

    x, w = torch.randn(2, 5, 4, requires_grad=True), scaled(3, 4)
    compiled = torch.compile(program, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    actual, expected = compiled(x, w), program(x, w.decode())
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))


def test_an_encoded_tensor_compiles_and_its_metadata_is_guarded():
    compiled = torch.compile(lambda w: w * 2, backend="aot_eager", fullgraph=True, dynamic=True)
    w = scaled(3)
    assert compiled(w).tolist() == [0, 1, 2]
    w.shift = 1
    assert compiled(w).tolist() == [2, 3, 4]


def factor():
    return 2


class Helped(Scaled):
    def decode(self):
        return self.codes * factor()


def test_an_edit_to_what_decode_calls_is_seen_although_the_disk_cache_is_warm(monkeypatch):
    def run():
        torch.compiler.reset()
        counters.clear()
        return torch.compile(lambda w: w + 0, fullgraph=True)(w).tolist()

    w = Helped(torch.ones(1, 1), torch.ones(()))
    assert run() == run() == [[2]]
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    monkeypatch.setitem(globals(), "factor", lambda: 3)
    assert run() == [[3]]


def test_a_compiled_plain_function_takes_a_wrapped_gradient():
    t = torch.ones(2, requires_grad=True)
    doubled = torch.compile(lambda t: t * 2, backend="aot_eager")(t)
    (doubled * Mine(torch.full((2,), 3.0))).sum().backward()
    assert t.grad.tolist() == [6, 6]


def test_a_compiled_function_runs_in_inference_mode():
    w = Mine(torch.ones(2, 2))
    with torch.inference_mode():
        result = torch.compile(lambda x: x.t().reshape(4) + 1, backend="aot_eager", fullgraph=True)(
            w
        )
    assert values(result) == [2] * 4


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 exports no subclass parameter")
def test_a_model_with_wrapped_parameters_exports():
    model = torch.nn.Linear(2, 2, bias=False)
    model.weight = torch.nn.Parameter(Mine(torch.eye(2)))
    x = torch.randn(3, 2)
    assert values(torch.export.export(model, (x,), strict=False).module()(x)) == x.tolist()


@pytest.mark.parametrize("make", [scaled, lambda *size: Mine(torch.ones(size))])
def test_empty_wrapper_can_be_an_input(make):
    compiled = torch.compile(lambda w: w @ torch.ones(0, 2), backend="aot_eager", fullgraph=True)
    assert compiled(make(3, 0)).tolist() == [[0, 0]] * 3
