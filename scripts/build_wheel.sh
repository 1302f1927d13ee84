#!/usr/bin/env bash
# Builds a manylinux_2_28 wheel without a container, with conda-forge's GCC and its copy of
# glibc 2.28. It needs Linux, micromamba and uv.
# Usage: scripts/build_wheel.sh [FOLDER]
#
# Zig can aim at an old glibc too, but in 0.17 its __builtin_cpu_supports finds no AVX2.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
arch=$(uname -m)
platform=linux-${arch#x86_}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create --quiet --yes --prefix "$work/gcc" --override-channels --channel conda-forge \
  "gcc_impl_$platform=14" "sysroot_$platform=2.28"

# Python's linker flags and conda-forge's specs would have the libraries search this machine's folders.
compiler=$work/gcc/bin/$arch-conda-linux-gnu-gcc
"$compiler" -dumpspecs >"$work/specs"
CC=$compiler LDSHARED="$compiler -specs=$work/specs -shared -s" \
  uv build "$checkout" --out-dir "$work" &>"$work/log" || { cat "$work/log" >&2 && exit 1; }

# setup.py goes on without a library that fails to compile.
python3 -m zipfile --extract "$work"/*.whl "$work/wheel"
libraries=("$work"/wheel/dlimp/*/*.so)
if ((${#libraries[@]} != 2)) || "${compiler%gcc}readelf" --dynamic "${libraries[@]}" | grep PATH; then
  cat "$work/log" >&2
  echo "The wheel must have both libraries, with no search path in them." >&2
  exit 1
fi
uv tool run --quiet --with patchelf auditwheel repair --only-plat --plat "manylinux_2_28_$arch" \
  --wheel-dir "${1:-$checkout/dist}" "$work"/*.whl
