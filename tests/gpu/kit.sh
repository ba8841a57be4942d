#!/bin/bash
# Fills .gpu-kit with what tests/gpu/run needs beside a Python that has torch and transformers.
# `make gpu-kit` runs it, with the build's packages installed.
set -euo pipefail
cd "$(dirname "$0")/../.."
most_mebibytes=40
draft=build/gpu-kit
rm -rf $draft
mkdir -p $draft

# These wheels serve any Python from 3.11 on. Those of Boost and fmt are too large, for their libraries.
python -m pip download --quiet --constraint constraints.txt --dest $draft --only-binary :all: \
  --python-version 3.11 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
  --platform manylinux2010_x86_64 \
  nanobind click cloudpickle opentelemetry-api rich webencodings ijson pytest pytest-timeout psutil
prefix=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/cmeel.prefix
tar --create --directory "$prefix" include/boost include/fmt | xz -1 --threads 0 >$draft/headers.tar.xz

size=$(du --summarize --apparent-size --block-size 1M $draft | cut -f 1)
if [ "$size" -gt $most_mebibytes ]; then
  echo "The kit has $size MiB, and may have $most_mebibytes." >&2
  exit 1
fi
rm -rf .gpu-kit
mv $draft .gpu-kit
echo "The kit in .gpu-kit has $size MiB."
