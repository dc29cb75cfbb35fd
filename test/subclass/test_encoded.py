"""An encoded tensor drops no write, and stays encoded when it is moved, allocated or loaded."""

import contextlib
import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_storage_ext as tse
from subclass.kinds import Mine, Rows, Scaled, aliases, linear_with, scaled
from torch_storage_ext._torch import undeclared

aten = torch.ops.aten
both_modes = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])


def matrix(device="cpu"):
    return torch.arange(12.0, device=device).view(3, 4)


WRITES = [
    lambda w: w.add_(2),
    lambda w: w.mul_(w > 3),
    lambda w: w.add_(w),
    lambda w: w.copy_(w),
    lambda w: w.copy_(torch.ones(4)),
    lambda w: w.zero_(),
    lambda w: w.data.sub_(1),
    lambda w: w.__setitem__((slice(1, None), slice(None, None, 2)), 7),
    lambda w: w.__setitem__(torch.tensor([0, 2]), torch.ones(4)),
    lambda w: w[0].copy_(w[2]),
    lambda w: w.t()[1].fill_(50),
    lambda w: w.view(-1)[3:9].neg_(),
    # The schemas of these three do not say that they may return a view.
    lambda w: torch.einsum("ij->ji", w).add_(1),
    lambda w: torch.atleast_3d(w).add_(1),
    lambda w: torch.dropout(w, 0.5, False).add_(1),
    lambda w: torch.add(torch.ones(3, 4), 1, out=w),
    lambda w: torch.add(w[1], w[2], out=w[0]),
    lambda w: torch.aminmax(torch.eye(4), dim=0, out=(w[0], w[1])),
    lambda w: torch._foreach_add_([w[0], w[1], w], 1),
    lambda w: torch._foreach_add_([w, w[1], torch.ones(2)], 1),
    lambda w: F.batch_norm(torch.tensor([[2.0] * 4, [4.0] * 4]), w[0], w[1], None, None, True, 1),
    lambda w: F.instance_norm(torch.tensor([[[2.0, 4]] * 4]), w[0], w[1], None, None, True, 1),
    lambda w: nn.init.constant_(w, 3),
]


@both_modes
@pytest.mark.parametrize("write", WRITES)
def test_with_encode_a_write_has_the_effect_that_it_has_on_a_plain_tensor(write, mode):
    plain, w = matrix(), Rows.of(matrix())
    alias, column, codes = w.detach(), w[:, 1], w.codes
    with mode():
        assert (write(w) is w) == (write(plain) is plain)
    assert w.tolist() == alias.tolist() == plain.tolist()
    assert column.tolist() == plain[:, 1].tolist()
    assert w.codes is codes
    if mode is contextlib.nullcontext:
        assert (w._version > 0) == (plain._version > 0)


@both_modes
@pytest.mark.parametrize("write", WRITES)
def test_without_encode_a_write_that_changes_a_value_is_refused(write, mode):
    plain, w = matrix(), Scaled(matrix().to(torch.int8), torch.tensor(1.0), dtype=torch.float32)
    write(plain)
    changes = not plain.equal(matrix())
    refusal = pytest.raises(NotImplementedError, match=r"encode\(\)")
    with mode(), refusal if changes else contextlib.nullcontext():
        write(w)
    assert w.tolist() == matrix().tolist()


def test_a_scalar_that_is_filled_with_itself_keeps_its_value():
    class Halved(tse.WrapperTensor):
        def decode(self):
            return self.inner * 2

        def encode(self, values):
            return Halved(values / 2)

    w = Halved(torch.tensor(1.25))
    assert w.fill_(w).item() == 2.5


def test_a_write_works_on_each_device(device):
    w = Rows.of(matrix()).to(device)
    w[1] = torch.ones(4, device=device)
    assert w.codes.device.type == device
    assert w.cpu().tolist()[:2] == [[0, 1, 2, 3], [1, 1, 1, 1]]


