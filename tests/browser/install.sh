#!/bin/bash
# Installs Chromium and its driver, and what tests/cluster/network.sh needs, on Debian, as root.
set -euo pipefail

command -v chromium >/dev/null && command -v chromedriver >/dev/null && command -v ip >/dev/null && exit
export DEBIAN_FRONTEND=noninteractive
apt-get -qq -o DPkg::Lock::Timeout=300 update
apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends \
  chromium chromium-driver fonts-liberation iproute2 >/dev/null
