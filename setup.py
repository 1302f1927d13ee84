"""Builds the image kernels. Everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

SOURCES = sorted(glob("dlimp/_native/csrc/*.c"))


def library(name: str, *left_out: str) -> Extension:
    return Extension(
        name,
        sources=[source for source in SOURCES if not source.endswith(left_out)],
        depends=sorted(glob("dlimp/_native/csrc/*.h")),
        libraries=["m", "dl"],
        # No -ffast-math: linking with it changes how the whole process treats denormals.
        extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden"],
        # Python never imports it, so one build fits every Python.
        py_limited_api=True,
        # Without a compiler the fallbacks take over.
        optional=True,
    )


# Two, since the ops register as their library loads, which only TensorFlow may make it do.
libraries = [
    library("dlimp._native._kernels", "exports.c", "jpeg.c", "turns.c"),
    library("dlimp._media._pixels", "_op.c"),
]
setup(ext_modules=libraries, options={"bdist_wheel": {"py_limited_api": "cp310"}})
