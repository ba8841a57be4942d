#!/bin/bash
# Installs what test_skypilot.py needs, on Debian, as root. Run `make install` first.
set -euo pipefail
cd "$(dirname "$0")/../.."
tests/cluster/install-network.sh

# Unlike OpenSSH's server, this package brings no service.
if ! command -v dropbear >/dev/null || ! command -v ssh >/dev/null; then
  export DEBIAN_FRONTEND=noninteractive
  apt-get -qq -o DPkg::Lock::Timeout=300 update
  apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends \
    dropbear-bin openssh-client >/dev/null
fi

# An environment of its own, as SkyPilot wants an older click than Hugging Face does.
if ! cmp --quiet tests/cluster/skypilot.txt build/skypilot/installed.txt; then
  .venv/bin/python -m venv --clear --without-pip build/skypilot
  .venv/bin/python -m pip --python build/skypilot/bin/python install --quiet --no-compile \
    --requirement tests/cluster/skypilot.txt
  cp tests/cluster/skypilot.txt build/skypilot/installed.txt
fi
