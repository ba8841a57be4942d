"""The command with which srun starts hosts."""

from __future__ import annotations

import os
import re

from roost.job._slurm_folder import TROUBLE, JobFolder

# With OOMKillStep, one trainer that runs out of memory would end the hosts of all nodes. This is
# --oom-kill-step=0, in the form that an srun from before 24.11 ignores.
STEP_VARIABLES = {"SLURM_OOM_KILL_STEP": "0"}

# Around each host. Its standard output is for what kept the host from starting.
# SLURM may signal every process of a step, so Roost's notice is one that others ignore: URG.
# scancel cannot end a silent host, which may share its step with the others. Under cgroup v2,
# listpids also gives the step's slurmstepd, which may wait a minute for the other nodes to end.
_SCRIPT = """
folder=$1 job=$2 node=$SLURMD_NODENAME mark=$4
name=$job,${3:-$SLURM_PROCID},$SLURM_STEP_ID,$node
shift 4
if [ ! -d "$folder" ]; then
  echo "$mark $node cannot see $folder; work in a folder that all nodes share"
  exit 1
fi
own_pids() {
  scontrol listpids "$1" "$node" | while read -r pid _; do
    read -r program <"/proc/$pid/comm" && [ "$program" != slurmstepd ] &&
      kill -0 "$pid" && echo "$pid"
  done
} 2>/dev/null
for note in "$folder/silent,$job",*,"$node"; do
  [ -e "$note" ] || continue
  step=${note%,*} tries=0
  step=$SLURM_JOB_ID.${step##*,}
  while pids=$(own_pids "$step"); [ -n "$pids" ]; do
    if ((++tries > 150)); then
      echo "$mark the lost host on $node does not end"
      exit 1
    fi
    kill -KILL $pids 2>/dev/null
    sleep 0.2
  done
  rm -f "$note"
done
trap ': >"$folder/notice,$name"; kill -TERM $host 2>/dev/null' URG TERM USR1
(trap - INT QUIT; exec "$@" --address-file "$folder/up,$name" >&2) &
host=$!
while wait $host; status=$?; kill -0 $host 2>/dev/null; do :; done
mv "$folder/up,$name" "$folder/gone,$name" 2>/dev/null ||
  [ -e "$folder/gone,$name" ] || [ -e "$folder/notice,$name" ] ||
  echo "$mark the host on $node ended with status $status before it was up"
exit $status
"""


def srun(name: str, nodes: int) -> list[str]:
    """One task on each node, with all that the job has there, which no other's end affects."""
    return [
        *("srun", f"--job-name={name}", f"--nodes={nodes}", f"--ntasks={nodes}"),
        *("--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none"),
        *("--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", *_gpus_of_a_node()),
    ]


def wrapper(folder: JobFolder, generation: int, job: int, slot: int | None) -> list[str]:
    """Goes before the host's command, and writes its notes. By default the slot is the task's."""
    place = f"{generation},{job}", "" if slot is None else str(slot)
    return ["bash", "-c", _SCRIPT, "roost-task", str(folder.path), *place, TROUBLE]


def _gpus_of_a_node() -> list[str]:
    """A step inherits --gpus and --gpus-per-task, which do not fit its own shape."""
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    tasks = int(os.environ.get("SLURM_NTASKS", nodes))
    for variable, factor in (("SLURM_GPUS_PER_TASK", tasks), ("SLURM_GPUS", 1)):
        if asked := re.fullmatch(r"(.*:)?(\d+)", os.environ.get(variable, "")):
            return [f"--gpus-per-node={asked[1] or ''}{max(1, int(asked[2]) * factor // nodes)}"]
    return []
