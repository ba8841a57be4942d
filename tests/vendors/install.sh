#!/bin/bash
# Installs what test_vendors.py needs, on Debian for x86-64, as root. Run `make install` first.
# The GPU libraries stay in build/vendors, where no other test finds them.
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=$PWD/build/vendors
recipe=$(cat tests/vendors/{install.sh,requirements.txt} | sha256sum)

[ "$(cat "$folder/.installed" 2>/dev/null)" = "$recipe" ] && exit
if ! command -v micromamba >/dev/null; then
  echo "The drivers come from conda-forge: put micromamba on the PATH, and run this again." >&2
  exit 1
fi
rm -rf "$folder"
mkdir -p "$folder"

from_pypi() {
  .venv/bin/python -m pip install --quiet --no-compile --no-deps --target "$folder/pypi" \
    --requirement tests/vendors/requirements.txt
  rm -rf "$folder/pypi/triton/"{_C,backends/nvidia/lib} # 550 MB that nothing here uses.
}

from_conda() {
  micromamba create --quiet --yes --prefix "$folder/conda" --override-channels \
    --channel conda-forge hip-runtime-amd=6.3.3 cuda-compat-impl=595.45.04 \
    cuda-driver-dev_linux-64=13.2.75 >/dev/null
}

# The only one of the three that has hiprtc.h.
from_debian() {
  local apt=(apt-get -qq -o DPkg::Lock::Timeout=300)
  "${apt[@]}" update
  if [ ! -e /usr/include/infiniband/verbs.h ]; then
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install --no-install-recommends libibverbs-dev \
      >/dev/null
  fi
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  chmod 777 "$scratch"
  cd "$scratch"
  "${apt[@]}" download libamdhip64-dev
  dpkg-deb --extract ./*.deb "$folder/debian"
}

jobs=()
for source in pypi conda debian; do
  from_$source &
  jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
[ $status = 0 ] && echo "$recipe" >"$folder/.installed"
