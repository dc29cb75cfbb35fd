"""What a WrapperTensor subclass can declare: metadata, overrides and an encoding."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn

import torch_storage_ext as tse
from subclass.kinds import Mine, Scaled, aliases, layout, scaled

aten = torch.ops.aten


class Tagged(tse.WrapperTensor):
    inner_names = ("elem",)
    metadata_names = ("tag",)

    def __new__(cls, tag, elem):
        return super().__new__(cls, elem, tag=tag)


def test_results_take_the_metadata_of_the_first_wrapper():
    a, b = Tagged("a", torch.ones(2)), Tagged("b", torch.ones(2))
    assert [w.tag for w in (a + b, b + a, torch.ones(2) + b, *a.split(1))] == list("abbaa")
    assert repr(copy.deepcopy(a)) == "Tagged(tensor([1., 1.]), tag='a')"


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_overrides_are_inherited_may_decline_and_apply_inside_composite_ops(mode):
    class Parent(tse.WrapperTensor):
        pass

    class Child(Parent):
        pass

    seen, w = [], Child(torch.ones(2, 2))
    w @ w  # Registering later must not leave a stale route.

    @Parent.implements(aten.mm)
    def _(func, a, b):
        seen.append("parent")
        return torch.zeros(2, 2)

    @Child.implements(aten.mm.default)
    def _(func, a, b):
        seen.append("child")
        return NotImplemented

    with mode():
        assert (w @ w).tolist() == [[0, 0], [0, 0]]
        assert aliases(w.reshape(4), w)
        assert not aliases(w.t().reshape(4), w)
    assert seen == ["child", "parent"]
    assert (Mine(w.inner) @ w.inner).tolist() == [[2, 2], [2, 2]]


def test_an_encoded_class_computes_on_decoded_values_and_keeps_its_form_when_copied():
    w = Scaled(torch.tensor([1, 2]), scale=torch.tensor(0.5), shift=1, dtype=torch.float32)
    assert type(w + 0) is torch.Tensor
    file = io.BytesIO()
    torch.save(w, file)
    with torch.serialization.safe_globals([Scaled]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for twin in (w.detach(), w.clone(), w.double(), copy.deepcopy(w), loaded, nn.Parameter(w)):
        assert (type(twin), twin.codes.dtype, twin.tolist()) == (Scaled, torch.int64, [1.5, 2])
    assert aliases(w.detach(), w)
    assert not tse.shares_memory(w.clone(), w)
    assert (w.double().dtype, w.double().scale.dtype) == (torch.float64, torch.float64)
    assert w.to("meta").codes.is_meta
    assert w.int().tolist() == [1, 2]


def test_an_encoded_class_may_have_another_size_than_its_inner_tensor():
    class Nibbles(tse.WrapperTensor):
        def decode(self):
            return torch.stack([self.inner >> 4, self.inner & 15], -1).flatten()

    w = Nibbles(torch.tensor([0x12, 0x34], dtype=torch.uint8), size=(4,))
    assert (w.shape, w.clone().shape, (w * 2).tolist()) == ((4,), (4,), [2, 4, 6, 8])


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda w: w.add_(1), r"writes to a Scaled.*implements\(torch.ops.aten.add_.Tensor\)"),
        (lambda w: torch.neg(torch.ones(2, 2), out=w), "writes to a Scaled"),
        (lambda w: torch._foreach_neg_([w]), "writes to a Scaled"),
        (lambda w: w.copy_(torch.ones(2, 2)), "writes to a Scaled"),
        (lambda w: w.copy_(scaled(2)), "writes to a Scaled"),
        (lambda w: w.t_(), "writes to a Scaled"),
        (lambda w: w[0].zero_(), "writes to a view of an encoded tensor, which is read-only"),
        (lambda w: w[0].copy_(w[1]), "writes to a view"),
        (lambda w: w.view(torch.int32), "reinterprets a Scaled"),
    ],
)
def test_an_encoded_class_refuses_writes_that_it_does_not_override(program, message, mode):
    w = scaled(2, 2)
    with pytest.raises(NotImplementedError, match=message), mode():
        program(w)
    assert w.tolist() == [[0, 0.5], [1, 1.5]]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: x[1:, ::2].t()[1],
        lambda x: x.expand(2, 3, 4),
        lambda x: x.reshape(2, 6).unbind(1)[4],
        lambda x: x.t().reshape(12),
        lambda x: x.t().contiguous(),
        lambda x: x[1].double(),
        lambda x: x[1:].detach(),
    ],
)
def test_an_encoded_tensor_has_the_views_of_a_plain_one(program, mode):
    w = scaled(3, 4)
    plain = w.decode()
    with mode():
        actual, expected = program(w), program(plain)
    assert (layout(actual), actual.tolist()) == (layout(expected), expected.tolist())
    assert aliases(actual, w) == aliases(expected, plain)


def test_a_view_of_an_encoded_tensor_holds_no_decoded_copy_and_sees_later_writes():
    w = scaled(2, 2)
    row = w[1]
    w.copy_(Scaled(w.codes, torch.tensor(2.0), dtype=torch.float32))
    assert row.tolist() == copy.deepcopy(row).tolist() == [4, 6]
    assert tse.shares_memory(row, w.codes)


def test_a_view_is_right_when_decode_gives_other_strides_than_the_tensor_has():
    class Transposing(tse.WrapperTensor):
        def decode(self):
            return self.inner.t()

    t = torch.arange(6.0).view(2, 3)
    assert Transposing(t, size=(3, 2))[1].tolist() == t.t()[1].tolist()


def test_an_encoded_tensor_is_copied_into_a_like_one_or_a_plain_one():
    source, target = scaled(2), Scaled(torch.zeros(2, dtype=torch.int8), torch.tensor(9.0))
    assert (
        target.float().copy_(source).tolist() == torch.zeros(2).copy_(source).tolist() == [0, 0.5]
    )


def test_several_inner_tensors_need_decode():
    class Pair(tse.WrapperTensor):
        inner_names = ("a", "b")

    with pytest.raises(NotImplementedError, match="must define decode"):
        Pair(torch.ones(1), torch.ones(1)) + 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: Mine(), TypeError, r"Mine\(inner\) is missing 'inner'"),
        (lambda t: Mine(t, t), TypeError, "got 2 positional arguments"),
        (lambda t: Mine(t, inner=t), TypeError, "unexpected or repeated argument 'inner'"),
        (lambda t: Mine([1]), TypeError, "inner must be a Tensor, not list"),
        (lambda t: Mine(t.to_sparse()), ValueError, "wraps dense tensors"),
        (lambda t: Mine(t, dtype=torch.int8), TypeError, r"define decode\(\)"),
        (lambda t: Scaled(t, t, size=(-1,)), ValueError, "must not be negative"),
        (lambda t: Mine.implements(torch.mm), TypeError, "ops such as torch.ops.aten.mm"),
        (lambda t: Mine.implements(), TypeError, "ops such as torch.ops.aten.mm"),
        (lambda t: type("C", (Mine,), {"inner_names": "a"}), TypeError, "tuple of strings"),
        (lambda t: type("C", (Mine,), {"inner_names": ()}), ValueError, "at least one"),
        (lambda t: type("C", (Mine,), {"inner_names": ("data",)}), ValueError, "have that already"),
        (lambda t: type("C", (Mine,), {"metadata_names": ("encode",)}), ValueError, "'encode'"),
        (lambda t: type("C", (Mine,), {"metadata_names": ("inner",)}), ValueError, "twice"),
    ],
)
def test_misuse_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2))
