#!/bin/bash
# Installs what network.sh and machines.py need, on Debian, as root.
set -euo pipefail

command -v ip >/dev/null && command -v nft >/dev/null && exit
export DEBIAN_FRONTEND=noninteractive
apt-get -qq -o DPkg::Lock::Timeout=300 update
apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends iproute2 nftables >/dev/null
