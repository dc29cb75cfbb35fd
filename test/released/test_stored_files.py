"""What users stored with a release opens whole. `write_files.py` had the releases write these."""

import base64
import json
import pickle
import re
import shutil
import sys
import zlib
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import torch_storage_ext as tse
from released import user_code
from released.user_code import Clear, Coded, HandWritten, Model
from testing.conftest import database_loaded  # noqa: F401
from testing.planted import run_in_process
from torch_storage_ext.__main__ import main
from torch_storage_ext.compat import torchtune, trl

FILES = Path(__file__).parent / "files"
VALUES = torch.arange(6.0).view(2, 3)
DECODED = VALUES * 0.5 + 1


def load_with_allowed_classes():
    with torch.serialization.safe_globals([Clear, Coded, HandWritten]):
        return torch.load(FILES / "tensors.pt", weights_only=True)


LOADERS = {
    "pickle": lambda: pickle.loads((FILES / "tensors.pickle").read_bytes()),
    "torch.load": lambda: torch.load(FILES / "tensors.pt", weights_only=False),
    "weights_only": load_with_allowed_classes,
}


@pytest.fixture(params=LOADERS)
def tensors(request):
    return LOADERS[request.param]()


def test_transparent_wrappers_come_back_with_values_layout_and_metadata(tensors):
    clear, view, hand_written = tensors["clear"], tensors["clear_view"], tensors["hand_written"]
    assert (type(clear), type(view), type(hand_written)) == (Clear, Clear, HandWritten)
    assert ((clear + 1).label, view.label) == ("kept", "none")
    assert torch.equal((clear + 1).inner, VALUES + 1)
    assert torch.equal((hand_written + 1).inner, VALUES + 1)
    assert torch.equal(view.inner, VALUES[:, 1:])
    assert (view.stride(), view.storage_offset()) == ((3, 1), 1)


def test_wrapped_parameter_still_trains(tensors):
    parameter = tensors["parameter"]
    assert isinstance(parameter, torch.nn.Parameter)
    parameter.square().sum().backward()
    assert parameter.grad.tolist() == (2 * VALUES).tolist()


def test_encoded_tensor_and_its_views_come_back_encoded_and_tied(tensors):
    coded, row, transposed = tensors["coded"], tensors["coded_row"], tensors["coded_transposed"]
    assert (type(coded), coded.codes.dtype, coded.shift) == (Coded, torch.int8, 1)
    assert tensors["tied"] is coded
    assert torch.equal(coded + 0, DECODED)
    assert torch.equal(row + 0, DECODED[1])
    assert torch.equal(transposed[1:] + 0, DECODED.t()[1:])


@pytest.mark.parametrize("loader", ["torch.load", "weights_only"])  # pickle shares no storage.
def test_views_of_an_encoded_tensor_still_see_its_codes(loader):
    tensors = LOADERS[loader]()
    tensors["coded"].codes.zero_()
    assert tensors["coded_row"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("library", [torchtune, trl], ids=["torchtune", "trl"])
def test_model_that_went_through_a_compat_factory_trains_and_still_spares_its_head(library):
    model = torch.load(FILES / "models.pt", weights_only=False)[library.__name__.split(".")[-1]]
    plain = Model()
    plain.load_state_dict(model.state_dict())
    x = torch.randn(1024, 4)
    plain(x).sum().backward()
    with library.OffloadActivations() as offloader:
        loss = model(x).sum()
    loss.backward()
    for loaded, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(loaded.grad, expected.grad)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), plain(x))

    with offloader:
        loss = model.lm_head(x.clone()).sum()
    assert offloader.stats.bytes_kept["paused"] >= x.nbytes


def test_a_flattened_state_dict_comes_back_with_its_classes_metadata_and_ties():
    file = FILES / "flattened.safetensors"
    classes = [Clear, Coded, user_code.Recipe, user_code.Rounding, user_code.Block]
    with safe_open(file, "pt") as opened:
        state = tse.unflatten_state_dict(load_file(file), opened.metadata(), classes)
    expected = user_code.state_with_every_kind_of_entry()
    assert repr(state) == repr(expected)
    assert state._metadata == expected._metadata
    assert state["clear"].stride() == (1, 3)
    assert state["coded_row"].tolist() == DECODED[1].tolist()
    assert tse.alias_groups(state) == [["coded", "tied", "coded_row"], ["left", "right"]]


