"""Each kind of `pip install`, into an environment that already has torch."""

import os
import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from stand_in_compiler import BINARY, StandInCompiler
from support import ROOT, run_code, run_python
from torch_storage_ext import _build

PROJECT_FILES = ["setup.py", "pyproject.toml", "MANIFEST.in", "README.md"]
PROJECT_FOLDERS = ["csrc", "torch_storage_ext", "test"]
FIRST_USE = """
import torch, torch_storage_ext as tse
assert tse.storage_use_count(torch.ones(1)) == 1
print(tse.__file__, tse._C.__file__, torch.__version__, sep="\\n")
"""
TRAINING = """
import contextlib
from torch.multiprocessing.reductions import StorageWeakRef

def train(context):
    torch.manual_seed(0)
    layers = [torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU()) for _ in range(4)]
    model, gradients = torch.nn.Sequential(*layers), []
    for batch in torch.randn(3, 512, 128):
        activations = []
        with context:
            for layer in layers:
                batch = layer(batch)
                activations.append(StorageWeakRef(batch.untyped_storage()))
            loss = batch.square().mean()
        if isinstance(context, tse.MemoryBudget):
            context.synchronize()
        freed = [activation.expired() for activation in activations[:-1]]  # `batch` is the last.
        loss.backward()
        for parameter in model.parameters():  # torch.optim would take seconds to import Dynamo.
            gradients.append(parameter.grad)
            parameter.detach().sub_(parameter.grad)
        model.zero_grad()
    return freed, gradients

freed, expected = train(contextlib.nullcontext())
assert not any(freed), freed
freed, gradients = train(tse.MemoryBudget(0))
assert all(freed), freed
assert all(map(torch.equal, gradients, expected))
"""


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """Variables under which pip can get setuptools and nothing else, least of all a torch."""
    wheels = tmp_path_factory.mktemp("wheels")
    run_python("-m", "pip", "download", "--no-deps", "--dest", wheels, "setuptools")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "GIT_", "PYTHONPATH"))}
    options = {
        "CONFIG_FILE": os.devnull,
        "NO_INDEX": "1",
        "FIND_LINKS": wheels,
        "NO_CACHE_DIR": "1",
    }
    return kept | {f"PIP_{name}": str(value) for name, value in options.items()}


@pytest.fixture(scope="module")
def users_packages(tmp_path_factory):
    """A folder of links to every package that is installed here, except this project."""
    links = tmp_path_factory.mktemp("packages")
    for folder in filter(Path.is_dir, map(Path, site.getsitepackages())):
        for entry in folder.iterdir():
            if "torch_storage_ext" not in entry.name and not (links / entry.name).exists():
                (links / entry.name).symlink_to(entry)
    return links


class Environment:
    """A new virtual environment with torch in reach, an empty cache and a stand-in compiler."""

    def __init__(self, root, packages, variables):
        self.root, self.cache = root, root / "cache"
        venv.create(root, symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": root}))
        (self.site / "users_packages.pth").write_text(str(packages))
        self.compiler = StandInCompiler(root / "compiler")
        chosen = {"CXX": str(self.compiler.path), _build.CACHE_VARIABLE: str(self.cache)}
        self.variables = variables | chosen

    def python(self, *args):
        process = subprocess.run(
            [self.root / "bin" / "python", *args],
            cwd=self.root,
            env=self.variables,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    def first_use(self):
        """Imports the installed package and trains with it. Returns the binary that it loaded."""
        package, binary, version = self.python("-c", FIRST_USE + TRAINING).splitlines()
        assert Path(package).parent == self.site / "torch_storage_ext"
        assert version == torch.__version__
        return Path(binary)


@pytest.fixture
def environment(tmp_path, users_packages, offline):
    return Environment(tmp_path / "environment", users_packages, offline)


@pytest.fixture
def project(tmp_path):
    project = tmp_path / "project"
    for name in PROJECT_FOLDERS:
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in PROJECT_FILES:
        shutil.copy(ROOT / name, project)
    return project


def git_url(project, environment):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (
        ["init"],
        ["add", "."],
        ["commit", "--no-verify", "--no-gpg-sign", "-m", "all"],
    ):
        subprocess.run([*git, *command], cwd=project, env=environment.variables, check=True)
    return f"git+{project.as_uri()}"


def wheel_of_the_sdist(project, environment):
    run_code("from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=project)
    (sdist,) = project.glob("dist/*.tar.gz")
    environment.python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", project / "dist", sdist)
    (archive,) = project.glob("dist/*-py3-none-any.whl")
    return archive


@pytest.mark.parametrize("make_requirement", [git_url, wheel_of_the_sdist])
def test_a_plain_install_builds_for_the_users_torch_and_trains_within_a_budget(
    project, environment, make_requirement
):
    requirement = make_requirement(project, environment)
    environment.python("-m", "pip", "install", "--no-compile", requirement)
    shutil.rmtree(project)
    installed = {entry.name.partition("-")[0] for entry in environment.site.iterdir()}
    assert installed == {"torch_storage_ext", "users_packages.pth"}
    assert (environment.site / "torch_storage_ext" / "py.typed").exists()
    assert (environment.site / "torch_storage_ext" / "_C.pyi").exists()

    assert environment.compiler.builds == 0
    assert environment.first_use() == environment.cache / BINARY.name
    assert environment.compiler.builds == 1


def test_an_install_that_sees_torch_puts_the_binary_in_the_package(project, environment):
    environment.python("-m", "pip", "install", "--no-compile", "--no-build-isolation", project)
    shutil.rmtree(environment.cache)
    assert environment.first_use() == environment.site / "torch_storage_ext" / BINARY.name
    assert environment.compiler.builds == 1
