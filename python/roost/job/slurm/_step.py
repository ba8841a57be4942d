"""The command with which srun starts hosts."""

from __future__ import annotations

import os
import re

from roost.job.slurm._folder import ERROR_PREFIX, JobFolder

# With OOMKillStep, one trainer that runs out of memory would end the hosts of all nodes. This is
# --oom-kill-step=0, in the form that an srun from before 24.11 ignores.
STEP_VARIABLES = {"SLURM_OOM_KILL_STEP": "0"}

# This runs around each host, and prints to its standard output what kept the host from starting.
# SLURM may signal every process of a step, so Roost's notice is one that others ignore: URG.
# scancel cannot end a silent host, which may share its step with the others. Under cgroup v2,
# listpids also gives the step's slurmstepd, which may wait a minute for the other nodes to end.
_SCRIPT = """
folder=$1 job=$2 node=$SLURMD_NODENAME prefix=$4
name=$job,${3:-$SLURM_PROCID,0},$SLURM_STEP_ID,$node
shift 4
if [ ! -d "$folder" ]; then
  echo "$prefix $node cannot see $folder; work in a folder that all nodes share"
  exit 1
fi
own_pids() {
  scontrol listpids "$1" "$node" | while read -r pid _; do
    read -r program <"/proc/$pid/comm" && [ "$program" != slurmstepd ] &&
      kill -0 "$pid" && echo "$pid"
  done
} 2>/dev/null
for record in "$folder/kill,$job",*,"$node"; do
  [ -e "$record" ] || continue
  step=${record%,*} tries=0
  step=$SLURM_JOB_ID.${step##*,}
  while pids=$(own_pids "$step"); [ -n "$pids" ]; do
    if ((++tries > 150)); then
      echo "$prefix the lost host on $node does not end"
      exit 1
    fi
    kill -KILL $pids 2>/dev/null
    sleep 0.2
  done
  rm -f "$record"
done
trap ': >"$folder/notice,$name"; kill -TERM $host 2>/dev/null' URG TERM USR1
(trap - INT QUIT; exec "$@" --address-file "$folder/up,$name" >&2) &
host=$!
while wait $host; status=$?; kill -0 $host 2>/dev/null; do :; done
mv "$folder/up,$name" "$folder/gone,$name" 2>/dev/null ||
  [ -e "$folder/gone,$name" ] || [ -e "$folder/notice,$name" ] ||
  echo "$prefix the host on $node ended with status $status before it was up"
exit $status
"""


def srun(name: str, nodes: int) -> list[str]:
    """Runs one task on each node, with all that the job has there. Each outlives the others."""
    return [
        *("srun", f"--job-name={name}", f"--nodes={nodes}", f"--ntasks={nodes}"),
        *("--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none"),
        *("--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", *_gpus_of_a_node()),
    ]


def wrapper(folder: JobFolder, restarts: int, job: int, only_host: tuple[int, ...]) -> list[str]:
    """Goes before the host's command, and writes its records.

    `only_host` is a slot and a generation. Without it, each task's rank is its slot.
    """
    fields = f"{restarts},{job}", ",".join(map(str, only_host))
    return ["bash", "-c", _SCRIPT, "roost-task", str(folder.path), *fields, ERROR_PREFIX]


def _gpus_of_a_node() -> list[str]:
    """A step inherits --gpus and --gpus-per-task, which do not fit its own shape."""
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    tasks = int(os.environ.get("SLURM_NTASKS", nodes))
    for variable, factor in (("SLURM_GPUS_PER_TASK", tasks), ("SLURM_GPUS", 1)):
        if asked := re.fullmatch(r"(.*:)?(\d+)", os.environ.get(variable, "")):
            return [f"--gpus-per-node={asked[1] or ''}{max(1, int(asked[2]) * factor // nodes)}"]
    return []
