#!/usr/bin/env bash
# Adds to .venv what these tests need: software GL, libGL for OpenCV, third parties' envs, and openpi's client.
set -euo pipefail
cd "$(dirname "$0")/../.."

libraries=(libosmesa6 libgl1 libglib2.0-0)
if command -v apt-get >/dev/null && ! dpkg -s "${libraries[@]}" >/dev/null 2>&1; then
    as_root=$([[ $EUID == 0 ]] || echo sudo)
    $as_root apt-get update -qq
    $as_root apt-get install -y -qq "${libraries[@]}"
fi

python=${VENV:-.venv}/bin/python
"$python" -m pip install --quiet 'gymnasium[mujoco]>=1.0' 'gym-pusht>=0.1.6' 'pymunk<7' gymnasium-robotics
# Without its dependencies, as it pins NumPy below 2.
"$python" -m pip install --quiet --no-deps openpi-client
