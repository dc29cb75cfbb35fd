"""Helpers that several test files share."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run_python(*args, env=None, check=True, timeout=300, **kwargs):
    """Runs a fresh interpreter that imports this checkout, and returns the finished process."""
    search_path = os.pathsep.join([str(ROOT), str(ROOT / "test")])
    process = subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, "PYTHONPATH": search_path, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **kwargs,
    )
    if check:
        assert process.returncode == 0, (
            f"exit {process.returncode}\n{process.stdout}{process.stderr}"
        )
    return process


def run_code(code, **kwargs):
    """`run_python` for a snippet: for cases that may crash, or that need a clean process."""
    return run_python("-c", textwrap.dedent(code), **kwargs)


def python_blocks(page):
    return re.findall(
        r"^```python\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )
