"""Builds the CPU kernel: a plain C library that links to neither torch nor Python."""

import sys
from glob import glob

from setuptools import Extension, setup

# Apple's compiler ships no OpenMP; the kernel starts its own threads there.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []

setup(
    ext_modules=[
        Extension(
            "sparsevid.ops._cpu_kernel",
            sources=sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.h")),
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", *OPENMP],
            extra_link_args=OPENMP,
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
