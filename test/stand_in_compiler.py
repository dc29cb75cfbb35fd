"""A compiler that takes no time: it links by copying the binary that this process has loaded.

A binary's name covers all of its sources, so a build that asks for the same name would have
compiled the same thing.
"""

import shlex
from pathlib import Path

from torch_storage_ext import _C, _build

BINARY = Path(_C.__file__)

_SCRIPT = """\
#!/bin/sh
for argument; do
    [ "$previous" = -o ] && output=$argument
    previous=$argument
done
case $output in
    "") exec {real} "$@" ;;  # torch asks for the compiler's version.
    *.o) {while_compiling} > "$output" ;;
    *) cp {binary} "$output" && echo linked >> {log} ;;
esac
"""


class StandInCompiler:
    def __init__(self, directory, while_compiling=":"):
        directory.mkdir(exist_ok=True)
        self.path, self._log = directory / "c++", directory / "log"
        self._log.touch()
        paths = {"binary": BINARY, "log": self._log}
        quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
        real = shlex.join(_build.compiler_command())
        self.path.write_text(_SCRIPT.format(real=real, while_compiling=while_compiling, **quoted))
        self.path.chmod(0o755)

    @property
    def builds(self):
        return len(self._log.read_text().splitlines())
