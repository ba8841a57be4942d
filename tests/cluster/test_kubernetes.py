"""Jobs on a real Kubernetes: run under kubernetes.sh. Controllers have only deploy/rbac.yaml."""

import base64
import codecs
import collections
import contextlib
import errno
import json
import logging
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from kubernetes import client
from pods import IMAGE, Namespace, mount, require_the_rig, template
from websockets.sync.server import serve

import obedience
from roost._common.options import InputError
from roost._common.tokens import write_token
from roost._run.host_settings import HostSettings
from roost.job import JobError, job_load
from roost.job._hosts import LaunchOptions
from roost.job.kubernetes import ImageSpec, KubernetesJob, job_for
from roost.job.kubernetes._api import Api, Place
from roost.job.kubernetes._forward import Forward
from support import PATIENCE, Command, Job, wait_for

HOSTILE = "a b 'c' \"d\" $(ROOST_POD_IP) $$(HOME) $(touch x) `id` %s {0}\n- e: é$"

CIRCULAR = {"containers": []}
CIRCULAR["containers"].append(CIRCULAR)

PROBE = """
import json, os, psutil, socket, sys
from pathlib import Path
from roost.actor import Actor, endpoint
from roost.job import job_load
from roost.job.kubernetes import KubernetesJob

class Probe(Actor):
    @endpoint
    async def echo(self, data):
        return data

    @endpoint
    async def ask(self, other):
        return await other.echo.call_one("hello")

    @endpoint
    async def look(self):
        token = os.stat("/run/roost/token")
        return {
            "text": os.environ.get("TEXT"),
            "uid": os.getuid(),
            "token": [token.st_uid, token.st_mode & 0o777],
            "secrets": [p for p in ("/run/roost-secret", "/var/run/secrets") if Path(p).exists()],
        }

job = KubernetesJob(timeout=120)
job.add_mesh("workers", 2, **json.loads(sys.argv[1]))
probes = job.state().workers.spawn_procs().spawn("probe", Probe)
first, second = probes.slice(hosts=0), probes.slice(hosts=1)
data = os.urandom(24 << 20)
assert first.echo.call_one(data).get() == data
if os.environ.get("BREAK_TUNNELS"):
    tunnels = [c.fd for c in psutil.Process().net_connections() if c.status == "ESTABLISHED"]
    assert len(tunnels) >= 2
    for descriptor in tunnels:
        with socket.socket(fileno=os.dup(descriptor)) as tunnel:
            tunnel.shutdown(socket.SHUT_RDWR)
assert first.ask.call_one(second).get() == "hello"
hosts = job_load()._await_hosts()
print(json.dumps({"seen": second.look.call_one().get(), "hosts": [vars(host) for host in hosts]}))
if sys.argv[2:]:
    job.kill()
"""


def poll(condition, what):
    """Like `wait_for`, but sparing of the API server."""
    return wait_for(lambda: condition() or time.sleep(0.2), what)


@pytest.fixture(scope="module", autouse=True)
def _never_a_real_cluster():
    require_the_rig()


@pytest.fixture
def space(tmp_path):
    return Namespace(tmp_path)


def probe(folder, space, mesh, *arguments, **env):
    env = {**space.env, **env}
    with Command(folder, "-c", PROBE, json.dumps(mesh), *arguments, env=env) as program:
        return json.loads(program.finish().stdout), program