def test_a_write_is_compiled():
    def program(w):
        w[1:].mul_(2)
        return w + 1

    plain, w = matrix(), Rows.of(matrix())
    torch.compiler.reset()
    result = torch.compile(program, backend="aot_eager", fullgraph=True)(w)
    assert (result.tolist(), w.tolist()) == (program(plain).tolist(), plain.tolist())


def test_a_write_to_a_saved_weight_is_autograds_error():
    w = Rows.of(matrix())
    loss = F.linear(torch.ones(4, requires_grad=True), w).sum()
    w[0] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_assigning_plain_data_encodes_it():
    w = nn.Parameter(Rows.of(matrix()))
    w.data = torch.ones(2, 2)
    assert (type(w), w.tolist()) == (Rows, [[1, 1], [1, 1]])


def test_every_op_that_takes_running_statistics_is_known_to_write_them_or_not_to():
    read_only = ("backward", "no_training", "no_update", "functional")
    schemas = [
        schema
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and any(argument.name == "running_mean" for argument in schema.arguments)
        and not any(word in schema.name for word in read_only)
    ]
    assert len(schemas) > 10
    for schema in schemas:
        op = getattr(getattr(aten, schema.name[6:]), schema.overload_name or "default")
        call = {argument.name: torch.ones(()) for argument in schema.arguments}
        written = undeclared.written_arguments(op)((), call)
        assert any(tensor is call["running_mean"] for tensor in written), schema


def test_batch_norm_only_reads_its_statistics_outside_training():
    w, x = scaled(2, 4), torch.randn(3, 4)
    assert torch.equal(F.batch_norm(x, w[0], w[1]), F.batch_norm(x, *w.decode()))


