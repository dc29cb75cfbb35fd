"""return_and_correct_aliasing, through subclasses. A plain tensor says what is right."""

import contextlib
import inspect
import pickle
import types

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

import torch_storage_ext as tse
from subclass.kinds import Book, Mine, Unguarded, aliases, layout, values
from torch_storage_ext._torch import schemas

aten = torch.ops.aten
correct = tse.return_and_correct_aliasing
every_class = pytest.mark.parametrize("cls", [Book, Unguarded, Mine])

library = torch.library.Library("tse_aliasing_test", "DEF")
custom = torch.ops.tse_aliasing_test
for schema, kernel in {
    "rows(Tensor(a) x) -> Tensor(a)[]": lambda x: list(x.unbind()),
    "flat(Tensor(a)[] xs) -> Tensor(a)[]": lambda xs: [x.view(-1) for x in xs],
    "bump(Tensor(a!)[] xs) -> Tensor(a!)[]": lambda xs: [x.add_(1) for x in xs],
    "bump_some(Tensor(a!)?[] xs) -> ()": lambda xs: xs[-1].add_(1).grad,
    "bump_rows(Tensor(a!) x) -> Tensor(a!)[]": lambda x: list(x.add_(1).unbind()),
    "row(int i, *, Tensor(a) x) -> Tensor(a)": lambda i, *, x: x[i],
    "fill(int i, *, Tensor(a!) x) -> Tensor(a!)": lambda i, *, x: x.fill_(i),
    "mixed(Tensor(a!) x, Tensor(b) y) -> (Tensor, Tensor(b), Tensor(a!))": (
        lambda x, y: (x + y, y.t(), x.add_(y))
    ),
    "maybe_view(Tensor(a) x, bool give) -> Tensor(a)?": lambda x, give: x.t() if give else None,
    "maybe_write(Tensor x, Tensor(a!)? y=None) -> Tensor(a!)?": (
        lambda x, y=None: y if y is None else y.add_(x)
    ),
    "either(Tensor(a) x, Tensor(b) y, bool first) -> Tensor(a|b)": (
        lambda x, y, first: (x if first else y).t()
    ),
}.items():
    name = library.define(schema)
    library.impl(name, kernel, "CPU")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")


