#!/usr/bin/env bash
# Fuzzes the record scanners, and the fetch op and the JPEG reader under AddressSanitizer and UBSan.
# It needs GCC, and a Python with dlimp's dev extra. Arguments go to tests/fuzzing.py.
# Usage: [PYTHON=.venv/bin/python] scripts/fuzz.sh [--seconds 30] [--seed 0]
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A copy, so that the kernels which are installed stay as they are.
cp -r dlimp "$work"
rm -f "$work"/dlimp/*/*.so
source=dlimp/_native/csrc
compile=(gcc -std=gnu11 -O1 -g -shared -fPIC "-fsanitize=address,undefined" -fno-sanitize-recover=all)
"${compile[@]}" "$source"/*.c -lm -ldl -o "$work/dlimp/_native/_kernels.abi3.so"
find "$source" -name '*.c' ! -name '*_op.c' -print0 |
  xargs -0 "${compile[@]}" -o "$work/dlimp/_media/_pixels.abi3.so"

# Python frees little at exit, and the sanitizer must find C++'s runtime when it starts.
ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$work \
  LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" \
  "${PYTHON:-python3}" tests/fuzzing.py "$@"
