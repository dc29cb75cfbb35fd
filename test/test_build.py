"""Finding and building the binary, and the commands that do so."""

import contextlib
import errno
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest
import torch

from stand_in_compiler import BINARY, StandInCompiler
from support import run_code, run_python
from torch_storage_ext import _build

NOTICE = "torch_storage_ext: compiling for torch"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package as pip lays it out, with no binary, and an empty cache."""
    package = tmp_path / "a folder" / "torch_storage_ext"
    shutil.copytree(_build.PACKAGE_DIR, package, ignore=shutil.ignore_patterns("*.so", "csrc"))
    shutil.copytree(_build.source_dir(), package / "csrc")
    monkeypatch.chdir(package.parent)  # Puts it first on the path of `python -c` and `python -m`.
    monkeypatch.setattr(_build, "PACKAGE_DIR", package)
    monkeypatch.setenv(_build.CACHE_VARIABLE, str(tmp_path / "the cache"))
    return package


@pytest.fixture
def compiler(package, tmp_path, monkeypatch):
    compiler = StandInCompiler(tmp_path / "compiler")
    monkeypatch.setenv("CXX", str(compiler.path))
    return compiler


def cached_files():
    return sorted(path.name for path in _build.cache_dir().iterdir() if path.suffix != ".lock")


def put_in_cache():
    _build.cache_dir().mkdir()
    return Path(shutil.copy(BINARY, _build.cache_dir()))


def test_the_binarys_name_follows_all_that_goes_into_it(package, monkeypatch):
    names = [_build.binary_name()]
    assert names == [BINARY.name]
    other_abi = not torch.compiled_with_cxx11_abi()
    for change in (
        lambda: monkeypatch.setattr(torch, "__version__", "99.0"),
        lambda: monkeypatch.setattr(torch.version, "git_version", "another"),
        lambda: monkeypatch.setattr(torch, "compiled_with_cxx11_abi", lambda: other_abi),
        lambda: monkeypatch.setenv(_build.FLAGS_VARIABLE, "-DANOTHER"),
        lambda: (package / "csrc" / "storage.h").write_text(""),
        lambda: (package / "csrc" / "python" / "new.cpp").touch(),
    ):
        change()
        names.append(_build.binary_name())
    assert len(set(names)) == len(names)


def test_the_package_comes_before_the_cache_and_neither_needs_a_compiler(package, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    cached = put_in_cache()
    assert _build.ensure_binary() == cached
    shutil.copy(BINARY, package)
    assert _build.ensure_binary() == package / BINARY.name


def test_a_torch_upgrade_rebuilds_with_a_notice(package, compiler):
    shutil.copy(BINARY, package)
    process = run_code("""
        import torch
        torch.__version__ = type(torch.__version__)("99.0")
        import torch_storage_ext as tse
        print(tse._C.__file__)
    """)
    assert compiler.builds == 1
    assert process.stderr == f"{NOTICE} 99.0 (once; it takes a minute or two)\n"
    (built,) = cached_files()
    assert process.stdout == f"{_build.cache_dir() / built}\n"
    assert built != BINARY.name


def test_ranks_that_import_at_once_make_one_build(compiler):
    process = run_code("""
        import multiprocessing, torch

        def rank(barrier):
            barrier.wait()
            import torch_storage_ext as tse
            assert tse.storage_use_count(torch.ones(1)) == 1

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(4)
        ranks = [context.Process(target=rank, args=(barrier,)) for _ in range(4)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        assert [each.exitcode for each in ranks] == [0] * 4
    """)
    assert compiler.builds == process.stderr.count(NOTICE) == 1
    assert cached_files() == [BINARY.name]


def test_a_killed_build_blocks_nobody(compiler, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    stuck = StandInCompiler(tmp_path / "stuck", while_compiling=f"! cat '{pipe}'")
    command = [sys.executable, "-c", "import torch_storage_ext"]
    victim = subprocess.Popen(command, env={**os.environ, "CXX": str(stuck.path)})
    # Opening returns once the compiler reads, and the orphaned compiler lives until we close.
    with pipe.open("w"):
        victim.kill()
        victim.wait()
        (abandoned,) = cached_files()
        assert "building" in abandoned
        assert _build.ensure_binary().name == BINARY.name
    assert compiler.builds == 1
    assert cached_files() == [BINARY.name, abandoned]


@pytest.fixture
def instant_build(package, monkeypatch):
    """Replaces the compiler's process. Each function in the list runs during one build."""
    meanwhile = []

    def compile_in(compiler, scratch):
        if meanwhile:
            meanwhile.pop()()
        return Path(shutil.copy(BINARY, scratch / "built"))

    monkeypatch.setattr(_build, "_compile", compile_in)
    return meanwhile


def test_a_later_build_removes_what_a_killed_one_left_a_day_ago(instant_build):
    for name, hours in {"_C-old.so.building-a": 25, "_C-new.so.building-b": 1}.items():
        (scratch := _build.cache_dir() / name / "objects").mkdir(parents=True)
        os.utime(scratch.parent, (time.time() - hours * 3600,) * 2)
    _build.ensure_binary()
    assert set(cached_files()) == {BINARY.name, "_C-new.so.building-b"}


@pytest.mark.parametrize("hard_links", [True, False])
def test_two_nodes_whose_locks_do_not_meet_both_get_the_first_binary(
    instant_build, monkeypatch, hard_links
):
    monkeypatch.setattr(filelock, "FileLock", lambda *_, **__: contextlib.nullcontext())
    if not hard_links:
        monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    inodes = []

    def node():
        inodes.append(_build.ensure_binary().stat().st_ino)

    instant_build.append(node)  # The second node starts and finishes while the first compiles.
    node()
    assert inodes == [inodes[0]] * 2
    assert cached_files() == [BINARY.name]


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("error", ["ENOLCK", "ENOSYS", "EWOULDBLOCK"])
def test_a_lock_that_is_refused_or_never_released_does_not_stop_the_build(
    instant_build, monkeypatch, error
):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(getattr(errno, error), error)))
    monkeypatch.setattr(_build, "_LOCK_WAIT_SECONDS", 0.01)
    assert _build.ensure_binary().read_bytes() == BINARY.read_bytes()


