#!/bin/bash
# Runs a command in private namespaces with no route out, where machines.py can make machines.
# Whatever the command started ends with it.
# Usage, as root: network.sh COMMAND...
set -euo pipefail
: "${1:?usage: network.sh COMMAND...}"

if [ $$ != 1 ] || [ -z "${ROOST_TEST_NETWORK:-}" ]; then
  ROOST_TEST_NETWORK=1 exec unshare --net --mount --pid --uts --ipc --mount-proc --kill-child \
    bash "$0" "$@"
fi

# Read first, as these files may be links into /run.
resolver=$(realpath -m /etc/resolv.conf)
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mount -t sysfs sysfs /sys
printf '127.0.0.1 localhost\n::1 localhost\n127.0.0.1 controller\n' >/run/hosts
mount --bind /run/hosts /etc/hosts
# Nothing listens there, so a name that is not in /etc/hosts fails at once.
echo 'nameserver 127.0.0.1' >/run/resolv.conf
[ -e "$resolver" ] || install -D /dev/null "$resolver"
mount --bind /run/resolv.conf "$resolver"
hostname controller
ip link set lo up

# No exec: this shell is the namespace's init, and reaps the orphans.
"$@"
exit
