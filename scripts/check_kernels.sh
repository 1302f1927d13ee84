#!/usr/bin/env bash
# Runs the image kernels and the range reader on random jobs under AddressSanitizer and UBSan.
# With Debian's gcc-aarch64-linux-gnu and qemu-user, it checks the Arm code too.
# Usage: scripts/check_kernels.sh [JOBS]
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

source=dlimp/_native/csrc
jobs=${1:-20000}

# Takes a compiler, and a prefix for the three programs.
build() {
  local compile=("$1" -std=gnu11 -O2 -g -Wall -Wextra -Werror -I"$source"
    "-fsanitize=address,undefined" -fno-sanitize-recover=all)
  "${compile[@]}" tests/kernel_sweep.c "$source"/render*.c "$source"/taps.c -lm -o "$work/$2-kernel"
  "${compile[@]}" tests/raw_sweep.c "$source"/raw.c -o "$work/$2-raw"
  "${compile[@]}" tests/ranges_sweep.c "$source"/ranges.c -o "$work/$2-ranges"
}

# LeakSanitizer needs ptrace, which qemu lacks.
emulate() { ASAN_OPTIONS=detect_leaks=0 qemu-aarch64 -L /usr/aarch64-linux-gnu "$@"; }

build "${CC:-cc}" host
for sweep in kernel raw ranges; do "$work/host-$sweep" "$jobs"; done

if hash aarch64-linux-gnu-gcc qemu-aarch64 2>/dev/null; then
  echo "On emulated Arm, with this processor's images as the input"
  jobs=$((jobs / 10))
  build aarch64-linux-gnu-gcc arm
  "$work/host-kernel" "$jobs" write 2>/dev/null | emulate "$work/arm-kernel" "$jobs" read
  for sweep in raw ranges; do emulate "$work/arm-$sweep" "$jobs"; done
else
  echo "Not checked on emulated Arm, which needs aarch64-linux-gnu-gcc and qemu-aarch64"
fi
