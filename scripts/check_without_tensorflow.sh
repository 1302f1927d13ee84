#!/usr/bin/env bash
# Installs dlimp without TensorFlow in a new environment, and trains two examples there.
# Usage: scripts/check_without_tensorflow.sh [LEROBOT_DATASET LEROBOT_DATASET]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export XDG_CACHE_HOME=$work/cache PIP_QUIET=1 PIP_NO_COMPILE=0
python=$work/venv/bin/python

"${PYTHON:-python3}" -m venv "$work/venv"
"$python" -m pip install torch==2.13.0
"$python" "$checkout/scripts/install_without_tensorflow.py" lerobot torch jax
"$python" -I - "$work" <<'END'
import importlib.util, sys
import numpy as np, dlimp as dl

assert not importlib.util.find_spec("tensorflow")
random = np.random.default_rng(0)
for name, width in {"first": 6, "second": 7}.items():
    moves = random.normal(0, 0.1, (4, 60, width)).cumsum(1).astype(np.float32)
    frames = random.integers(0, 256, (60, 64, 64, 3), np.uint8)
    episodes = [{"observation": {"images": {"wrist": frames}, "state": m}, "action": m + 1} for m in moves]
    dl.write_lerobot(episodes, f"{sys.argv[1]}/{name}", fps=30, progress=False)
END
first=${1:-$work/first} second=${2:-$work/second}
"$python" "$checkout/examples/train_torch.py" "$second" --steps 20
"$python" "$checkout/examples/cotrain.py" "$first" "$second" --steps 20 --output "$work/checkpoint"
"$python" "$checkout/examples/on_the_robot.py" "$work/checkpoint"