@pytest.mark.parametrize(
    ("version", "manager"),
    [(1, "budget"), (1, "offloader"), (2, "budget"), (2, "offloader"), (2, "roomy")],
)
@pytest.mark.parametrize("made_on", ["cpu", pytest.param("sim", marks=pytest.mark.sim)])
def test_a_pickled_report_has_its_figures_and_still_prints_and_plots(
    made_on, version, manager, tmp_path
):
    stored = (FILES / f"reports_{version}_{made_on}.pickle").read_bytes()
    report, figures = pickle.loads(stored)[manager]
    assert len(figures) == {1: 5, 2: 7}[version]
    assert ("Largest batch that fits" in str(report)) == (manager == "roomy")
    assert {name: getattr(report, name) for name in figures} == figures
    for fact in (made_on, f"{figures['peak_bytes'] / 2**20:,.1f} MiB", "float32[1024, 256]"):
        assert fact in str(report)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)
    report.plot(tmp_path / "step.svg")
    assert "<svg" in (tmp_path / "step.svg").read_text()


def test_the_baseline_is_accepted_and_updated_with_every_flag_in_the_manual(
    monkeypatch, capsys, tmp_path
):
    baseline = Path(shutil.copy(FILES / "baseline.txt", tmp_path))
    known = baseline.read_text()
    command = (
        "check released.user_code:Faulty --unwrap released.user_code:inner_of --ops sin,floor t "
        "--checks serialization --dtype float32 --device cpu --tolerance 0.01 --samples-per-op 1 "
        "--timeout-s 60 --json"
    )
    argv = ["", *command.split(), "--baseline", str(baseline), "--repros", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", argv)
    assert main() == 0
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert not finding["new"]
    assert finding["repro"] in [script.read_text() for script in tmp_path.glob("*.py")]

    argv.append("--update-baseline")
    assert main() == 0
    assert baseline.read_text().startswith(known)


@pytest.mark.parametrize("name", ["repro_imported.py.txt", "repro_pickled.py.txt"])
def test_repro_script_still_shows_its_fault(name):
    with pytest.raises(AssertionError, match=r"value: sin\(float32\[20, 20\]\): result holds"):
        run_in_process((FILES / name).read_text())


# A repro script may hold a user's class, pickled by value. These are the names that such a pickle
# can refer to, in each module of `torch_storage_ext.subclass`.
NAMES_IN_PICKLED_CLASSES = {
    "_composites": "WholeOps torch_function",
    "_form": "Form",
    "aliasing": "return_and_correct_aliasing",
    "guarded": "GuardedTensor",
    "wrapper": "WrapperTensor",
    "routes": "_call_unwrapped _convert _copy _map_inner _read_only _relayout_inner _run_override "
    "_wrap _write_to_inner",
}


@pytest.mark.parametrize("module", NAMES_IN_PICKLED_CLASSES)
def test_each_name_in_a_class_that_was_pickled_by_value_is_found(module):
    for name in NAMES_IN_PICKLED_CLASSES[module].split():
        assert callable(pickle.loads(f"ctorch_storage_ext.subclass.{module}\n{name}\n.".encode()))


def test_no_file_names_a_folder_of_the_machine_that_wrote_it():
    contents = {path.name: path.read_bytes() for path in FILES.glob("*.*")}
    pickled = b"".join(re.findall(rb'^    "(.*)"$', contents["repro_pickled.py.txt"], re.MULTILINE))
    contents["the pickle in a repro"] = zlib.decompress(base64.b64decode(pickled))
    del contents["repro_pickled.py.txt"]  # Base64 has slashes of its own.
    absolute_path = re.compile(rb"(?<![\w.])/[a-z]+/[\w.]+")
    assert not [name for name, data in contents.items() if absolute_path.search(data)]
