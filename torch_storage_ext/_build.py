"""Finds, and if need be compiles, the native extension for the torch that is installed.

A binary works only with the torch that it was compiled against, and pip cannot know which one that
will be. So the C++ sources ship with the package, and each binary is named by a fingerprint of all
that went into it. Upgrading torch changes the name, and the next import builds the missing file.

setup.py loads this file by its path, so it imports nothing from the package.
"""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

PACKAGE_DIR = Path(__file__).resolve().parent
CACHE_VARIABLE = "TORCH_STORAGE_EXT_CACHE"
FLAGS_VARIABLE = "TORCH_STORAGE_EXT_CXXFLAGS"

_SUFFIX = importlib.machinery.EXTENSION_SUFFIXES[0]
_LOCK_WAIT_SECONDS = 300  # Several times as long as a build takes.
_ABANDONED_AFTER_SECONDS = 24 * 3600  # Far longer than a build, or than nodes' clocks differ by.
_SETUP_SCRIPT = """\
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

extension = CppExtension(
    "_C", ["all.cpp"], include_dirs=[{sources!r}], extra_compile_args={flags!r},
    extra_link_args={link_flags!r},
)
setup(
    name="_C", py_modules=[], ext_modules=[extension],
    cmdclass={{"build_ext": BuildExtension.with_options(use_ninja=False)}},
)
"""


class BuildError(ImportError):
    """The extension could not be built or loaded. The message has the cause and the remedy."""


def source_dir() -> Path:
    installed = PACKAGE_DIR / "csrc"
    return installed if installed.is_dir() else PACKAGE_DIR.parent / "csrc"


def cache_dir() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser().absolute()
    return user_cache_dir() / "torch_storage_ext"


def user_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()


def binary_name() -> str:
    digest = hashlib.sha256()
    build = (torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi())
    digest.update(repr((*build, _compile_flags())).encode())
    for name in _source_names("*.cpp") + _source_names("*.h"):
        digest.update(name.encode() + b"\0" + (source_dir() / name).read_bytes())
    return f"_C-{digest.hexdigest()[:16]}{_SUFFIX}"


def ensure_binary() -> Path:
    """The binary for this torch: from the package, else from the cache, else newly built."""
    name = binary_name()
    for binary in (PACKAGE_DIR / name, cache_dir() / name):
        if os.path.isfile(binary):
            return binary
    build(binary)
    return binary


def load() -> ModuleType:
    binary = ensure_binary()
    spec = importlib.util.spec_from_file_location("torch_storage_ext._C", binary)
    assert spec is not None
    try:
        return importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise BuildError(
            f"torch_storage_ext could not load {binary}: {error}\n"
            "If the file is damaged or was built on another system, delete it and import again. "
            f"If its file system is mounted noexec, set {CACHE_VARIABLE} to another directory."
        ) from error


def build(binary: Path) -> None:
    """Compiles `binary`, unless another process does so first.

    Nodes may share the cache while their file locks do not reach each other, so nothing here needs
    the lock to be correct. Each build has a directory of its own, and the binary gets its name only
    when it is whole.
    """
    compiler = compiler_command()
    scratch_prefix = f"{binary.name}.building-"
    try:
        binary.parent.mkdir(parents=True, exist_ok=True)
        with _lock_if_possible(f"{binary}.lock"):
            if binary.is_file():
                return
            _remove_abandoned_builds(binary.parent)
            with tempfile.TemporaryDirectory(prefix=scratch_prefix, dir=binary.parent) as scratch:
                print(
                    f"torch_storage_ext: compiling for torch {torch.__version__} "
                    "(once; it takes a minute or two)",
                    file=sys.stderr,
                    flush=True,
                )
                _publish(_compile(compiler, Path(scratch)), binary)
    except OSError as error:
        raise BuildError(
            f"torch_storage_ext cannot write its compiled extension to {binary.parent}: {error}\n"
            f"Set {CACHE_VARIABLE} to a writable directory, or run "
            "`python -m torch_storage_ext build` when you make the image."
        ) from error