@torch.library.custom_op("tse_aliasing_test::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.numpy()[:] *= 2


def observe(wrap, program, mode=contextlib.nullcontext):
    """All that can be seen of two 2x3 inputs, an empty one and the results, after `program`."""
    inputs = [wrap(t) for t in (torch.arange(6.0).view(2, 3), torch.ones(2, 3), torch.empty(0))]
    with mode():
        results = tree_leaves(program(*inputs))
    tensors = inputs + [result for result in results if result is not None]
    state = {
        "missing": [result is None for result in results],
        "identity": [[a is b for b in tensors] for a in tensors],
        "aliasing": [[aliases(a, b) for b in tensors] for a in tensors],
        "layout": [layout(t) for t in tensors],
        "flags": [(t.dtype, t.device, t.is_conj(), t.is_neg(), t.is_inference()) for t in tensors],
        # A kernel that writes twice bumps twice, which tells autograd no more than once.
        "written": [t._version > 0 for t in inputs],
        "values": [values(t.clone()) for t in tensors],
    }
    torch.autograd.graph.increment_version(inputs[0])
    state["shared versions"] = [
        not t.is_inference() and t._version == inputs[0]._version and aliases(t, inputs[0])
        for t in tensors
    ]
    return state


PROGRAMS = {
    "functional": lambda x, y, e: x + y,
    "view": lambda x, y, e: (x.view(6), x[1:], x.t(), x.expand(4, 2, 3)),
    "split": lambda x, y, e: (x.split(1), x.unbind(1), x.chunk(2), x.split([1, 2], 1)),
    "unsafe_split": lambda x, y, e: (x.unsafe_split(1), x.unsafe_split_with_sizes([1, 1])),
    "unsafe_chunk": lambda x, y, e: x.unsafe_chunk(2),
    "_unsafe_view": lambda x, y, e: aten._unsafe_view(x, [6]),
    "in place": lambda x, y, e: x.add_(y),
    "in place, composite": lambda x, y, e: x.square_(),
    "through a view": lambda x, y, e: x[0].add_(1),
    "out": lambda x, y, e: torch.add(x, 1, out=y),
    "empty out": lambda x, y, e: (torch.add(x.t(), 1, out=e), e[1]),
    "out of data-dependent size": lambda x, y, e: torch.masked_select(x, x > 2, out=e),
    "two outs": lambda x, y, e: torch.sort(x, out=(e, e.long())),
    "foreach": lambda x, y, e: torch._foreach_add_([x, y], 1),
    "out list": lambda x, y, e: torch.split_with_sizes_copy(x, [2], out=[y]),
    "out list, empty": lambda x, y, e: torch.unbind_copy(x, out=[e, y[0]]),
    "running statistics": lambda x, y, e: aten._native_batch_norm_legit(
        x, None, None, y[0], y[1], True, 0.1, 1e-5
    ),
    "t_": lambda x, y, e: x.t_(),
    "squeeze_": lambda x, y, e: (x.unsqueeze_(0), y[:1].squeeze_(0)),
    "as_strided_": lambda x, y, e: x.as_strided_([2], [2], 1),
    "resize_, then a view": lambda x, y, e: (x[0], x.resize_(40).fill_(1), x[30:]),
    "resize_ smaller": lambda x, y, e: x.resize_(2),
    "resize_as_": lambda x, y, e: e.resize_as_(x).zero_(),
    "set_ to nothing": lambda x, y, e: (x[0], x.set_()),
    "set_ to a tensor": lambda x, y, e: e.set_(x[1:].t()),
    "set_ to a storage": lambda x, y, e: e.set_(torch.ones(9).untyped_storage(), 1, [2], [3]),
    "reshape": lambda x, y, e: (x.reshape(6), x.t().reshape(6), x.t().flatten(), x.t().ravel()),
    "contiguous": lambda x, y, e: (aten.contiguous(x), x.t().contiguous()),
    "to": lambda x, y, e: (x.to(torch.float32), x.double(), x.to(torch.float32, copy=True)),
    "composite views": lambda x, y, e: (x.mT, x.narrow(1, 1, 2), x.tensor_split(2)),
    "undeclared composite views": lambda x, y, e: (
        torch.dropout(x, 0.5, False),
        torch.atleast_3d(x),
        torch.broadcast_tensors(x, y[0]),
        torch.einsum("ij->ji", x),
    ),
    "conj": lambda x, y, e: (z := torch.complex(x, y), z.conj(), z.conj()[0], z.conj().imag),
    "resolve_conj": lambda x, y, e: (z := torch.complex(x, y).conj(), z.resolve_conj(), z + 1),
    "negative view": lambda x, y, e: (n := x._neg_view(), n[0], n + 1, n._neg_view()),
    "custom list of views": lambda x, y, e: custom.rows(x),
    "custom view of each": lambda x, y, e: custom.flat([x, y]),
    "custom written list": lambda x, y, e: custom.bump([x, y]),
    "custom list with gaps": lambda x, y, e: custom.bump_some([None, y]),
    "custom written views": lambda x, y, e: custom.bump_rows(x),
    "custom keyword view": lambda x, y, e: custom.row(1, x=x),
    "custom keyword write": lambda x, y, e: custom.fill(1, x=x),
    "custom mixed": lambda x, y, e: custom.mixed(x, y),
    "custom optional view": lambda x, y, e: [custom.maybe_view(x, give) for give in (True, False)],
    "custom optional write": lambda x, y, e: (custom.maybe_write(x), custom.maybe_write(x, y)),
    "custom view of either": lambda x, y, e: [
        custom.either(x, y, first) for first in (True, False)
    ],
    "custom_op": lambda x, y, e: double(x),
}


@every_class
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_wrapper_ends_up_as_a_plain_tensor_does(cls, mode, name):
    if name == "out list, empty" and torch.__version__ < "2.7":
        pytest.skip("torch 2.6 does not resize this out for a plain tensor either")
    assert observe(cls, PROGRAMS[name], mode) == observe(lambda t: t, PROGRAMS[name], mode)


@pytest.mark.parametrize("name", ["empty out", "foreach", "unsafe_split", "out list"])
def test_the_comparison_catches_torchs_function(name):
    class Stock(Unguarded):
        correct = staticmethod(torch.utils._python_dispatch.return_and_correct_aliasing)

    with contextlib.suppress(IndexError):  # From indexing the out that was not resized.
        assert observe(Stock, PROGRAMS[name]) != observe(lambda t: t, PROGRAMS[name])


@every_class
def test_each_write_bumps_the_version_once(cls):
    w = cls(torch.ones(2))
    for count, write in enumerate(
        [
            lambda: w.add_(1),
            lambda: torch._foreach_add_([w], 1),
            lambda: torch.split_with_sizes_copy(torch.ones(2), [2], out=[w]),
            lambda: custom.bump([w]),
            lambda: double(w),
        ],
        start=1,
    ):
        write()
        assert w._version == count


@every_class
def test_a_view_of_an_inference_tensor_is_one_outside_inference_mode(cls):
    with torch.inference_mode():
        plain, wrapped = torch.ones(4), cls(torch.ones(4))
    assert wrapped[1:].is_inference() == plain[1:].is_inference() is True
    assert aliases(wrapped[1:], wrapped)


@every_class
def test_a_foreach_write_between_save_and_backward_is_an_error(cls):
    x = cls(torch.ones(2)).requires_grad_()
    loss = (x * x).sum()
    with torch.no_grad():
        torch._foreach_add_([x], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_class
def test_resizing_keeps_the_device_and_grows_the_storage(cls, device):
    w = cls(torch.ones(4, device=device))
    w.resize_(40)
    assert w.untyped_storage().device == w.device == w.inner.device
    assert w.untyped_storage().nbytes() == 160


@pytest.mark.parametrize("container", [tuple, list])
def test_every_result_of_a_split_is_aliased(container):
    w = Book(torch.ones(3))
    parts = container(Book(part) for part in w.inner.split(1))
    assert correct(aten.split.Tensor, (w, 1), {}, parts) is parts
    assert all(aliases(part, w) for part in parts)


def test_a_dense_view_of_a_subclass_keeps_its_data():
    w = Book(torch.arange(3.0))
    dense = correct(aten.alias.default, (w,), {}, w.inner[:])
    assert aliases(dense, w.inner)
    assert dense.tolist() == [0, 1, 2]


def test_a_view_that_sheds_one_of_two_wrappers_stays_with_the_inner_one():
    outer = Book(Mine(torch.ones(3)))
    assert aliases(correct(aten.alias.default, (outer,), {}, outer.inner[:]), outer.inner)


def test_a_subclass_view_of_a_dense_tensor_aliases_it():
    dense = torch.ones(3)
    assert aliases(correct(aten.alias.default, (dense,), {}, Book(dense[:])), dense)


@pytest.mark.parametrize("result", [lambda w: None, lambda w: w, lambda w: w.inner])
def test_a_written_argument_is_corrected_whatever_is_passed_as_its_result(result):
    w = Book(torch.empty(0))
    torch.add(torch.ones(2, 3), 1, out=w.inner)
    assert correct(aten.add.out, (torch.ones(2, 3), 1), {"out": w}, result(w)) is w
    w.inner.t_()
    assert correct(aten.t_.default, (w,), None, result(w)) is w
    assert layout(w) == layout(w.inner)


@pytest.mark.parametrize(
    "hold", [lambda t: [t], lambda t: {0: t}, lambda t: types.SimpleNamespace(t=t)]
)
def test_a_copy_is_told_from_a_view_when_the_inner_tensor_is_in_a_container(hold):
    def boxed(inner):
        w = Book(inner)
        w.inner = hold(inner)
        return w

    for inner, is_view in ((torch.ones(2, 3), True), (torch.ones(3, 2).t(), False)):
        w = boxed(inner)
        result = correct(aten.reshape.default, (w, [6]), {}, boxed(inner.reshape(6)))
        assert aliases(result, w) == is_view


def test_a_result_with_the_same_inner_tensor_and_other_metadata_is_not_its_argument():
    w, doubled = Book(torch.ones(2)), Book(torch.ones(2))
    w.scale, doubled.scale, doubled.inner = 1, 2, w.inner
    assert correct(aten.multiply.Scalar, (w, 2), {}, doubled) is doubled


def test_a_subclass_with_data_of_its_own_follows_its_result():
    class Holding(torch.Tensor):
        def __new__(cls, inner):
            holding = torch.Tensor._make_subclass(cls, inner)
            holding.inner = inner
            return holding

        correct = Book.correct
        __torch_dispatch__ = vars(Book)["__torch_dispatch__"]

    for name in ("t_", "empty out", "set_ to a tensor", "view"):
        assert observe(Holding, PROGRAMS[name]) == observe(lambda t: t, PROGRAMS[name])


@every_class
def test_fake_tensors_with_symbolic_sizes_alias_and_resize_without_guards(cls):
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes) as mode:
        pass
    fake = mode.from_tensor(torch.ones(4, 6), static_shapes=False)
    with mode:
        w, out = cls(fake), cls(torch.empty(0))
        view = w.t()
        assert not shapes.guards
        torch.add(view, 1, out=out)
        view.unsqueeze_(0)
    assert aliases(view, w)
    assert str(view.shape) == str(view.inner.shape) != "torch.Size([1, 6, 4])"
    assert str(out.shape) == str(out.inner.shape) != "torch.Size([6, 4])"
    assert view.device == out.device == torch.device("cpu")


def test_a_wrapper_view_of_a_fake_tensor_keeps_its_device_and_a_fake_view_its_storage():
    with FakeTensorMode():
        fake = torch.empty(3)
        w = correct(aten.alias.default, (fake,), {}, Book(fake[:]))
        dense = correct(aten.alias.default, (Book(fake),), {}, fake[:])
    assert w.device == torch.device("cpu")
    assert aliases(w, fake)
    assert aliases(dense, fake)


def test_sizes_with_nested_ints_are_left_alone():
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    view = nested.transpose(1, 2)
    size = view.size()
    assert correct(aten.transpose.int, (nested, 1, 2), {}, view) is view
    assert aliases(view, nested)
    assert view.size() == size
    assert correct(aten.mul_.Tensor, (nested, 2), {}, view) is nested


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w, v: (aten.view, (w, [2]), {}, v), TypeError, "not OpOverloadPacket"),
        (lambda w, v: ("view", (w, [2]), {}, v), TypeError, "must be an OpOverload"),
        (lambda w, v: (aten.t.default, w, {}, v), TypeError, "args must be a tuple"),
        (lambda w, v: (aten.t.default, (w,), [], v), TypeError, "kwargs must be a dict"),
        (lambda w, v: (aten.t.default, (), {}, v), TypeError, "argument 'self'.*NoneType"),
        (lambda w, v: (aten.t.default, (w,), {}, 3), TypeError, "must hold tensors, not int"),
        (lambda w, v: (aten.add.out, (w, w), {}, v), TypeError, "argument 'out'"),
        (lambda w, v: (aten.split.Tensor, (w, 1), {}, [v, 3]), TypeError, "must hold tensors"),
        (lambda w, v: (aten._foreach_neg_.default, ([w, 3],), {}, None), TypeError, "'self'"),
        (lambda w, v: (custom.mixed.default, (w, w), {}, (v, v)), TypeError, "has 3 results"),
        (lambda w, v: (custom.mixed.default, (w, w), {}, (v, 3, v)), TypeError, "not int"),
        (lambda w, v: (custom.flat.default, ([w, w],), {}, [v]), ValueError, "2 tensors.*has 1"),
        (lambda w, v: (aten.resize_.default, (w, "big"), {}, v), RuntimeError, "argument 'size'"),
    ],
)
def test_a_bad_call_raises_before_anything_is_changed(call, error, message):
    w, v = Book(torch.ones(2)), Book(torch.ones(1, 2))
    before = [(layout(t), t._version, tse.storage_id(t)) for t in (w, v)]
    with pytest.raises(error, match=message):
        correct(*call(w, v))
    assert [(layout(t), t._version, tse.storage_id(t)) for t in (w, v)] == before


def test_every_dispatcher_op_has_a_plan_that_covers_its_annotations():
    planned = 0
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace != "aten" and not hasattr(getattr(torch.ops, namespace), packet):
            continue  # A library has registered a kernel with no schema, which nobody can call.
        func = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        links = schemas.plan(func).links
        written = [a for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        assert {link.name for link in links if link.writes} == {
            a.name for a in written if "Tensor" in str(a.type)
        }, name
        if namespace == "aten":
            declared = {i for i, result in enumerate(func._schema.returns) if result.alias_info}
            assert declared <= {link.result for link in links}, name
        planned += 1
    assert planned > 3000


def test_ops_that_the_dispatcher_does_not_know_pass_through():
    assert correct(aten.sym_size.default, (Book(torch.ones(2)),), {}, [2]) == [2]


def test_it_has_the_signature_of_torchs_function_and_can_be_pickled():
    theirs = torch.utils._python_dispatch.return_and_correct_aliasing
    assert list(inspect.signature(correct).parameters) == list(inspect.signature(theirs).parameters)
    assert pickle.loads(pickle.dumps(correct)) is correct
    w = Book(torch.ones(1))
    assert correct(out=None, kwargs={}, args=(w,), func=aten.neg_.default) is w