@pytest.mark.parametrize(
    ("encode", "error", "message"),
    [
        (lambda w, v: v, TypeError, "must return a Broken, not Tensor"),
        (lambda w, v: type(w)(v[0], w.scale), RuntimeError, r"returned size \[2\]"),
        (lambda w, v: type(w)(v.short(), w.scale, dtype=v.dtype), RuntimeError, "is torch.int16"),
        (lambda w, v: type(w)(v.char(), w.scale, 1, dtype=v.dtype), RuntimeError, "shift is 1"),
        (lambda w, v: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_faulty_encode_is_explained_and_nothing_is_written(encode, error, message):
    cls, sound = type("Broken", (Scaled,), {"encode": encode}), Rows.of(matrix())
    w = cls(torch.ones(2, 2, dtype=torch.int8), torch.tensor(1.0), dtype=torch.float32)
    with pytest.raises(error, match=message):
        torch._foreach_add_([sound, w], 1)
    assert (sound.tolist(), w.tolist()) == (matrix().tolist(), [[1, 1], [1, 1]])


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        (lambda w: w.t_(), NotImplementedError, "would change its layout"),
        (lambda w: w.resize_(2, 2), NotImplementedError, "would change its layout"),
        (lambda w: torch.neg(torch.ones(2), out=w[:0]), RuntimeError, "cannot resize"),
        (lambda w: torch.ones(1).set_(w), NotImplementedError, "holds no decoded values"),
        (lambda w: w.numpy().fill(0), ValueError, "read-only"),
        (lambda w: w.numpy(force=True).fill(0), ValueError, "read-only"),
        (lambda w: w[1:].numpy(force=True).fill(0), ValueError, "read-only"),
        (lambda w: np.from_dlpack(w).fill(0), ValueError, "read-only"),
        (lambda w: np.asarray(w).fill(0), ValueError, "read-only"),
        (lambda w: w.__dlpack__(copy=False), BufferError, "decoded copy"),
    ],
)
def test_what_could_not_reach_the_encoding_is_refused(program, error, message):
    w = Rows.of(matrix())
    with pytest.raises(error, match=message):
        program(w)
    assert w.tolist() == matrix().tolist()


def test_a_write_through_an_overridden_slice_cannot_change_a_scale_that_others_use():
    class Sliced(Rows):
        pass

    @Sliced.implements(aten.slice.Tensor)
    def _(func, w, dim, *bounds):
        scales = func(w.scales, dim, *bounds) if dim == 0 else w.scales
        return Sliced(func(w.codes, dim, *bounds), scales, dtype=w.dtype)

    w = Sliced.of(matrix())
    w[2:].fill_(100)
    for source in (torch.full((3, 2), 100.0), Sliced.of(torch.full((3, 2), 100.0))):
        with pytest.raises(NotImplementedError, match="its scales, which the rest of the tensor"):
            w.narrow(1, 0, 2).copy_(source)
    with pytest.raises(NotImplementedError, match="one write would undo the other"):
        torch._foreach_add_([w, w[1:]], 1)
    assert w.tolist() == [*matrix().tolist()[:2], [100] * 4]


def test_a_write_through_an_overridden_view_that_copied_the_codes_is_refused():
    class Repacking(Rows):
        pass

    @Repacking.implements(aten.slice.Tensor)
    def _(func, w, *args):
        return Repacking(func(w.codes, *args).clone(), func(w.scales, *args), dtype=w.dtype)

    w = Repacking.of(matrix())
    with pytest.raises(NotImplementedError, match="the base would not see the write"):
        w[1:].data.fill_(100)
    assert w.tolist() == matrix().tolist()
    assert w[1:].clone().fill_(100).tolist() == [[100] * 4] * 2


@both_modes
@pytest.mark.parametrize("op", [aten.neg, aten.negative])  # The second is a composite op.
def test_a_write_to_an_overrides_result_leaves_the_argument_whose_codes_it_reused(op, mode):
    class Negating(Rows):
        pass

    Negating.implements(op)(lambda func, w: Negating(w.codes, -w.scales, dtype=w.dtype))
    w = Negating.of(matrix())
    with mode():
        assert op(w).add_(1).tolist() == (1 - matrix()).tolist()
    assert w.tolist() == matrix().tolist()


@pytest.mark.parametrize("op", [aten.neg, aten.negative])
def test_a_copy_into_an_overrides_result_leaves_the_argument_without_encode_too(op):
    cls = type("Negating", (Scaled,), {})
    cls.implements(op)(lambda func, w: cls(w.codes, -w.scale, dtype=w.dtype))
    w, source = (cls(torch.full((2,), code), torch.tensor(1.0)) for code in (1.0, 5.0))
    negated = op(w)
    assert negated.copy_(source).tolist() == [5, 5]
    assert w.tolist() == [1, 1]


def test_the_results_of_one_override_share_nothing_with_each_other():
    cls = type("Sorting", (Scaled,), {})

    @cls.implements(aten.aminmax)
    def _(func, w):
        scale = w.scale.clone()
        return tuple(cls(codes, scale) for codes in func(w.codes))

    least, most = cls(torch.tensor([1.0, 2]), torch.tensor(1.0)).aminmax()
    least.copy_(cls(torch.tensor(1.0), torch.tensor(9.0)))
    assert (least.item(), most.item()) == (9, 2)


@pytest.mark.parametrize("result", [lambda w: w.inner, lambda w: type(w)(w.inner)])
@pytest.mark.parametrize("decode", [{}, {"decode": lambda w: w.inner}], ids=["clear", "encoded"])
def test_an_override_that_returns_its_arguments_memory_still_gives_a_new_tensor(decode, result):
    cls = type("Lazy", (tse.WrapperTensor,), decode)
    cls.implements(aten.abs)(lambda func, w: result(w))
    w = cls(torch.ones(2))
    assert w.abs().tolist() == [1, 1]
    assert not tse.shares_memory(w.abs(), w)


def test_codes_of_another_dtype_are_never_copied_as_they_are():
    codes = torch.full((1, 2), 200, dtype=torch.uint8)
    with pytest.raises(NotImplementedError, match=r"its codes is torch.uint8 .* not torch.int8"):
        scaled(1, 2).copy_(Scaled(codes, torch.tensor(1.0), dtype=torch.float32))
    source = Rows(codes, torch.ones(1, 1), dtype=torch.float32)
    assert Rows.of(torch.zeros(1, 2)).copy_(source).tolist() == [[200, 200]]


def test_a_checkpoint_of_another_precision_is_copied_without_encode():
    target = Scaled(torch.zeros(2, dtype=torch.int8), torch.ones(()), dtype=torch.float32)
    assert target.bfloat16().copy_(scaled(2)).tolist() == [0, 0.5]


@pytest.mark.parametrize("read", [lambda w: w[1].neg(), torch.neg, lambda w: w.tolist()])
@pytest.mark.parametrize(
    ("decode", "error", "message"),
    [
        (lambda w: w.inner.t(), RuntimeError, r"returned size \[4, 3\].* has size \[3, 4\]"),
        (lambda w: w.inner.double(), RuntimeError, r"torch.float64, but .* torch.float32"),
        (lambda w: None, TypeError, "must return a Tensor, not NoneType"),
    ],
)
def test_decode_must_return_what_was_declared(decode, error, message, read):
    with pytest.raises(error, match=message):
        read(type("Wrong", (tse.WrapperTensor,), {"decode": decode})(matrix()))


def test_decode_is_not_subject_to_autocast():
    class LowRank(tse.WrapperTensor):
        def decode(self):
            return self.inner @ self.inner

    w = LowRank(torch.eye(2))
    with torch.autocast("cpu"):
        assert w.unwrap().dtype == (w + 1).dtype == torch.float32
        assert w.numpy().dtype == np.float32


@both_modes
@pytest.mark.parametrize(
    "place",
    [
        lambda w: w.to("cpu", copy=True),
        lambda w: w.to(torch.float64, non_blocking=True),
        lambda w: w.contiguous(),
        lambda w: w._lazy_clone(),
        lambda w: w.view_as(w),
        lambda w: w.t().t(),
        lambda w: torch.empty_like(w).copy_(w),
        lambda w: torch.empty_like(w, memory_format=torch.preserve_format).copy_(w),
        lambda w: torch.empty_like(w.to("meta"), device="cpu", dtype=torch.half).copy_(w),
        lambda w: type(w)(w, requires_grad=False),
    ],
)
def test_placing_or_allocating_keeps_the_class_and_the_layout_of_a_plain_tensor(place, mode):
    w = Scaled(matrix().char().t(), torch.tensor(0.5), shift=1, dtype=torch.float32)
    with mode():
        placed = place(w)
    assert (type(placed), placed.codes.dtype, placed.tolist()) == (Scaled, torch.int8, w.tolist())
    assert placed.codes.stride() == placed.stride()


def test_channels_last_keeps_a_convolutions_weight_encoded():
    layer, x = nn.Conv2d(3, 2, 2), torch.randn(1, 3, 4, 4)
    layer.weight = nn.Parameter(scaled(2, 3, 2, 2), requires_grad=False)
    expected = layer(x).detach()
    weight = layer.to(memory_format=torch.channels_last).weight
    assert (type(weight), weight.stride()) == (Scaled, (12, 1, 6, 3))
    torch.testing.assert_close(layer(x), expected)


def test_pinning_pins_the_inner_tensors(accelerator):
    w = scaled(2, 2)
    pinned = w.pin_memory()
    assert type(pinned) is Scaled
    assert [t.is_pinned() for t in (w, pinned, pinned[0], pinned.codes)] == [False, *3 * [True]]
    assert pinned.to(accelerator, non_blocking=True).cpu().tolist() == w.tolist()


def test_record_stream_reaches_each_inner_tensor():
    recorded = []

    class Watched(tse.WrapperTensor):
        pass

    Watched.implements(aten.record_stream)(lambda func, w, stream: recorded.append(w.dtype))
    w = Scaled(Watched(torch.ones(2).char()), Watched(torch.ones(())), dtype=torch.float32)
    w[1:].record_stream(torch.Stream("cpu"))
    assert recorded == [torch.int8, torch.float32]


def test_scratch_space_and_new_values_are_plain():
    w = scaled(2, 2)
    made = (F.dropout(w), F.gumbel_softmax(w), torch.zeros_like(w), w.new_zeros(2), w[0].clone())
    assert {type(tensor) for tensor in made} == {torch.Tensor}


def test_is_set_to_compares_the_tensors_and_not_their_decoded_copies():
    w = scaled(2, 2)
    assert [w.is_set_to(t) for t in (w.detach(), w.clone(), w.t())] == [True, False, False]


def test_an_integer_encoding_is_cast_by_decoding():
    class Nibbles(tse.WrapperTensor):
        def decode(self):
            return self.inner >> 4

    assert Nibbles(torch.tensor([0x20], dtype=torch.uint8)).float().tolist() == [2.0]


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("make", [lambda: scaled(3, 4), lambda: Rows.of(matrix())])
def test_a_model_that_is_built_on_meta_and_then_loaded_stays_encoded(make, swap, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swap)
    weight = make()
    layer = linear_with(weight.to("meta")).to_empty(device="cpu")
    layer.load_state_dict({"weight": weight})
    assert (type(layer.weight), layer.weight.tolist()) == (type(weight), weight.tolist())


def test_loading_floats_does_not_decode_the_garbage_that_to_empty_left():
    class Unreadable(Rows):
        def decode(self):
            raise IndexError("a code lies outside the codebook")

    layer = linear_with(Unreadable.of(matrix())).to_empty(device="cpu")
    layer.load_state_dict({"weight": matrix()})
    assert Rows.decode(layer.weight).equal(matrix())


@pytest.mark.parametrize("w", [scaled(2), Mine(torch.ones(2))])
def test_the_class_called_on_an_instance_makes_a_parameter(w):
    parameter = type(w)(w, requires_grad=True)
    assert isinstance(parameter, nn.Parameter)
    assert (aliases(parameter, w), parameter.requires_grad, w.requires_grad) == (True, True, False)


class Affine(tse.WrapperTensor):
    inner_names = ("zero", "codes")

    def decode(self):
        return self.codes * 2 if self.zero is None else (self.codes - self.zero) * 2


def reload(value, classes):
    file = io.BytesIO()
    torch.save(value, file)
    with torch.serialization.safe_globals(classes):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_an_inner_tensor_may_be_none():
    w = Affine(None, torch.ones(2))
    flattened = tse.unflatten_state_dict(*tse.flatten_state_dict({"w": w}), [Affine])["w"]
    twins = (w.clone(), w.double(), copy.deepcopy(w), reload(w, [Affine]), flattened)
    for twin in (*twins, w.clone().share_memory_(), torch.empty_like(w).copy_(w)):
        assert (twin.zero, twin.tolist()) == (None, [2, 2])
    shifted = Affine(torch.ones(2), torch.ones(2))
    compiled = torch.compile(lambda w: w + 1, backend="aot_eager", fullgraph=True)
    assert [compiled(w).tolist(), compiled(shifted).tolist()] == [[3, 3], [1, 1]]
    with pytest.raises(NotImplementedError, match=r"its zero is torch.float32 .*, not None"):
        w.copy_(shifted)
    with pytest.raises(TypeError, match="zero must be a Tensor, not NoneType"):
        Affine(None, None)


def test_an_empty_tensor_whose_first_inner_tensor_is_none_compiles():
    compiled = torch.compile(lambda w: w @ torch.ones(0, 2), backend="aot_eager", fullgraph=True)
    assert compiled(Affine(None, torch.ones(3, 0))).tolist() == [[0, 0]] * 3


def test_a_saved_view_loads_once_its_own_class_is_allowed():
    view = scaled(2, 2).t()[1]
    assert reload(view, [Scaled]).tolist() == view.tolist()
    with pytest.raises(Exception, match=r"Unsupported global.*Scaled"):
        reload(view, [])
