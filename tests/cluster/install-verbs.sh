#!/bin/bash
# Installs what verbs.sh needs, on Debian for x86-64, as root. A kernel is unpacked in build/verbs.
set -euo pipefail
folder=$(realpath -m "$(dirname "$0")/../../build/verbs")
packages=(qemu-system-x86 busybox-static kmod cpio iproute2 ibverbs-providers libibverbs-dev)
apt=(apt-get -qq -o DPkg::Lock::Timeout=300)

installed=$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>/dev/null | grep -cx installed || true)
[ "$installed" = ${#packages[@]} ] && [ -e "$folder/vmlinuz" ] && exit
"${apt[@]}" update
DEBIAN_FRONTEND=noninteractive "${apt[@]}" install --no-install-recommends "${packages[@]}" >/dev/null

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 777 "$scratch"
cd "$scratch"
"${apt[@]}" download "$(apt-cache depends linux-image-amd64 | grep -om1 'linux-image-[0-9].*')"
dpkg-deb --extract ./*.deb .
version=$(ls lib/modules)
depmod --basedir . "$version"
rm -rf "$folder"
mkdir -p "$folder/modules"
# Numbered in the order in which they must be loaded.
number=100
for module in $(modprobe --dirname . --set-version "$version" --all --show-depends virtio_pci \
  9pnet_virtio 9p crc32_generic dummy rdma_rxe | awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
  cp "$module" "$folder/modules/$((number++)).ko"
done
cp "boot/vmlinuz-$version" "$folder/vmlinuz"
