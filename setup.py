"""Ships csrc/ inside the package, and compiles it now if torch can be imported.

Under pip's build isolation torch cannot be imported, so the package compiles when it is first
imported. See torch_storage_ext/_build.py.
"""

import importlib.util
import runpy
import shutil
import warnings
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

PACKAGE = "torch_storage_ext"
HAS_TORCH = importlib.util.find_spec("torch") is not None


class BuildPackage(build_py):
    def run(self):
        if self.editable_mode:
            return super().run()
        # Every C++ file in the package gets compiled, so none may be left from an earlier build.
        target = Path(self.build_lib, PACKAGE)
        shutil.rmtree(target, ignore_errors=True)
        super().run()
        shutil.copytree("csrc", target / "csrc")
        if HAS_TORCH:
            builder = runpy.run_path(f"{PACKAGE}/_build.py")
            try:
                shutil.copy(builder["ensure_binary"](), target)
            except builder["BuildError"] as error:
                warnings.warn(f"{error}\nThe first import will try again.", stacklevel=1)
        return None


class MaybeBinaryDistribution(Distribution):
    def has_ext_modules(self):
        return HAS_TORCH


setup(
    packages=find_packages(include=[PACKAGE, f"{PACKAGE}.*"]),
    package_data={PACKAGE: ["py.typed", "*.pyi"]},
    include_package_data=False,
    cmdclass={"build_py": BuildPackage},
    distclass=MaybeBinaryDistribution,
)
