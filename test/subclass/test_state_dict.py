"""flatten_state_dict and unflatten_state_dict."""

import dataclasses
import enum
import json
import math
import random
import typing

import pytest
import safetensors.torch
import torch
from torch.testing._internal.two_tensor import TwoTensor

import tensor_kinds as kinds
import torch_storage_ext as tse
from subclass.kinds import Book, Mine, Scaled, Unguarded, scaled, values

KEY = "torch_storage_ext"


class Tagged(tse.WrapperTensor):
    metadata_names = ("tag",)


class Rounding(enum.Enum):
    NEAREST = "nearest"


class Block(typing.NamedTuple):
    rows: int


@dataclasses.dataclass(frozen=True)
class Options:
    rounding: Rounding
    block: Block


CLASSES = [Mine, Scaled, Book, TwoTensor, Tagged, Rounding, Block, Options]


def round_trip(state, classes=CLASSES):
    tensors, metadata = tse.flatten_state_dict(state)
    assert tse.alias_groups(tensors) == []
    loaded = safetensors.torch.load(safetensors.torch.save(tensors, metadata))
    return tse.unflatten_state_dict(loaded, metadata, classes)


def test_wrappers_of_every_kind_come_back():
    t = torch.arange(6.0).view(2, 3)
    state = {
        "plain": t.t().clone(),
        "parameter": torch.nn.Parameter(t + 1),
        "conjugate": (t * 1j).conj(),
        "empty": torch.ones(0, 2),
        "encoded": scaled(2, 3),
        "view": scaled(2, 3).t()[1:],
        "nested": Mine(Mine(t + 2)),
        "stepped": Mine((t + 3)[:, ::2]),
        "nested.inner.inner": t + 4,
    }
    loaded = round_trip({**state, "by hand": Book(t), "torch's": TwoTensor(t + 5, t + 6)})
    assert list(loaded)[: len(state)] == list(state)
    for name, expected in state.items():
        assert type(loaded[name]) is type(expected.detach())
        assert (loaded[name] * 1).tolist() == expected.tolist()
    assert loaded["plain"].stride() == (1, 3)
    assert loaded["stepped"].stride() == loaded["stepped"].inner.stride()
    assert (values(loaded["by hand"]), loaded["torch's"].b.tolist()) == (
        t.tolist(),
        (t + 6).tolist(),
    )


def test_a_quantized_tensor_of_torchao_comes_back():
    from torchao import dtypes, quantization

    to_nf4 = getattr(quantization, "to_nf4", None) or dtypes.to_nf4
    weight = to_nf4(torch.randn(128, 128))
    classes = [type(weight), type(weight.__tensor_flatten__()[1]["tensor_meta"])]
    loaded = round_trip({"weight": weight}, classes)["weight"]
    assert loaded.get_original_weight().equal(weight.get_original_weight())


def test_what_shared_memory_is_stored_once_and_shares_it_again(device):
    w, flat = scaled(2, 3).to(device), torch.arange(12.0, device=device)
    state = {"a": w, "b": w.detach(), "row": w[1], "x": flat[2:8], "y": Mine(flat[6:10].view(2, 2))}
    state |= {"alone": flat[10:], "columns": Scaled(w.codes.t(), w.scale, dtype=w.dtype)}
    assert list(tse.flatten_state_dict(state)[0]) == ["a.codes", "a.scale", "x", "alone"]
    loaded = round_trip(state)
    assert tse.alias_groups(loaded) == tse.alias_groups(state)
    assert tse.storage_id(loaded["a"]) == tse.storage_id(loaded["b"])
    assert all(loaded[name].tolist() == state[name].tolist() for name in state)


def test_random_views_of_one_buffer_keep_their_values_and_their_sharing():
    choose = random.Random(0).randint
    for _ in range(100):
        buffer = torch.arange(64.0)
        state = {
            str(index): buffer.as_strided(
                [choose(0, 3), choose(1, 3)], [choose(0, 8), choose(0, 4)], choose(0, 30)
            )
            for index in range(4)
        }
        loaded = round_trip(state)
        assert tse.alias_groups(loaded) == tse.alias_groups(state)
        assert all(loaded[name].equal(state[name]) for name in state)


def test_nothing_is_copied_that_need_not_be():
    w = scaled(2, 2)
    assert tse.shares_memory(tse.flatten_state_dict({"w": w})[0]["w.codes"], w)


@pytest.mark.parametrize(
    "tag",
    [
        (None, True, 2**70, -math.inf, "text", b"\xff"),
        [torch.bfloat16, torch.strided, torch.channels_last, torch.device("meta"), torch.Size([2])],
        {1: {2}, (3,): frozenset([4]), "tensor": {}},
        Options(Rounding.NEAREST, Block(32)),
    ],
)
def test_metadata_and_extra_state_keep_their_types(tag):
    loaded = round_trip({"w": Tagged(torch.ones(1), tag), "_extra_state": tag})
    assert repr(loaded["w"].tag) == repr(loaded["_extra_state"]) == repr(tag)


