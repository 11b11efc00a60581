#!/usr/bin/env bash
# Builds a virtual environment with the lowest versions that pyproject.toml allows: oldest.sh FOLDER
set -euo pipefail
tests/platforms/debian.sh pocl-opencl-icd libegl1 libegl-mesa0 libgl1-mesa-dri libgles2
.venv-tools/bin/python -m venv --without-pip "$1"
.venv-tools/bin/uv pip install --quiet --python "$1" --resolution lowest-direct --editable . \
  -r pyproject.toml --extra cli --extra cuda12 --extra dask --extra gles --extra opencl --extra progress --group oldest
