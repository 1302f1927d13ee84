#!/usr/bin/env bash
# Installs the committed tree into fresh environments, and runs the demo outside the checkout in
# each. It needs what build_wheel.sh needs. PYTHON chooses the Python.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH DLIMP_NATIVE
venv=$work/venv
# Every install goes there, whatever environment is active.
export NO_GCE_CHECK=true UV_PYTHON=$venv/bin/python

begin() {
  printf '\n%s\n' "$1"
  uv venv --quiet --clear --python "${PYTHON:-python3}" "$venv"
}

# With no other program in reach, and so no compiler.
expect_kernels() {
  PATH=$venv/bin XDG_CACHE_HOME=$work/cache dlimp demo --seconds 1 | tee output
  grep --quiet "Image kernels: $1" output
}

git clone --quiet "$checkout" source

begin "From a manylinux wheel, without a compiler"
source/scripts/build_wheel.sh dist
CC=false uv pip install --quiet dist/*.whl
expect_kernels native

begin "From a git URL"
uv pip install --quiet "git+file://$work/source@$(git -C source rev-parse HEAD)"
expect_kernels native

begin "From source, without a compiler, beside tensorflow-cpu as docs/install.md says"
uv pip install --quiet pip
CC=false PIP_NO_CACHE_DIR=1 PIP_QUIET=1 "$UV_PYTHON" source/scripts/install_without_tensorflow.py
sed -n '/^pip install tensorflow-cpu/s/^pip install//p' source/docs/install.md | xargs uv pip install --quiet
expect_kernels "TensorFlow fallbacks"
