#!/usr/bin/env bash
# Runs the image kernels on random jobs under AddressSanitizer and UBSan.
# Usage: scripts/check_kernels.sh [JOBS]
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

source=dlimp/_native/csrc
"${CC:-cc}" -std=gnu11 -O2 -g -Wall -Wextra -Werror \
  -fsanitize=address,undefined -fno-sanitize-recover=all \
  -I"$source" tests/kernel_sweep.c "$source"/render*.c "$source"/taps.c -lm -o "$work/sweep"
"$work/sweep" "${1:-20000}"