def test_a_compiler_whose_path_has_a_space_builds(package, monkeypatch):
    compiler = StandInCompiler(package.parent / "Ann's tools")
    monkeypatch.setenv("CXX", str(compiler.path))
    assert _build.ensure_binary().is_file()
    assert compiler.builds == 1


def test_cxx_may_be_a_relative_path_or_a_command_with_arguments(package, monkeypatch):
    path = str(StandInCompiler(package.parent / "my tools").path)
    for cxx, command in {
        "my tools/c++": [path],
        f"{shlex.quote(path)} -pipe": [path, "-pipe"],
        "env c++": [shutil.which("env"), "c++"],
    }.items():
        monkeypatch.setenv("CXX", cxx)
        assert _build.compiler_command() == command
    monkeypatch.setenv("CXX", "Ann's missing/c++")
    with pytest.raises(ImportError, match=r"`Ann's missing/c\+\+` was not found"):
        _build.compiler_command()


def test_a_failed_compile_shows_the_compilers_output_and_leaves_nothing(package):
    shutil.rmtree(package / "csrc")
    (package / "csrc").mkdir()
    (package / "csrc" / "broken.cpp").write_text("#error what the compiler said\n")
    with pytest.raises(ImportError, match=r"(?s)what the compiler said.*The usual causes"):
        _build.load()
    assert cached_files() == []


def test_a_damaged_binary_is_named_with_the_remedy(package):
    put_in_cache().write_bytes(b"damaged")
    with pytest.raises(ImportError, match=rf"(?s)could not load .*{BINARY.name}.*delete it"):
        _build.load()


@pytest.mark.parametrize(
    ("command", "variable", "cause", "remedy"),
    [
        ("info", "CXX", "needs a C++ compiler", "Install one"),
        ("build", _build.CACHE_VARIABLE, "cannot write", "to a writable directory"),
    ],
    ids=["no compiler", "unwritable cache"],
)
def test_a_build_that_cannot_start_gives_cause_and_remedy(
    package, monkeypatch, command, variable, cause, remedy
):
    # Nothing can be made below a file, whereas permissions would not stop root.
    unusable = str(package / "__init__.py" / "below")
    monkeypatch.setenv(variable, unusable)
    with pytest.raises(ImportError) as raised:
        _build.load()
    message = str(raised.value)
    assert all(part in message for part in (cause, unusable, remedy))

    process = run_python("-m", "torch_storage_ext", command, check=False)
    assert (process.returncode, process.stdout, process.stderr) == (1, "", f"{message}\n")


def test_another_command_line_can_catch_the_import_error(package):
    Path("client").mkdir()
    Path("client/__main__.py").touch()
    Path("client/__init__.py").write_text(
        "try:\n    import torch_storage_ext\nexcept ImportError:\n    print('caught')\n"
    )
    process = run_python("-m", "client", "torch_storage_ext", env={"CXX": "no-such-compiler"})
    assert process.stdout == "caught\n"


def test_after_the_build_command_an_image_needs_neither_cache_nor_compiler(package):
    put_in_cache()
    installed = package / BINARY.name
    assert run_python("-m", "torch_storage_ext", "build").stdout == f"{installed}\n"

    bare = {"CXX": "no-such-compiler", _build.CACHE_VARIABLE: os.devnull}
    lines = run_python("-m", "torch_storage_ext", "info", env=bare).stdout.splitlines()
    rows = {line[:18].strip(): line[19:] for line in lines}
    assert rows["binary"] == str(installed)
    assert rows["torch"].startswith(torch.__version__)
    assert rows["devices"].startswith("cpu")


def test_importing_loads_nothing_heavy_and_changes_nothing_in_torch():
    run_code("""
        import sys, torch, torch.utils._python_dispatch

        def surface():
            owners = torch, torch.Tensor, torch.UntypedStorage, torch.utils._python_dispatch
            return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]

        modules, before = set(sys.modules), surface()
        import torch_storage_ext as tse
        assert surface() == before

        x = torch.ones(4)
        assert tse.alias_groups({0: x, 1: x[::2], 2: x[1::2]}) and tse.data_ptr(x)
        assert "torch._dynamo" not in sys.modules
        added = {name.partition(".")[0] for name in set(sys.modules) - modules}
        assert added - sys.stdlib_module_names <= {"torch_storage_ext", "torch"}, added
    """)
