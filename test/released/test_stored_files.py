"""What the first release stored opens whole. `write_files.py` had it write these files."""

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

from released.user_code import Clear, Coded, HandWritten, Model
from testing.conftest import database_loaded  # noqa: F401
from testing.planted import run_in_process
from torch_storage_ext.__main__ import main
from torch_storage_ext.compat import torchtune, trl
from torch_storage_ext.subclass.wrapper import EncodedView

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


def test_the_class_of_views_keeps_the_name_by_which_users_allowed_it():
    # The package allows this class itself now, but the first release's users had to.
    assert type(load_with_allowed_classes()["coded_row"]) is EncodedView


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


def test_command_line_with_every_flag_accepts_the_baseline(monkeypatch, capsys, tmp_path):
    baseline = Path(shutil.copy(FILES / "baseline.txt", tmp_path))
    known = baseline.read_text()
    command = (
        "check released.user_code:Faulty --unwrap released.user_code:inner_of --ops sin,floor "
        "--ops t --dtype float32 --samples-per-op 4 --timeout-s 60 --json"
    )
    argv = ["", *command.split(), "--baseline", str(baseline), "--repros", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", argv)
    assert main() == 0
    assert (tmp_path / "sin-functional-value.py").exists()

    now, then = json.loads(capsys.readouterr().out), json.loads((FILES / "report.json").read_text())
    assert now.keys() >= then.keys()
    assert (now["unsupported"], now["stale"]) == (then["unsupported"], [])
    for finding, old in zip(now["findings"], then["findings"], strict=True):
        assert finding.keys() >= old.keys()
        assert all(finding[key] == old[key] for key in ("op", "variant", "kind", "new"))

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
    contents = {path.name: path.read_bytes() for path in FILES.iterdir()}
    pickled = b"".join(re.findall(rb'^    "(.*)"$', contents["repro_pickled.py.txt"], re.MULTILINE))
    contents["the pickle in a repro"] = zlib.decompress(base64.b64decode(pickled))
    del contents["repro_pickled.py.txt"]  # Base64 has slashes of its own.
    absolute_path = re.compile(rb"(?<![\w.])/[a-z]+/[\w.]+")
    assert not [name for name, data in contents.items() if absolute_path.search(data)]