def test_the_versions_of_modules_are_kept():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert round_trip(state)._metadata == state._metadata


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        ({"w": Tagged(torch.ones(1), print)}, TypeError, "entry 'w': it holds a builtin_function"),
        ({"w": Unguarded(torch.ones(1))}, TypeError, "Unguarded, which has no __tensor_flatten__"),
        ({"w": kinds.sparse()}, TypeError, "sparse, nested or quantized"),
        ({"w": kinds.jagged()}, TypeError, "sparse, nested or quantized"),
        ({1: torch.ones(1)}, TypeError, "its name is not a string"),
        ([], TypeError, "must be a mapping"),
        (
            {"a": (t := torch.ones(1)), "b": t.view(torch.int32)},
            ValueError,
            "cannot keep a, b tied",
        ),
    ],
)
def test_what_cannot_be_stored_is_named(state, error, message):
    with pytest.raises(error, match=message):
        tse.flatten_state_dict(state)


def test_only_the_classes_that_the_caller_names_are_built():
    state = {"w": Tagged(torch.ones(1), Rounding.NEAREST)}
    with pytest.raises(ValueError, match=r"needs the class .*\.Tagged"):
        round_trip(state, [Rounding])
    with pytest.raises(ValueError, match=r"needs the class .*\.Rounding"):
        round_trip(state, [Tagged])
    moved = type("Tagged", (Tagged,), {"__module__": "elsewhere"})
    assert type(round_trip(state, [moved, Rounding])["w"]) is moved
    assert type(round_trip(state, [moved, Tagged, Rounding])["w"]) is Tagged
    with pytest.raises(TypeError, match="must hold classes"):
        round_trip(state, ["Tagged"])


# What version 1 wrote. It must load in every later release, so never edit it.
VERSION_1 = """{"version": 1,
"tensors": {"w.codes": ["torch.int8", [2, 2]], "w.scale": ["torch.float32", []]},
"entries": {
  "w": {"tensor": {"class": "subclass.kinds:Scaled", "size": [2, 2], "stride": [2, 1],
    "dtype": "torch.float32",
    "inner": {
      "codes": {"tensor": {"key": "w.codes", "size": [2, 2], "stride": [2, 1], "offset": 0}},
      "scale": {"tensor": {"key": "w.scale", "order": []}}},
    "context": {"tuple": [{"tuple": [{"tuple": ["shift", 0]}]}, {"constant": "torch.float32"}]}}},
  "row": {"tensor": {"key": "w.codes", "size": [2], "stride": [1], "offset": 2}}},
"modules": null}"""


def version_1_tensors():
    return {"w.codes": scaled(2, 2).codes, "w.scale": torch.tensor(0.5)}


def test_version_1_is_read_and_written():
    loaded = tse.unflatten_state_dict(version_1_tensors(), {KEY: VERSION_1}, [Scaled])
    assert (loaded["w"].tolist(), loaded["row"].tolist()) == ([[0, 0.5], [1, 1.5]], [2, 3])
    assert json.loads(tse.flatten_state_dict(loaded)[1][KEY]) == json.loads(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2, and this release reads version 1"),
        ('"version": 1,', "", "damaged: it lacks 'version'"),
        ("null}", "", "damaged: Expecting value"),
        (VERSION_1, "[" * 100_000, "damaged"),
        (VERSION_1, "3", "damaged"),
        ('"offset": 2', '"offset": 3', "damaged"),
        ('"offset": 2', '"offset": -1', "damaged"),
        ('"stride": [2, 1],\n', '"stride": [-2, 1],\n', "damaged: .* must not be negative"),
        ('"shift"', '"decode"', "damaged: .* unexpected or repeated argument 'decode'"),
        ('"scale": {', '"other": {', "damaged"),
        ('"dtype": "torch.float32"', '"dtype": "torch.int8"', "damaged: a Scaled came back as"),
        ('{"constant": "torch.float32"}', '{"constant": "torch.load"}', "damaged"),
        ("null}", '{"enum": ["subclass.kinds:Scaled", 1]}}', "does not fit the class Scaled"),
        ("subclass.kinds:Scaled", "os:system", r"needs the class os\.system"),
    ],
    ids=lambda text: text[:30],
)
def test_damaged_metadata_is_a_clear_error(old, new, message):
    assert old in VERSION_1
    with pytest.raises(ValueError, match=message):
        tse.unflatten_state_dict(version_1_tensors(), {KEY: VERSION_1.replace(old, new)}, [Scaled])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("w.scale"), "the tensor 'w.scale' is missing"),
        (lambda tensors: tensors.update(more=torch.ones(1)), "does not describe the tensor 'more'"),
        (lambda tensors: tensors.update({"w.scale": torch.ones(2)}), "the tensor 'w.scale' is"),
    ],
)
def test_tensors_that_do_not_fit_the_metadata_are_a_clear_error(damage, message):
    tensors = version_1_tensors()
    damage(tensors)
    with pytest.raises(ValueError, match=message):
        tse.unflatten_state_dict(tensors, {KEY: VERSION_1}, [Scaled])


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_a_foreign_file_is_a_clear_error(metadata):
    with pytest.raises(ValueError, match="not written by flatten_state_dict"):
        tse.unflatten_state_dict({"w": torch.ones(1)}, metadata)