def test_a_controller_outside_launches_reuses_and_kills_ipv6_pods(tmp_path):
    space = Namespace(tmp_path, "ipv6")
    mesh = {"pod_template": template(), "env": {"TEXT": HOSTILE}, "annotations": {"a": HOSTILE}}
    first, program = probe(tmp_path, space, mesh)
    assert first["seen"] == {"text": HOSTILE, "uid": 1000, "token": [1000, 0o600], "secrets": []}
    pods = space.get("pods")
    assert [host["address"] for host in first["hosts"]] == [
        f"tcp://[{pod['status']['podIP']}]:26600" for pod in pods
    ]
    assert all(host["via"].startswith("ipc://") for host in first["hosts"])
    assert [pod["metadata"]["annotations"]["a"] for pod in pods] == [HOSTILE] * 2

    [secret] = space.get("secrets")
    cache = tmp_path / ".roost/job_state.pkl"
    elsewhere = [
        space.kubectl("get", "jobs,pods,events", "-o", "json"),
        space.kubectl("logs", "--all-containers", "-l", "roost/job"),
        cache.read_text(errors="replace"),
        job_load(cache).describe(),
        program.stdout + program.stderr,
    ]
    for spelling in (secret["data"]["token"], base64.b64decode(secret["data"]["token"]).decode()):
        assert not any(spelling in text for text in elsewhere)

    second, _ = probe(tmp_path, space, mesh, "kill", BREAK_TUNNELS="1")
    assert [host["name"] for host in second["hosts"]] == [pod["metadata"]["name"] for pod in pods]
    assert space.leftovers() == []
    job_load(cache).kill()  # A second time does no harm.


