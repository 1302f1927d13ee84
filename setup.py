"""Builds the image kernels. Everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "dlimp._native._kernels",
    sources=sorted(glob("dlimp/_native/csrc/*.c")),
    depends=sorted(glob("dlimp/_native/csrc/*.h")),
    libraries=["m", "dl"],
    # No -ffast-math: linking with it changes how the whole process treats denormals.
    extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden"],
    # TensorFlow loads the library and Python never imports it, so one build fits every Python.
    py_limited_api=True,
    # Without a compiler the TensorFlow twin takes over.
    optional=True,
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp310"}})
