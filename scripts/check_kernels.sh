#!/usr/bin/env bash
# Runs the image kernels and the range reader on random jobs under AddressSanitizer and UBSan.
# Usage: scripts/check_kernels.sh [JOBS]
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

source=dlimp/_native/csrc
jobs=${1:-20000}

sweep() {
  "${CC:-cc}" -std=gnu11 -O2 -g -Wall -Wextra -Werror \
    -fsanitize=address,undefined -fno-sanitize-recover=all -I"$source" "$@" -lm -o "$work/sweep"
  "$work/sweep" "$jobs"
}

sweep tests/kernel_sweep.c "$source"/render*.c "$source"/taps.c
sweep tests/raw_sweep.c "$source"/raw.c
sweep tests/ranges_sweep.c "$source"/ranges.c
