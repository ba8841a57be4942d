#!/usr/bin/env bash
# Makes build/lowest: the oldest Python and packages that pyproject.toml allows, and Roost on them.
# Torch is conda-forge's, since PyPI's comes with gigabytes for CUDA.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(sed -nE 's/^requires-python = ">=(.*)"/\1/p' pyproject.toml)
torch=$(sed -nE 's/.*"torch>=([0-9.]+)".*/\1/p' pyproject.toml)

rm -rf build/lowest
micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$PWD/build/lowest" \
  "python=$python" "pytorch=$torch.0=cpu*" pip
sed -n '/^dependencies/,/^\[project.scripts/p' pyproject.toml | grep -oE '[a-zA-Z-]+>=[0-9.]+' | sed 's/>=/==/' \
  >build/lowest/constraints.txt
build/lowest/bin/python -m pip install --quiet --constraint build/lowest/constraints.txt \
  --config-settings build-dir=build/lowest-build '.[train,dashboard]' pytest pytest-timeout psutil
