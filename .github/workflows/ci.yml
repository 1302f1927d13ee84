name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # PyTorch's CPU builds. On Linux, PyPI's bring gigabytes of CUDA libraries.
  PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # .ci/run installs Debian's packages.
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=2g
    steps:
      - uses: actions/checkout@v6
      - run: .ci/run

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: scripts/check_kernels.sh
      - run: pip install "cibuildwheel==4.4.*"
      - run: cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl

  test-wheel:
    needs: wheel
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        tensorflow: [oldest, newest]
        include:
          - tensorflow: oldest
            python: "3.11"
            packages: tensorflow~=2.15.0 tensorflow-datasets==4.9.2 pyarrow~=25.0
          - tensorflow: newest
            python: "3.12"
            packages: tensorflow
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v7
        with:
          name: wheel-${{ matrix.os }}
          path: dist
      - run: pip install "$(ls dist/*.whl)[hdf5,jax,lerobot]" hypothesis importlib-resources pytest scipy torch==2.13.0 ${{ matrix.packages }}
      - name: Remove the source, so that the tests import the wheel
        run: rm -r dlimp
      - run: dlimp demo --seconds 1
      - run: pytest @tests/quick.txt
