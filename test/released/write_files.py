"""Checks the first release out to a temporary folder, and has it write the files in `files/`.

    python test/released/write_files.py

The files were written once, on torch 2.6 so that every supported torch can read them. Writing them
again is only for adding one, and never the way to make a failing test pass.
"""

import functools
import io
import json
import os
import pickle
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

RELEASE = "c670296"
TESTS = Path(__file__).resolve().parent.parent
FILES = TESTS / "released" / "files"


def write_tensors():
    import torch

    from released.user_code import Clear, Coded, HandWritten

    values = torch.arange(6.0).view(2, 3)
    coded = Coded(values.to(torch.int8), torch.tensor(0.5), 1, dtype=torch.float32)
    tensors = {
        "clear": Clear(values.clone(), "kept"),
        "clear_view": Clear(values.clone())[:, 1:],
        "parameter": torch.nn.Parameter(Clear(values.clone())),
        "hand_written": HandWritten(values.clone()),
        "coded": coded,
        "tied": coded,
        "coded_row": coded[1],
        "coded_transposed": coded.t(),
    }
    torch.save(tensors, FILES / "tensors.pt")
    (FILES / "tensors.pickle").write_bytes(pickle.dumps(tensors))


def write_models():
    import torch

    from released.user_code import Model
    from torch_storage_ext.compat import torchtune, trl

    torch.manual_seed(0)
    models = {"torchtune": Model(), "trl": Model()}
    torchtune.get_act_offloading_ctx_manager(models["torchtune"], True)
    trl.get_act_offloading_ctx_manager(models["trl"])
    torch.save(models, FILES / "models.pt")


def run_command(*arguments):
    from torch_storage_ext.__main__ import main

    with mock.patch("sys.argv", ["", *map(str, arguments)]), redirect_stdout(io.StringIO()) as out:
        assert main() == 0
    return out.getvalue()


def write_checker_files():
    from released import user_code
    from torch_storage_ext import WrapperTensor
    from torch_storage_ext.testing import _repro, check_subclass

    # A repro script lists the folders on `sys.path` that are not part of Python's installation.
    # There must be none, or the stored scripts would name folders of this machine. The modules that
    # were imported from them are still to be stored by name, as a user's would be.
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    sys.path[:] = [folder for folder in sys.path if folder.startswith(installed)]
    _repro._is_importable = lambda module: True

    baseline = FILES / "baseline.txt"
    baseline.unlink(missing_ok=True)
    command = ["check", "released.user_code:Faulty", "--ops", "sin,floor,t", "--baseline", baseline]
    run_command(*command, "--update-baseline")
    report = json.loads(run_command(*command, "--json"))
    (FILES / "report.json").write_text(json.dumps(report, indent=1) + "\n")
    (FILES / "repro_imported.py.txt").write_text(report["findings"][0]["repro"])

    # This script carries a class that cannot be imported, an op, and an object that cannot be
    # pickled. It carries no function, since bytecode would tie it to one version of Python.
    class Local(WrapperTensor):
        unpicklable = (number for number in range(3))

    Local.implements(user_code.aten.sin.default)(user_code.wrong_sine)
    found = check_subclass(functools.partial(Local), unwrap=user_code.inner_of, ops=["sin"])
    (FILES / "repro_pickled.py.txt").write_text(found.findings[0].repro)


def write_all():
    import torch_storage_ext
    from released import interface

    assert Path(torch_storage_ext.__file__).is_relative_to(Path.cwd()), "this is not the release"
    FILES.mkdir(exist_ok=True)
    sections = [
        f'"{section}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in entries.items())
        + "\n}"
        for section, entries in interface.describe().items()
    ]
    (FILES / "interface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")
    write_tensors()
    write_models()
    write_checker_files()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as checkout:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=TESTS.parent)
        subprocess.run(["tar", "x"], input=archive, cwd=checkout, check=True)
        subprocess.run(
            [sys.executable, "-c", "from released.write_files import write_all; write_all()"],
            cwd=checkout,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([checkout, str(TESTS)])},
            check=True,
        )
