"""Checks a release out to a temporary folder, and has it write its files in `files/`.

    python test/released/write_files.py COMMIT

Each commit in `WRITERS` introduced a version of some formats. Its files were written once, and the
pickled tensors on torch 2.6, so that every supported torch can read them. A new format version
gets a new entry. Writing a file again is never the way to make a failing test pass.
"""

import functools
import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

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
    (FILES / "repro_imported.py.txt").write_text(report["findings"][0]["repro"])

    # This script carries a class that cannot be imported, an op, and an object that cannot be
    # pickled. It carries no function, since bytecode would tie it to one version of Python.
    class Local(WrapperTensor):
        unpicklable = (number for number in range(3))

    Local.implements(user_code.aten.sin.default)(user_code.wrong_sine)
    found = check_subclass(functools.partial(Local), unwrap=user_code.inner_of, ops=["sin"])
    (FILES / "repro_pickled.py.txt").write_text(found.findings[0].repro)


def write_manual():
    """The code of each page for users, and the calls that the reference lists."""
    (FILES / "manual").mkdir(exist_ok=True)
    for page in [Path("README.md"), *Path("docs").glob("*.md")]:
        if blocks := re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.M):
            (FILES / "manual" / f"{page.stem}.py.txt").write_text("\n".join(blocks))
    calls = re.findall(r"^(?:## | *- )`(.*)`\\?$", Path("docs/api.md").read_text(), re.M)
    (FILES / "reference.txt").write_text("\n".join(calls) + "\n")


def write_flattened():
    from safetensors.torch import save_file

    from released.user_code import state_with_every_kind_of_entry
    from torch_storage_ext import flatten_state_dict

    tensors, metadata = flatten_state_dict(state_with_every_kind_of_entry())
    save_file(tensors, FILES / "flattened.safetensors", metadata)


def write_reports(device, version):
    import torch

    import torch_storage_ext as tse

    if device == "sim":
        import sim_device

        sim_device.load()
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(256, 256), torch.nn.GELU())]
    model, batch = torch.nn.Sequential(*layers).to(device), torch.randn(1024, 256).to(device)
    reports = {}
    managers = {"budget": tse.MemoryBudget(0), "offloader": tse.ActivationOffloader()}
    if version >= 2:  # It has the limit, and so says what else fits.
        managers["roomy"] = tse.MemoryBudget("2GiB")
    for name, manager in managers.items():
        for _ in range(2):
            with manager:
                loss = model(batch).square().mean()
            loss.backward()
        report = manager.report()
        attributes = {key: value for key, value in vars(report).items() if key[0] != "_"}
        reports[name] = report, attributes
    (FILES / f"reports_{version}_{device}.pickle").write_bytes(pickle.dumps(reports))


# Each call runs in a process of its own.
WRITERS = {
    "c670296": ["write_tensors()", "write_models()", "write_checker_files()"],
    "8b9e93f": ["write_flattened()", "write_reports('cpu', 1)", "write_reports('sim', 1)"],
    "faed853": ["write_manual()", "write_reports('cpu', 2)", "write_reports('sim', 2)"],
}

if __name__ == "__main__":
    (commit,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as checkout:
        archive = subprocess.check_output(["git", "archive", commit], cwd=TESTS.parent)
        subprocess.run(["tar", "x"], input=archive, cwd=checkout, check=True)
        shutil.rmtree(Path(checkout, "test", "released"), ignore_errors=True)
        for call in WRITERS[commit]:
            subprocess.run(
                [sys.executable, "-c", f"from released.write_files import *; {call}"],
                cwd=checkout,
                env={**os.environ, "PYTHONPATH": os.pathsep.join([checkout, "test", str(TESTS)])},
                check=True,
            )
