"""Builds crg_kernels._C, which links no part of torch. Without a compiler the package installs without it."""

import os
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext

INSTRUCTION_SETS = {"baseline": []}
MACROS = []
if sysconfig.get_platform().endswith("x86_64") and "arm64" not in os.environ.get("ARCHFLAGS", ""):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        "-mavx512f",
        "-mavx512dq",
        "-mavx512vl",
        "-mavx512bw",
    ]
    MACROS.append(("CRG_X86_KERNELS", "1"))

# On Linux, libgomp resolves to the copy that torch has loaded. On macOS a second OpenMP would clash.
SHARED_FLAGS = ["-fopenmp"] if sys.platform == "linux" else []
OPTIMISE = ["-O3", "-g0"]
if os.environ.get("CRG_SANITIZE"):
    SHARED_FLAGS += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    OPTIMISE = ["-O1", "-g1", "-fno-wrapv"]


class BuildKernels(build_ext):
    """Compiles the one kernel source once per instruction set."""

    def build_extension(self, extension: Pybind11Extension) -> None:
        def compile_kernels(name: str) -> str:
            return self.compiler.compile(
                ["csrc/kernels.cpp"],
                output_dir=str(Path(self.build_temp, name)),
                macros=[("CRG_INSTRUCTION_SET", name)],
                extra_postargs=extension.extra_compile_args + INSTRUCTION_SETS[name],
            )[0]

        with ThreadPoolExecutor() as pool:
            extension.extra_objects = list(pool.map(compile_kernels, INSTRUCTION_SETS))
        super().build_extension(extension)


setup(
    ext_modules=[
        Pybind11Extension(
            "crg_kernels._C",
            ["python_bindings/module.cpp", "csrc/program.cpp"],
            depends=[
                str(path) for folder in ("csrc", "python_bindings") for path in sorted(Path(folder).iterdir())
            ],
            include_dirs=["csrc"],
            define_macros=MACROS,
            extra_compile_args=[
                *SHARED_FLAGS,
                *OPTIMISE,
                "-ffp-contract=off",
                "-Wno-unknown-pragmas",
                "-Wno-uninitialized",
                "-Wno-maybe-uninitialized",
            ],
            extra_link_args=SHARED_FLAGS,
            cxx_std=17,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
)
