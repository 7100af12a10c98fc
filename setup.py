"""Builds the native kernel, once for each instruction set. setup.cfg has everything else."""

import os
import runpy
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

builds = runpy.run_path("boolang/backends/hf/native/builds.py")

# scripts/build_wheels.py names another platform to build for. Then no build may fail.
cross = builds["PLATFORMS"][tag] if (tag := os.environ.get("BOOLANG_PLATFORM")) else None
system, machine, target = cross or builds["this_platform"]()


class BuildKernels(build_ext):
    """The kernel is a plain C library that ctypes loads, and needs nothing of Python's."""

    def get_ext_filename(self, name):
        *package, build = name.split(".")
        return os.path.join(*package, builds["file_name"](build, system))

    def build_extensions(self):
        self.parallel = self.parallel or os.cpu_count()
        super().build_extensions()

    def build_extension(self, extension):
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        build, (source,) = extension.name.rpartition(".")[2], extension.sources
        try:
            builds["compile_c"](source, output, build, target, is_library=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(error) from error


class Wheel(bdist_wheel):
    def get_tag(self):
        return "py3", "none", tag or super().get_tag()[2]


kernels = [
    # With no compiler the install still succeeds, and torch does the work.
    Extension(
        f"boolang.backends.hf.native.{build}",
        ["boolang/backends/hf/native/kernel.c"],
        optional=not cross,
    )
    for build in builds["builds_for"](system, machine)
]
setup(ext_modules=kernels, cmdclass={"build_ext": BuildKernels, "bdist_wheel": Wheel})
