"""Builds the extensions with CMake and ninja. DLLM_FAST_CUDA=ON or OFF overrides finding nvcc."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        package = Path(self.get_ext_fullpath("dllm_fast._cpu")).resolve().parent
        settings = {
            "DLLM_FAST_PYTHON": "ON",
            "DLLM_FAST_CUDA": os.environ.get("DLLM_FAST_CUDA", "AUTO"),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        for stale in package.glob("_cuda.*"):  # from an earlier build that found nvcc
            stale.unlink()
        # A fresh folder: CMake would cache paths into pip's short-lived build environment.
        with tempfile.TemporaryDirectory() as build:
            generator = ["-GNinja"] if shutil.which("ninja") else []
            definitions = [f"-D{name}={value}" for name, value in settings.items()]
            for arguments in (
                ["-S", Path(__file__).parent, "-B", build, *generator, *definitions],
                ["--build", build],
                ["--install", build, "--component", "python", "--prefix", package],
            ):
                subprocess.run(["cmake", *arguments], check=True)


setup(
    ext_modules=[
        Extension("dllm_fast._cpu", sources=[]),
        Extension("dllm_fast._cuda", sources=[], optional=True),
    ],
    cmdclass={"build_ext": CMakeBuild},
)
