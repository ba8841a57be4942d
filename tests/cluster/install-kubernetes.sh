#!/bin/bash
# Installs what kubernetes.sh needs, on Debian, as root: Debian's packages, and Kubernetes itself
# from conda-forge in build/kubernetes.
set -euo pipefail
prefix=$(dirname "$(realpath "$0")")/../../build/kubernetes
packages=(containerd runc containernetworking-plugins busybox-static iproute2 openssl)

if [ "$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>/dev/null | grep -cx installed)" \
  != ${#packages[@]} ]; then
  # This policy keeps containerd's package from starting its daemon.
  policy=/usr/sbin/policy-rc.d
  if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy && chmod +x $policy
  fi
  apt=(apt-get -qq -o DPkg::Lock::Timeout=300)
  "${apt[@]}" update
  DEBIAN_FRONTEND=noninteractive "${apt[@]}" install --no-install-recommends "${packages[@]}" >/dev/null
fi

if [ ! -e "$prefix/.installed" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "Kubernetes comes from conda-forge: put micromamba on the PATH, and run this again." >&2
    exit 1
  fi
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$(realpath -m "$prefix")" --override-channels \
    --channel conda-forge kubernetes-server=1.34 kubernetes-client=1.34 etcd >/dev/null
  touch "$prefix/.installed"
fi
