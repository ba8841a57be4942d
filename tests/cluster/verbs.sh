#!/bin/bash
# Runs a command on real libibverbs: tests/cluster/verbs.sh COMMAND...
#
# It runs in an emulated machine without a network, whose kernel has the Soft-RoCE device rxe0 at
# 10.77.0.1. That sees this machine's files, read-only, and has its own /dev/shm, which is TMPDIR.
# The command is root, but is held to the limit on locked memory. Needs install-verbs.sh.
set -euo pipefail
: "${1:?usage: verbs.sh COMMAND...}"
kernel=$(realpath "$(dirname "$0")/../../build/verbs")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

mkdir -p "$scratch/initrd"/{bin,host}
cp /bin/busybox "$scratch/initrd/bin"
cp -r "$kernel/modules" "$scratch/initrd"
{
  printf 'export ROOST_NIC=rxe0 TMPDIR=/dev/shm PATH=%q\n' "$PATH:/usr/sbin"
  echo 'ulimit -l unlimited; ip link set lo up; ip link add wire mtu 9000 type dummy'
  echo 'ip address add 10.77.0.1/24 dev wire; ip link set wire up'
  echo 'rdma link add rxe0 type rxe netdev wire'
  printf 'cd %q && setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock' "$PWD"
  printf ' %q' "$@"
} >"$scratch/initrd/command"
cat >"$scratch/initrd/init" <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
mount -t tmpfs shm /host/dev/shm
chroot /host /bin/bash -ec "$(cat /command)"
echo "status of the command: $?"
poweroff -f
END
chmod +x "$scratch/initrd/init"
(cd "$scratch/initrd" && find . | cpio --create --format newc --quiet) >"$scratch/initrd.cpio"

timeout 600 unshare --net qemu-system-x86_64 -accel tcg,thread=multi -cpu max -smp 2 -m 2048 \
  -nodefaults -nic none -display none -serial stdio -no-reboot \
  -kernel "$kernel/vmlinuz" -initrd "$scratch/initrd.cpio" \
  -append 'console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off' \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  </dev/null | tr -d '\r' | tee "$scratch/console"
grep -aq 'status of the command: 0$' "$scratch/console"
