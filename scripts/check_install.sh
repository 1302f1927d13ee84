#!/usr/bin/env bash
# Installs the committed tree outside the checkout in three ways, and runs the demo in each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export NO_GCE_CHECK=true XDG_CACHE_HOME="$work/cache"
python=${PYTHON:-python3}

expect_kernels() {
  "$1/bin/dlimp" demo --seconds 1 | tee output
  grep --quiet "Image kernels: $2" output
}

echo "From a git URL"
"$python" -m venv git
git/bin/pip install --quiet "git+file://$checkout" build
expect_kernels git native

echo "From a wheel, built from the source archive, beside tensorflow-cpu"
git clone --quiet "$checkout" source
git/bin/python -m build source --outdir dist >/dev/null
"$python" -m venv wheel
wheel/bin/pip install --quiet tensorflow-cpu tensorflow-datasets dm-tree tqdm cloudpickle filelock \
  google-crc32c loky pillow simplejpeg
wheel/bin/pip install --quiet --no-deps dist/*.whl
expect_kernels wheel native

echo "Without a compiler"
CC=false wheel/bin/pip install --quiet --no-deps --no-cache-dir --force-reinstall dist/*.tar.gz
expect_kernels wheel "TensorFlow fallbacks"
