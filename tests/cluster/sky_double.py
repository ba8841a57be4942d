"""Runs a script in SkyPilot's Python, with `cloud.Cloud` in place of SkyPilot's server.

The task is parsed, checked and serialised by SkyPilot, each call must fit the signature of the real
function, the answers have SkyPilot's types, and its command line writes the ssh configuration.

Usage: python sky_double.py SOCKET SCRIPT
"""

import inspect
import runpy
import sys
import uuid
from multiprocessing.connection import Client
from pathlib import Path

import sky
from sky.backends import CloudVmRayResourceHandle
from sky.backends.task_codegen import TaskCodeGen
from sky.client import sdk
from sky.schemas.api.responses import StatusResponse
from sky.server.requests.payloads import RequestPayload
from sky.skylet.log_lib import make_task_bash_script
from sky.utils import dag_utils

SOCKET, SCRIPT = sys.argv[1:]
answers = {}


def cloud(method, *arguments):
    with Client(SOCKET) as connection:
        connection.send((method, arguments))
        error, value = connection.recv()
    if error is not None:
        raise getattr(sky.exceptions, error)(value)
    return value


def later(function):
    request = str(uuid.uuid4())
    answers[request] = function
    return request


def replaces(double):
    name = double.__name__
    signature = inspect.signature(getattr(sdk, name))

    def checked(*args, **kwargs):
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return double(**call.arguments)

    for module in (sky, sdk):
        if hasattr(module, name):
            setattr(module, name, checked)


@replaces
def launch(task, cluster_name, **_):
    task.validate()
    sent = dag_utils.dump_dag_to_yaml_str(dag_utils.convert_entrypoint_to_dag(task))
    (task,) = dag_utils.load_chain_dag_from_yaml_str(sent).tasks
    (resources,) = task.resources
    variables = sky.task.get_plaintext_envs_and_secrets(task.envs_and_secrets)
    order = {
        "name": cluster_name,
        "sent": sent,
        "nodes": task.num_nodes,
        "resources": resources.to_yaml_config(),
        "mounts": {**task.file_mounts, **({"~/sky_workdir": task.workdir} if task.workdir else {})},
        "setup": task.setup and make_task_bash_script(task.setup, variables),
        "run": make_task_bash_script(TaskCodeGen.build_task_bash_script(task.run), variables),
    }
    return cloud("launch", order)


@replaces
def get(request_id):
    return answers.pop(request_id)() if request_id in answers else cloud("launched", request_id)


@replaces
def stream_and_get(request_id, **_):
    return sdk.get(request_id)


@replaces
def api_status(request_ids, **_):
    return [
        RequestPayload.model_construct(name="sky.launch", **request)
        for request in cloud("requests", request_ids)
    ]


@replaces
def api_cancel(request_ids, **_):
    return later(lambda: cloud("cancel_requests", request_ids))


@replaces
def status(cluster_names, **_):
    return later(lambda: [record_of(found) for found in cloud("status", cluster_names)])


def record_of(cluster):
    name, addresses = cluster["name"], cluster["addresses"]
    handle = CloudVmRayResourceHandle(
        cluster_name=name,
        cluster_name_on_cloud=name,
        cluster_yaml=None,
        launched_nodes=len(addresses),
        launched_resources=sky.Resources(),
        stable_internal_external_ips=[(address, address) for address in addresses],
        stable_ssh_ports=[22] * len(addresses),
    )
    return StatusResponse(
        **dict.fromkeys(["user_hash", "user_name", "workspace", "resources_str"], "default"),
        name=name,
        cluster_hash=cluster["hash"],
        handle=handle,
        nodes=len(addresses),
        credentials={"ssh_user": "root", "ssh_private_key_content": cluster["key"]},
        status=sky.ClusterStatus.UP,
        launched_at=0,
        autostop=-1,
        to_down=False,
        cluster_ever_up=True,
        is_managed=False,
    )


@replaces
def job_status(cluster_name, job_ids):
    return later(lambda: {job_ids[0]: sky.JobStatus(cloud("job_status", cluster_name))})


@replaces
def tail_logs(cluster_name, follow, tail, output_stream, **_):
    assert not follow
    output_stream.writelines(cloud("logs", cluster_name).splitlines(keepends=True)[-tail:])


@replaces
def down(cluster_name, **_):
    return later(lambda: cloud("down", cluster_name))


# `sky status` asks these as well.
@replaces
def workspaces():
    return later(lambda: {"default": {}})


@replaces
def get_user_workspace(**_):
    return {}


@replaces
def enabled_clouds(**_):
    return later(list)


sys.path[0] = str(Path(SCRIPT).resolve().parent)
runpy.run_path(SCRIPT, run_name="__main__")