def compiler_command() -> list[str]:
    """What CXX names: a program, whose path may have spaces, or a command such as `ccache g++`."""
    chosen = os.environ.get("CXX", "").strip() or "c++"
    words = [chosen]
    if shutil.which(chosen) is None:
        with contextlib.suppress(ValueError):  # An unmatched quote: report it as not found.
            words = shlex.split(chosen)
    program = shutil.which(words[0])
    if program is None:
        raise BuildError(
            f"torch_storage_ext needs a C++ compiler to build for torch {torch.__version__}, and "
            f"`{chosen}` was not found.\nInstall one (for example `apt install g++`), point "
            "CXX at one, or run `python -m torch_storage_ext build` where there is one."
        )
    return [os.path.abspath(program), *words[1:]]  # The build runs in another directory.


@contextlib.contextmanager
def _lock_if_possible(path: str) -> Iterator[None]:
    """Lets one process of a node compile while the others wait. If it dies, the lock is freed."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        # Some file systems refuse locks. A timeout is an OSError too.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path, timeout=_LOCK_WAIT_SECONDS))
        yield


def _remove_abandoned_builds(cache: Path) -> None:
    """Removes what killed builds left. A recent directory may be in use on another node."""
    for scratch in cache.glob("_C-*.building-*"):
        with contextlib.suppress(OSError):  # Its owner, or another node, may remove it first.
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(scratch)


def _publish(built: Path, binary: Path) -> None:
    """Gives the binary its name, unless another build has done so first.

    An existing binary is kept, because on NFS replacing it can crash a node that has loaded it.
    """
    try:
        os.link(built, binary)
    except OSError:
        if not binary.is_file():  # The file system has no hard links.
            os.replace(built, binary)


def _source_names(pattern: str) -> list[str]:
    sources = source_dir()
    return sorted(path.relative_to(sources).as_posix() for path in sources.rglob(pattern))


def _user_flags() -> list[str]:
    return shlex.split(os.environ.get(FLAGS_VARIABLE, ""))


def _compile_flags() -> list[str]:
    # There is no -std flag, because torch passes the one that its headers need.
    # torch is built with NDEBUG, and without it at::RecordFunction has another layout.
    return ["-O2", "-g0", "-fvisibility=hidden", "-DNDEBUG", *_user_flags()]


def _compile(compiler: list[str], scratch: Path) -> Path:
    # One translation unit: parsing torch's headers is nearly all of the build, so do it once.
    (scratch / "all.cpp").write_text(
        "#include <torch/csrc/python_headers.h>\n"
        + "".join(f'#include "{name}"\n' for name in _source_names("*.cpp"))
    )
    script = _SETUP_SCRIPT.format(
        sources=str(source_dir()), flags=_compile_flags(), link_flags=_user_flags()
    )
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # To find our torch.
        # Left alone, setuptools takes the compiler that built Python, which may not be here, and
        # its older releases compile C++ with CC.
        "CC": shlex.join(compiler),
        "CXX": shlex.join(compiler),
    }
    # A subprocess keeps setuptools' monkey-patching out of the user's program.
    result = subprocess.run(
        [sys.executable, "-c", script, "build_ext", "--build-lib", ".", "--build-temp", "objects"],
        cwd=scratch,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        raise BuildError(
            f"{result.stdout[-6000:]}\ntorch_storage_ext failed to compile for torch "
            f"{torch.__version__} with `{shlex.join(compiler)}`; its output is above.\n"
            "The usual causes are missing Python headers (`apt install python3-dev`) and a "
            "compiler that is too old for this torch (point CXX at a newer one)."
        )
    binary = scratch / f"_C{_SUFFIX}"
    with binary.open("rb+") as file:
        os.fsync(file.fileno())
    return binary