def test_a_controller_in_a_pod_dials_the_hosts_itself(space):
    pod = template(
        args=["-c", PROBE, json.dumps({"pod_template": template()}), "kill"],
        # The rig has no Services, so the API server is named by its own address.
        env=[
            {"name": "KUBERNETES_SERVICE_HOST", "value": "10.77.0.1"},
            {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"},
        ],
    )
    spec = {**pod["spec"], "serviceAccountName": "roost-controller", "restartPolicy": "Never"}
    space.create("Pod", "controller", spec=spec)

    def phase():
        return space.kubectl("get", "pod/controller", "-o", "jsonpath={.status.phase}")

    poll(lambda: phase() in ("Succeeded", "Failed"), "the controller ended")
    log = space.kubectl("logs", "controller")
    assert phase() == "Succeeded", log
    assert [host["via"] for host in json.loads(log.splitlines()[-1])["hosts"]] == [None, None]
    assert space.leftovers() == []


def test_the_users_own_pods_are_found_by_label_and_left_alone(tmp_path, space):
    write_token(tmp_path / "token")
    space.kubectl("create", "secret", "generic", "mine", f"--from-file={tmp_path / 'token'}")
    host = ["-m", "roost", "host", "--token-file", "/run/roost/token", "--advertise", "$(IP)"]
    own_ip = {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    pod = mount(template(args=host, env=[own_ip]), {"secret": {"secretName": "mine"}}, "/run/roost")
    for name, rank in (("a", "1"), ("b", "0")):
        space.create("Pod", name, {"app": "mine", "rank": rank}, spec=pod["spec"])
    mesh = {"label_selector": "app=mine", "pod_rank_label": "rank"}
    found, _ = probe(tmp_path, space, mesh, "kill", ROOST_TOKEN_FILE=str(tmp_path / "token"))
    assert [host["name"] for host in found["hosts"]] == ["b", "a"]
    assert not any("deletionTimestamp" in pod["metadata"] for pod in space.get("pods"))
    with pytest.raises(JobError, match=r"the pod a has no number in its label apps\.kubernetes"):
        space.job(label_selector="app=mine").state(None)
    space.kubectl("delete", "pods", "--all", "--wait=false")


def test_a_launch_waits_for_a_quota_an_image_and_a_secret(space):
    def wait_for_reason(text):
        poll(lambda: re.search(text, job._list_hosts().reason), text)

    over_quota(space)
    image = f"localhost/{space.name}:1"
    job = space.job(pod_template=template(image=image, envFrom=[{"secretRef": {"name": "late"}}]))
    job.apply()
    wait_for_reason("exceeded quota")
    space.kubectl("delete", "quota", "small")
    wait_for_reason("ErrImagePull|ImagePullBackOff")
    subprocess.run(["ctr", "-n", "k8s.io", "images", "tag", IMAGE, image], check=True)
    wait_for_reason('CreateContainerConfigError: secret "late" not found')
    space.kubectl("create", "secret", "generic", "late")
    assert job.state(None).hosts.sizes == {"hosts": 1}
    job.kill()


def test_a_launch_outlasts_a_busy_server_and_lost_answers(tmp_path, space, monkeypatch, capsys):
    usual, seen = client.rest.RESTClientObject.request, collections.Counter()

    def request(self, method, url, **options):
        seen[self, method, url] += 1
        if (count := seen[self, method, url]) == 1 or is_swamped:
            raise client.ApiException(429, "Too many requests")
        answer = usual(self, method, url, **options)
        if (method, count) == ("POST", 2):
            raise ConnectionResetError
        return answer

    monkeypatch.setattr(client.rest.RESTClientObject, "request", request)
    is_swamped, jobs = False, [space.job(), space.job()]
    for job in jobs:  # The second finds the first in the cache.
        assert job.state(tmp_path / "cache").hosts.sizes == {"hosts": 1}
    assert len(space.get("jobs")) == 1
    assert re.search("trying again for up to .* Too many requests", capsys.readouterr().err)

    is_swamped = True
    with pytest.raises(JobError, match=r"after 0\.1 s, .*Too many requests"):
        space.job(timeout=0.1).apply()
    is_swamped = False
    jobs[0].kill()
    assert space.leftovers() == []


@pytest.mark.usefixtures("failures")  # Starts them, to use the time that this spends waiting.
def test_hosts_are_replaced_and_the_job_goes_away_with_the_last(space, monkeypatch):
    monkeypatch.setattr("roost.job.kubernetes._manifests.LINGER_SECONDS", 1)
    job = space.job(3)
    job._launch_options = LaunchOptions(once=True)
    job.apply()
    deleted, ended, failing = job._await_hosts()

    def successor(rank, old):
        def find():
            host = job._list_hosts().hosts[rank]
            return host is not None and host.address != old.address and host

        return poll(find, f"rank {rank} had a new pod")

    space.kubectl("delete", "pod", deleted.name, "--wait=false")  # Kubernetes alone sees to this.
    space.signal_host(ended.name, "TERM")
    poll(lambda: space.get("jobs")[0]["status"].get("completedIndexes") == "1", "it exited with 0")
    job._replace(ended, avoid=False)
    second = successor(1, ended)

    job._replace(failing, avoid=True)
    poll(
        lambda: "didn't match Pod's node affinity" in job._list_hosts().reason,
        "it avoided the node",
    )
    first = successor(0, deleted)
    poll(lambda: job._list_hosts().hosts == [first, second, None], "the old pod had ended")
    poll(lambda: space.get("jobs")[0]["status"].get("failedIndexes") == "2", "it was given up")

    space.kubectl("delete", "jobs", "-l", "roost/rank=2")
    for host in (first, second):
        space.signal_host(host.name, "TERM")
    poll(lambda: not space.leftovers(), "all was gone")
    with pytest.raises(JobError, match="has ended"):
        job._list_hosts()
    assert not job._renew()


def test_a_leaving_pod_is_listed_until_it_ends_and_pods_come_back(space):
    waits = ["/box/busybox", "sh", "-c", "until [ -e /tmp/go ]; do /box/busybox sleep 0.1; done"]
    pod = template(lifecycle={"preStop": {"exec": {"command": waits}}})
    job = space.job(pod_template=pod)
    job.apply()
    [old] = job._await_hosts()
    space.kubectl("delete", "pod", old.name, "--wait=false")
    assert job._list_hosts().hosts == [old]
    assert job._renew()
    assert job._renew()
    poll(lambda: job._list_hosts().hosts != [old], "its successor was up")
    [new] = job._list_hosts().hosts
    assert new.address != old.address
    assert sorted(p["metadata"]["name"] for p in space.get("pods")) == sorted([old.name, new.name])
    with contextlib.suppress(AssertionError):
        space.kubectl("exec", old.name, "-c", "main", "--", "/box/busybox", "touch", "/tmp/go")

    # A later controller that is locked out must not take that for the end of the job.
    config = space.kubeconfig.read_text()
    for text, problem in ((config.replace('"token": "', '"token": "x'), "refused"), ("", "log in")):
        space.kubeconfig.write_text(text)
        with pytest.raises(ConnectionError, match=problem):
            pickle.loads(job.dumps())._list_hosts()
    space.kubeconfig.write_text(config)
    pickle.loads(job.dumps()).kill()
    assert space.leftovers() == []


def without_verb(space, rule):
    change = [{"op": "replace", "path": f"/rules/{rule}/verbs", "value": ["watch"]}]
    space.kubectl("patch", "role/roost-controller", "--type=json", "-p", json.dumps(change))
    return space.job()


def over_quota(space):
    space.kubectl("create", "quota", "small", "--hard=pods=0")
    poll(lambda: space.get("quota")[0].get("status"), "the quota counted")
    return space.job()


def of_another_version(space):
    older = "import roost._core; roost._core.VERSION = '0.0.1'"
    space.create("ConfigMap", "older", data={"sitecustomize.py": older})
    pod = template(env=[{"name": "PYTHONPATH", "value": "/older"}])
    return space.job(pod_template=mount(pod, {"configMap": {"name": "older"}}, "/older"))


FAILURES = {
    r"the host roost-\w+-hosts-0-\w+ has Roost 0\.0\.1": of_another_version,
    "exited with 1 .*No module named roost": lambda space: space.job(
        pod_template=template(command=[str(Path(sys.base_prefix, "bin/python3"))])
    ),
    "StartError.*python3.*executable file not found": lambda space: space.job(
        image_spec=ImageSpec(IMAGE)
    ),
    "(ErrImagePull|ImagePullBackOff).*localhost/absent:1": lambda space: space.job(
        image_spec=ImageSpec("localhost/absent:1")
    ),
    "after 15 s, 0 of .*Unschedulable: .*Insufficient amd.com/gpu": lambda space: space.job(
        timeout=15, image_spec=ImageSpec(IMAGE, {"amd.com/gpu": 8})
    ),
    "exceeded quota: small": over_quota,
    'cannot create resource "jobs".*deploy/rbac.yaml': lambda space: without_verb(space, 0),
    'cannot get resource "pods/portforward"': lambda space: without_verb(space, 4),
    r'unknown field "spec\.template\.spec\.containers\[0\]\.imagee"': lambda space: space.job(
        pod_template=template(imagee="x")
    ),
    r"is invalid: .*labels: Invalid value: \"\$\(id\)\"": lambda space: space.job(
        pod_template=template(), labels={"a": "$(id)"}
    ),
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """They mostly wait for Kubernetes, so they run side by side."""
    folder = tmp_path_factory.mktemp("failures")

    def launch(make_job):
        space = Namespace(folder)
        with pytest.raises(JobError) as raised:
            make_job(space).state(None)
        return str(raised.value), space.leftovers()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(FAILURES)) as pool:
        patch.setattr("roost.job.kubernetes._diagnosis.HELD_UP_SECONDS", 0)
        patch.setattr("roost.job.kubernetes._diagnosis.CRASHES", 2)
        yield {reason: pool.submit(launch, make_job) for reason, make_job in FAILURES.items()}


@pytest.mark.parametrize("reason", FAILURES)
def test_a_job_that_cannot_start_says_why_and_leaves_nothing(failures, reason):
    message, leftovers = failures[reason].result()
    assert re.search(reason, message, re.DOTALL), message
    assert leftovers == []


def test_training_outlives_the_deleted_pod_of_the_lighthouse(tmp_path, space):
    # The pods see this one folder, for the script's orders and hashes, and not the run folder.
    mailbox = tmp_path / "mailbox"
    (mailbox / "orders").mkdir(parents=True)
    for folder in (mailbox, mailbox / "orders"):
        folder.chmod(0o777)
    # Slower steps, since all that are made while a pod starts have to be recomputed.
    pod = template(env=[{"name": "PAUSE", "value": "0.03"}])
    mount(pod, {"hostPath": {"path": str(mailbox)}}, "/mailbox")
    (tmp_path / "pod.yaml").write_text(yaml.safe_dump(pod))
    (tmp_path / "project").mkdir()
    script = tmp_path / "project/train.py"
    script.write_text(f"import os\nos.chdir('/mailbox')\n{obedience.SCRIPT.read_text()}")
    flags = ("--on", "kubernetes", "--pod-template", "pod.yaml", "--resource", "memory=1Gi")
    flags += ("--replicas", 2, "--silence-timeout", 60)

    def running():
        pods = space.get("pods", "--field-selector=status.phase=Running")
        return {pod["spec"]["hostname"]: pod for pod in pods}

    with Job(tmp_path, "run", *flags, script, env=space.env) as job:
        job.wait_until_whole(2)
        before = running()
        victim = before[job.events("proc_started", role="lighthouse")[-1]["host"]]
        healed = len(job.events("healed"))
        space.kubectl("delete", "pod", victim["metadata"]["name"], "--wait=false")
        job.wait_for(lambda: job.events("healed")[healed:], "the replacement had healed")
        job.wait_until_whole(2)
        newcomer = running()[job.events("proc_started", role="trainer")[-1]["host"]]
        assert newcomer["status"]["podIP"] not in [p["status"]["podIP"] for p in before.values()]
        (mailbox / "orders/stop").touch()
        job.finish()
    assert job.events("left")
    assert not job.events("resumed")
    assert len(job.events("proc_started", role="lighthouse")) > 1
    job.assert_every_share_once(obedience.SHARES)
    history = obedience.history_in(mailbox)
    assert history == obedience.alone(history)
    assert space.leftovers() == []


# What follows asks nothing of the cluster.


@contextlib.contextmanager
def forwarding_to(folder, handler, proxy=None, **options):
    """Yields a function that dials a pod, through an API server on loopback."""
    with serve(handler, "127.0.0.1", 0, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        config = Path(os.environ["KUBECONFIG"]).read_text().replace("https://10.77.0.1:6443", url)
        (folder / "config").write_text(config)
        api = Api(Place("a", str(folder / "config")))
        api.configuration.proxy = proxy
        forward = Forward(api, "pod", 1)

        def dial():
            caller = socket.socket(socket.AF_UNIX)
            caller.settimeout(PATIENCE)
            caller.connect(forward.address.replace("ipc://@", "\0"))
            return caller

        with contextlib.closing(forward):
            yield dial


def test_a_forward_outlives_a_shortage_of_descriptors(tmp_path, monkeypatch):
    usual = socket.socket.accept

    def fail_once(listener):
        monkeypatch.setattr(socket.socket, "accept", usual)
        raise OSError(errno.EMFILE, "Too many open files")

    def pod(tunnel):
        for message in (b"\0\1\0", b"\1\1\0", b"\0hello"):  # Each channel begins with the port.
            tunnel.send(message)

    with forwarding_to(tmp_path, pod) as dial:
        for _ in range(2):
            with dial() as caller:
                assert caller.makefile("rb").read() == b"hello"
            monkeypatch.setattr(socket.socket, "accept", fail_once)


def test_a_forward_stops_reading_while_the_pod_does(tmp_path):
    done = threading.Event()
    with forwarding_to(tmp_path, lambda _: done.wait(), close_timeout=0) as dial, dial() as caller:
        caller.settimeout(3)
        with pytest.raises(TimeoutError):
            list(map(caller.sendall, [bytes(1 << 20)] * 256))
        done.set()


def test_a_forward_goes_through_the_clients_proxy(tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.settimeout(PATIENCE)
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        with forwarding_to(tmp_path, print, url) as dial, dial(), proxy.accept()[0] as connection:
            assert connection.makefile("rb").readline().startswith(b"CONNECT 127.0.0.1:")


def test_a_forward_keeps_the_credentials_out_of_the_programs_log(tmp_path, caplog):
    def look(connection, request):
        credentials.append(request.headers["authorization"])

    credentials, quiet = [], logging.Logger("server", logging.WARNING)
    caplog.set_level(logging.DEBUG)
    with (
        forwarding_to(tmp_path, print, process_request=look, logger=quiet) as dial,
        dial() as caller,
    ):
        assert caller.recv(1) == b""
    assert credentials[0] not in caplog.text


def test_a_forward_follows_no_redirect(tmp_path):
    def redirect(connection, request):
        paths.append(request.path)
        response = connection.respond(307, "")
        response.headers["Location"] = "/elsewhere"
        return response

    paths = []
    with forwarding_to(tmp_path, print, process_request=redirect) as dial, dial() as caller:
        assert caller.recv(1) == b""
    assert paths == ["/api/v1/namespaces/a/pods/pod/portforward?ports=1"]


def described(folder, **flags):
    job = job_for(HostSettings(on="kubernetes", **flags), 3, folder / "run")
    return list(yaml.safe_load_all(job.describe()))


def test_a_dry_run_prints_the_objects(tmp_path):
    flags = ("--on", "kubernetes", "--image", "r:1", "--resource", "nvidia.com/gpu=8", "--dry-run")
    env = {"KUBECONFIG": str(tmp_path / "none")}
    with Job(tmp_path, "run", *flags, "--replicas", 3, obedience.SCRIPT, env=env) as job:
        secret, batch = yaml.safe_load_all(job.finish().stdout)
    assert secret["stringData"] == {"token": "(hidden)"}
    assert (batch["spec"]["completionMode"], batch["spec"]["completions"]) == ("Indexed", 3)
    [host] = batch["spec"]["template"]["spec"]["containers"]
    assert (host["image"], host["resources"]["limits"]) == ("r:1", {"nvidia.com/gpu": "8"})
    assert not job.out.exists()


def test_every_form_of_a_template_reads_alike(tmp_path):
    main = {"name": "main", "image": "r:1", "env": [{"name": "A", "value": HOSTILE}]}
    spec = {"containers": [main, {"name": "side", "image": "s:1"}], "nodeName": "n"}
    text = yaml.safe_dump({"spec": spec}, allow_unicode=True)
    files = [
        text.encode(),
        codecs.BOM_UTF8 + f"---\n{text}---\n".replace("\n", "\r\n").encode(),
        text.encode("utf-16"),
        json.dumps(spec, indent="\t").encode(),
        yaml.safe_dump({"kind": "Pod", "metadata": {"name": "x"}, "spec": spec}).encode(),
        yaml.safe_dump({"kind": "PodTemplate", "template": {"spec": spec}}).encode(),
    ]
    pods = []
    for content in files:
        (tmp_path / "pod").write_bytes(content)
        pods.append(described(tmp_path, pod_template=str(tmp_path / "pod"))[1]["spec"]["template"])
    containers = [
        client.V1Container(
            name="main", image="r:1", env=[client.V1EnvVar(name="A", value=HOSTILE)]
        ),
        client.V1Container(name="side", image="s:1"),
    ]
    typed = client.V1PodTemplateSpec(spec=client.V1PodSpec(containers=containers, node_name="n"))
    job = KubernetesJob()
    job.add_mesh("hosts", 3, pod_template=typed)
    pods.append(list(yaml.safe_load_all(job.describe()))[1]["spec"]["template"])
    assert pods == [pods[0]] * len(pods)
    assert pods[0]["spec"]["containers"][0]["env"][0]["value"] == HOSTILE
    assert pods[0]["spec"]["initContainers"][0] == {
        **spec["containers"][1],
        "restartPolicy": "Always",
    }


@pytest.mark.parametrize(
    ("flags", "text", "problem"),
    [
        ({}, None, "needs --image or --pod-template"),
        ({"image": "r", "resource": ("gpu",)}, None, "NAME=AMOUNT"),
        ({"image": "r", "resource": ("memory=4 GB",)}, None, "an amount like"),
        ({"image": "r", "namespace": "../x"}, None, "a namespace has"),
        ({"pod_template": "/absent.yaml"}, None, "cannot read"),
        ({}, "", "must hold one pod"),
        ({}, "a: 1\n b: [", "line 2, is not a pod template in YAML"),
        ({}, "kind: Deployment\nspec: {template: {}}", "no spec.containers"),
        ({}, "containers: [{name: a}]", "need an image"),
        ({}, "containers: [{image: a, env: {A: b}}]", r"containers\[0\]\.env must be a list"),
        ({}, "containers: [{image: a, command: [sleep, inf]}]", "let it name a Python"),
        ({}, "&a {containers: [*a]}", "aliases stand for too much"),
        ({}, "containers: [{image: a, image: b}]", "gives 'image' twice"),
        ({}, '{"containers": [], "containers": []}', "gives 'containers' twice"),
        pytest.param({}, "#" * (2 << 20), "too large", id="large"),
    ],
)
def test_bad_flags_and_files_are_refused(tmp_path, flags, text, problem):
    if text is not None:
        (tmp_path / "pod").write_text(text)
        flags = {"pod_template": str(tmp_path / "pod")}
    with pytest.raises(InputError, match=problem):
        described(tmp_path, **flags)


@pytest.mark.parametrize(
    ("name", "options", "problem"),
    [
        ("my_mesh", {}, "lowercase"),
        ("a", {"image_spec": ImageSpec("r"), "pod_template": template()}, "either"),
        ("a", {"image_spec": ImageSpec("r"), "label_selector": "a=b"}, "run yourself"),
        ("a", {"labels": {"a": "b"}}, "need image_spec"),
        ("a", {"pod_template": CIRCULAR}, "contains itself"),
        ("a", {"port": 0}, "not a port"),
    ],
)
def test_a_bad_mesh_is_refused(name, options, problem):
    with pytest.raises(ValueError, match=problem):
        KubernetesJob().add_mesh(name, 1, **options)


def test_a_cluster_that_is_out_of_reach_is_named(tmp_path):
    def launch():
        job = KubernetesJob(kubeconfig=tmp_path / "config")
        job.add_mesh("hosts", 1, image_spec=ImageSpec(IMAGE))
        job.apply()

    with pytest.raises(JobError, match="there is no kubeconfig"):
        launch()
    (tmp_path / "config").write_text("token: 'hush")
    with pytest.raises(JobError, match=r"cannot log in(?!(?s:.*)hush)"):
        launch()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = f"127.0.0.1:{deaf.getsockname()[1]}"
        config = Path(os.environ["KUBECONFIG"]).read_text().replace("10.77.0.1:6443", server)
        (tmp_path / "config").write_text(config)
        with pytest.raises(JobError, match=f"cannot reach Kubernetes at https://{server}"):
            launch()


def test_without_the_client_the_error_names_its_package(tmp_path):
    program = (
        "import sys; sys.modules['kubernetes'] = sys.modules['yaml'] = None\n"
        "from roost.job.kubernetes import ImageSpec, KubernetesJob\n"
        "job = KubernetesJob(); job.add_mesh('a', 1, image_spec=ImageSpec('r')); job.apply()"
    )
    with Command(tmp_path, "-c", program) as command:
        assert "pip install 'kubernetes>=30'" in command.finish(1).stderr.splitlines()[-1]
