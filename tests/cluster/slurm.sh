#!/bin/bash
# Runs a command on the login node of a real SLURM cluster: tests/cluster/slurm.sh COMMAND...
#
# The nodes, n1 to n5 or $RIG_NODES, each have their own hostname, network and /dev/shm, and two GPUs
# in name only. They share the files and process ids of the login node, except for $UNSHARED_FOLDER.
# A job in the partition "urgent" pre-empts others. Needs root, and install-slurm.sh.
# All of it lives in private namespaces, so it ends with the command.
set -euo pipefail

if [ -z "${SLURM_RIG:-}" ]; then
  : "${1:?usage: slurm.sh COMMAND...}"
  SLURM_RIG=$(mktemp -d)
  export SLURM_RIG
  trap 'rm -rf "$SLURM_RIG"' EXIT
  timeout --foreground --signal KILL "${RIG_SECONDS:-1200}" \
    unshare --net --mount --uts --ipc --pid --fork --mount-proc --kill-child bash "$0" "$@"
  exit
fi

rig=$SLURM_RIG
mapfile -t nodes < <(seq "${RIG_NODES:-5}")
export SLURM_CONF=$rig/slurm.conf UNSHARED_FOLDER=$rig/unshared PATH=$PATH:/usr/sbin
unset SLURM_JOB_ID
mkdir "$rig/state" "$UNSHARED_FOLDER"

mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
printf '127.0.0.1 localhost\n10.77.0.254 login\n' >"$rig/hosts"
for n in "${nodes[@]}"; do echo "10.77.0.$n n$n"; done >>"$rig/hosts"
echo 'nameserver 127.0.0.1' >"$rig/resolv.conf"
mount --bind "$rig/hosts" /etc/hosts
mount --bind "$rig/resolv.conf" /etc/resolv.conf
hostname login
ip link set lo up
ip link add switch type bridge
ip address add 10.77.0.254/24 dev switch
ip link set switch up

# A requeued job waits for cred_expire seconds, which is 120 by default.
cat >"$SLURM_CONF" <<CONF
ClusterName=rig
SlurmctldHost=login
SlurmUser=root
AuthType=auth/munge
AuthInfo=cred_expire=5
StateSaveLocation=$rig/state
SlurmdSpoolDir=$rig/spool-%n
SlurmctldPidFile=$rig/slurmctld.pid
SlurmdPidFile=$rig/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=0
KillWait=20
GresTypes=gpu
NodeName=n[1-${#nodes[@]}] CPUs=4 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
CONF
mknod "$rig/gpu0" c 1 3
mknod "$rig/gpu1" c 1 5
echo "Name=gpu File=$rig/gpu[0-1]" >"$rig/gres.conf"

await() {
  for _ in $(seq 600); do
    "$@" >/dev/null 2>&1 && return
    sleep 0.1
  done
  echo "slurm.sh: gave up waiting for: $*" >&2
  tail "$rig"/*.log >&2
  return 1
}

all_idle() { [ "$(sinfo --noheader --partition main --format '%t %D')" = "idle ${#nodes[@]}" ]; }

mkdir /run/munge
(umask 077 && head -c 128 /dev/urandom >/run/munge/key)
munged --foreground --force --key-file /run/munge/key --pid-file /run/munge/pid \
  --seed-file /run/munge/seed >"$rig/munged.log" 2>&1 &
await munge --no-input
slurmctld -D >"$rig/slurmctld.log" 2>&1 &

for n in "${nodes[@]}"; do
  ip netns add "n$n"
  ip link add "to-n$n" type veth peer name eth0 netns "n$n"
  ip link set "to-n$n" master switch up
  ip -n "n$n" address add "10.77.0.$n/24" dev eth0
  ip -n "n$n" link set eth0 up
  ip -n "n$n" link set lo up
  mkdir "$rig/spool-n$n"
  nsenter --net="/run/netns/n$n" unshare --uts --ipc --mount sh -ec '
    hostname "$1"
    mount -t tmpfs tmpfs /dev/shm
    mount -t tmpfs tmpfs "$UNSHARED_FOLDER"
    exec slurmd -D -N "$1"' sh "n$n" >"$rig/slurmd-n$n.log" 2>&1 &
done
await all_idle

"$@"
