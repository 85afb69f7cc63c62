"""Ships the sources, and a built library too if torch can be imported.

Otherwise, or once torch changes, the first import builds one with the same CMakeLists.txt.
"""

import importlib.util
import runpy
import shutil
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
BUILD_AHEAD = importlib.util.find_spec("torch") is not None


class BuildPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return  # the import finds the checkout's sources, and rebuilds when they change
        package = Path(self.build_lib, "fused_gather").resolve()
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        shutil.copytree(ROOT / "csrc", package / "_src" / "csrc")
        shutil.copy(ROOT / "CMakeLists.txt", package / "_src")
        if BUILD_AHEAD:
            builder = runpy.run_path(str(package / "_native" / "build.py"))
            nvcc = builder["find_nvcc"]()
            name = builder["library_name"](cuda=nvcc is not None)
            builder["build"](package / "_prebuilt" / builder["build_key"]() / name, nvcc)


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return BUILD_AHEAD


setup(cmdclass={"build_py": BuildPackage}, distclass=MaybeBinary)
