"""Compiles the backend, once for each version of its sources and of torch."""

import hashlib
import importlib.util
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import torch

SOURCES = Path(__file__).parent / "csrc"
FLAGS = [
    *("-std=c++20", "-O1", "-g0", "-shared", "-fPIC"),
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
]


def library_path():
    digest = hashlib.sha256(repr((torch.__version__, torch.version.git_version, FLAGS)).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "torch_storage_ext" / "sim_device" / f"{digest.hexdigest()[:16]}.so"


def build():
    """Returns the path of the library, after compiling it if it is not in the cache."""
    library = library_path()
    library.parent.mkdir(parents=True, exist_ok=True)
    # The lock ends with its process, and only a whole library gets the final name.
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            print("Compiling the simulated device (once; under a minute).", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                compile_to(Path(scratch) / library.name).replace(library)
    return library


def compile_to(output):
    from torch.utils import cpp_extension  # slow to import

    # Importing the package would wait for its extension, which may be compiling at the same time.
    package = Path(importlib.util.find_spec("torch_storage_ext").origin).parent
    compiler_command = runpy.run_path(str(package / "_build.py"))["compiler_command"]

    # Parsing torch's headers is much of the work, so all the files form one translation unit.
    unit = output.with_suffix(".cpp")
    unit.write_text("".join(f'#include "{file}"\n' for file in sorted(SOURCES.glob("*.cpp"))))
    command = [
        *compiler_command(),
        *FLAGS,
        *(f"-isystem{path}" for path in cpp_extension.include_paths()),
        *(f"-L{path}" for path in cpp_extension.library_paths()),
        *(unit, "-lc10", "-ltorch_cpu", "-o", output),
    ]
    compiler = subprocess.run(command, capture_output=True, text=True)
    if compiler.returncode:
        raise RuntimeError(f"the simulated device did not compile:\n{compiler.stderr}")
    return output


if __name__ == "__main__":
    build()
