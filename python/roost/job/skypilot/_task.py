"""The text of a SkyPilot task: what the user gave, and the scripts that run on its nodes."""

from __future__ import annotations

import copy
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from roost._common.options import InputError
from roost.job._yaml import read_yaml
from roost.job.skypilot._wheel import training_requirements, wheel_name

Task = dict[str, Any]

ADDRESS_PREFIX = "roost-host-at:"

_HOST_STARTS = 5
_FIELD_TYPES = {"resources": dict, "setup": str, "envs": dict, "file_mounts": dict}


def node_folder(cluster: str) -> str:
    """Serves scripts and mounts alike, since a cluster's name has nothing that a shell reads."""
    return f"~/.roost/{cluster}"


def setup_script(cluster: str, python: str, users_setup: str) -> str:
    """Procs exchange pickled code, so the nodes need this minor version of Python."""
    version = "{}.{}".format(*sys.version_info)
    return f"""\
roost_folder={node_folder(cluster)}
roost_python={_program(python)}
PATH=$PATH:~/.local/bin  # SkyPilot keeps uv there.
if [[ $("$roost_python" -V 2>&1) != "Python {version}."* ]]; then
  uv venv --seed --python {version} "$roost_folder/venv" || exit
  . "$roost_folder/venv/bin/activate"
  roost_python=python
fi

{users_setup}

roost_status=$?
[ $roost_status = 0 ] || exit $roost_status
set -e
roost_python=$("$roost_python" -c 'import sys; print(sys.executable)')
cd "$roost_folder"
echo "$roost_python" >python
has() {{ "$roost_python" -c "import $1" 2>/dev/null; }}
install=(uv pip install --python "$roost_python")
if has pip; then install=("$roost_python" -m pip install); fi
wanted=()
for package in {shlex.join(training_requirements())}; do
  "$roost_python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' \\
    "${{package%==*}}" || wanted+=("$package")
done
wheel=./{wheel_name()}
"$roost_python" -m zipfile -e "$wheel" unpacked
if (cd unpacked/roost && "$roost_python" -c 'import _core'); then
  if has roost; then "${{install[@]}}" --force-reinstall --no-deps "$wheel"; fi
  wanted+=("$wheel")
elif ! has roost._core; then
  echo "roost: the controller's build of Roost does not load here. It needs Python {version}," \\
    "the same kind of CPU and a system that is no older. Choose such an image," \\
    "or build Roost from its source in the setup commands: PyPI's roost is another project."
  exit 1
fi
[ ${{#wanted[@]}} = 0 ] || "${{install[@]}}" "${{wanted[@]}}"
"""


def run_script(
    cluster: str, python: str | None, host_flags: Sequence[str], port: int, idle_minutes: int | None
) -> str:
    """`python` is None for the one that `setup_script` has installed into.

    With `idle_minutes` the host ends once no controller has been connected for so long.
    """
    program = '$(cat "$folder/python")' if python is None else _program(python)
    idle_check = (
        ""
        if idle_minutes is None
        else f'[ -z "$(find "$here.seen" -mmin +{idle_minutes})" ] || leave; '
    )
    return f"""\
folder={node_folder(cluster)}
python={program}
here=$folder/$(uname -n)
address=$(sed -n "$((SKYPILOT_NODE_RANK + 1))p" <<<"$SKYPILOT_NODE_IPS")
[[ $address != *:* ]] || address=[$address]
chmod 600 "$folder/token"
touch "$here.seen"
host= leaving= listened=
leave() {{ [ -n "$leaving" ] || kill -TERM $host 2>/dev/null; leaving=1; }}
trap leave TERM USR1
for _ in $(seq {_HOST_STARTS}); do
  rm -f "$here.address"
  "$python" {shlex.join(host_flags)} --bind "$address:{port}" \\
    --token-file "$folder/token" --address-file "$here.address" &
  host=$!
  while kill -0 $host 2>/dev/null; do {idle_check}sleep 0.5; done
  wait $host
  status=$?
  [ ! -e "$here.address" ] || listened=1
  [ $status != 0 ] && [ -n "$listened" ] && [ -z "$leaving" ] || break
done
rm -f "$here.address"
# SkyPilot ends all nodes if one fails, which is right only for a host that could not start.
[ -n "$listened" ] || (exit $status)
"""


def report_script(cluster: str) -> str:
    """Prints each second where the node's host listens, if it does, until its input ends."""
    return (
        f"here={node_folder(cluster)}/$(uname -n); "
        'while touch -c "$here.seen"; '
        f'echo "{ADDRESS_PREFIX}$(cat "$here.address" 2>/dev/null)"; '
        "read -t 1; [ $? -gt 128 ]; do :; done"
    )


def _program(path: str) -> str:
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


def read_task(path: Path) -> Task:
    """Checks the fields that Roost adds to. SkyPilot checks the rest, at the launch."""
    task = read_yaml(path, "SkyPilot task")
    if not isinstance(task, dict):
        raise InputError(f"{path} must hold a SkyPilot task, with fields like `resources:`")
    task = {name: value for name, value in task.items() if value is not None}
    for name, kind in _FIELD_TYPES.items():
        if not isinstance(task.get(name, kind()), kind):
            raise InputError(f"{path}: {name} must be {'text' if kind is str else 'a mapping'}")
    for name in ("service", "pool"):
        if name in task:
            raise InputError(f"{path} describes a {name}; give a plain task")
    return {name: value for name, value in task.items() if name not in ("run", "num_nodes")}


def with_values_from_environment(task: Task) -> Task:
    """Fills in variables that the task names without a value, as `sky launch --env NAME` does."""
    task = copy.deepcopy(task)
    for field in ("envs", "secrets"):
        if isinstance(variables := task.get(field), dict):
            for name, value in variables.items():
                variables[name] = os.environ.get(str(name)) if value is None else value
    return task


def without_secrets(task: Task) -> Task:
    task = copy.deepcopy(task)
    if isinstance(task.get("secrets"), dict):
        task["secrets"] = dict.fromkeys(task["secrets"])
    if "SKYPILOT_DOCKER_PASSWORD" in task.get("envs", {}):
        task["envs"]["SKYPILOT_DOCKER_PASSWORD"] = None
    task.get("resources", {}).pop("_docker_login_config", None)
    return task
