"""`roost train` from start to finish."""

import hashlib
import ipaddress
import os
import pty
import re
import signal
import socket

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from roost.ft import ShareKey
from roost.train._dataset.encoding import write_tokens
from roost.train._dataset.files import find_data
from roost.train._dataset.tokenizers import load_tokenizer
from roost.train._models.build import materialize, meta_model
from roost.train._models.presets import PRESETS, count_parameters
from roost.train._models.sources import preset_source
from roost.train._training.batches import Batches
from support import Command, Job, kill_at_once, wait_for

SMALL = ("--steps", 200, "--seq-len", 48, "--shares", 4, "--silence-timeout", 60)
ENDLESS = ("--steps", 10**9, "--seq-len", 16, "--checkpoint-every", 0)


def weights(job):
    return (job.out / "model/model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("reference"), "train", *SMALL) as job:
        return job.finish()


def test_a_run_learns_and_reports(reference):
    losses = [step["loss"] for step in reference.events("step")]
    assert losses[0] > 5.4
    assert sum(losses[-10:]) / 10 < 3
    reference.assert_every_share_once(4)
    assert {tuple(step["replicas"]) for step in reference.events("step")} == {(0, 1, 2, 3)}
    assert not reference.events("fault") + reference.events("healed")
    assert (
        reference.events()[0].items() >= {"event": "run_started", "format": 1, "shares": 4}.items()
    )
    roles = sorted(event["role"] for event in reference.events("proc_started"))
    assert roles == ["host", "lighthouse", *["trainer"] * 4]
    contents = sorted(path.name for path in reference.out.iterdir())
    assert contents == ["checkpoints", "events.jsonl", "logs", "model"]

    assert re.search(r"step 200/200  loss [\d.]+  [\d,]+ tokens/s", reference.stdout)
    assert hashlib.sha256(weights(reference)).hexdigest() in reference.stdout
    assert "\x1b" not in reference.stdout
    assert reference.stderr == ""
    last, first = re.search(r"Held-out loss: (\S+), from (\S+)", reference.stdout).groups()
    assert float(last) < 3 < 5.4 < float(first)
    measured = reference.events("metrics", step=7)[0]["values"]
    assert measured.keys() == {"grad_norm", "lr", "tokens", "flops", "memory"}
    assert (measured["tokens"], measured["lr"]) == (8 * 48, pytest.approx(3e-3 * 7 / 20))
    assert len({path.stat().st_mode for path in (reference.out / "model").iterdir()}) == 1


def test_the_weights_do_not_depend_on_kills_from_outside(tmp_path, reference):
    def kill(*pids):
        faults = len(job.events("fault")) + len(pids)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        job.wait_for(lambda: len(job.events("fault")) == faults, "the kills were noticed")

    with Job(tmp_path, "train", *SMALL) as job:
        job.wait_until_whole(4)
        untouched = job.pid(replica=3)
        for victims in ([0], [1, 2]):
            kill(*(job.pid(replica=replica) for replica in victims))
            job.wait_until_whole(4)
        kill(job.pid("lighthouse"))
        job.wait_until_whole(4)
        kill(job.pid("lighthouse"), job.pid(replica=0))
        job.finish()
    assert weights(job) == weights(reference)
    assert job.pid(replica=3) == untouched
    assert sorted(event["replica"] for event in job.events("healed")) == [0, 0, 1, 2]
    assert not job.events("resumed")
    assert "Faults survived: 6." in job.stdout
    job.assert_every_share_once(4)


def test_an_interrupted_run_resumes_on_other_replicas_and_is_verified(tmp_path, reference):
    with Job(tmp_path, "train", *SMALL) as job:
        job.wait_for(lambda: job.events("step", step=20), "step 20")
        job.process.send_signal(signal.SIGINT)
        job.finish(130)
    with Job(tmp_path, "train", *SMALL, "--lr", 0.1) as other:
        assert "holds another run, with --lr 0.003, not 0.1" in other.finish(2).stderr
    with Job(tmp_path, "train", *SMALL, "--replicas", 3, "--eval-every", 30) as job:
        # The replica that saves dies at it, and another does it, unless the kill comes too late.
        job.wait_for(lambda: job.events("step", step=200), "the last step")
        kill_at_once([job.pid(replica=0)])
        assert weights(job.finish()) == weights(reference)
    assert 20 <= job.events("resumed")[0]["step"] < 200
    job.assert_every_share_once(4)
    with Command(tmp_path, "-m", "roost", "verify", job.out) as verify:
        assert "Verified 200 steps and 800 shares" in verify.finish().stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [("--dtype", "bf16"), ("--dtype", "fp16"), ("--sync", "diloco", "--sync-every", 5)],
    ids=["bf16", "fp16", "diloco"],
)
def test_other_types_and_diloco_learn_through_a_kill(tmp_path, flags):
    small = ("--steps", 60, "--seq-len", 16, "--shares", 2, "--silence-timeout", 60, *flags)
    with Job(tmp_path, "train", *small, "--replicas", 2, "--inject", "kill:step=10") as job:
        losses = [step["loss"] for step in job.finish().history()]
    # Under DiLoCo the timing of the kill decides who trains what, and one step's loss is noisy.
    assert sum(losses[-10:]) / 10 < losses[0] - 1
    assert len(job.events("fault")) == 1
    if flags[0] == "--dtype":
        with Job(tmp_path, "train", *small, "--replicas", 1, out="alone") as single:
            assert weights(single.finish()) == weights(job)


def default_batches(folder, **sizes):
    with (folder / "tokens").open("wb") as file:
        corpus = write_tokens(find_data(()).train, "text", load_tokenizer(None), file)
    return Batches(folder / "tokens", corpus.dtype, **sizes, held_out=64)


@pytest.mark.slow
def test_under_diloco_the_last_held_out_loss_is_the_saved_models(tmp_path):
    flags = ("--steps", 20, "--seq-len", 16, "--replicas", 2, "--sync", "diloco")
    flags += ("--sync-every", 10, "--inject", "collective:step=10,replica=0")  # At the last sync.
    with Job(tmp_path, "train", *flags) as job:
        logged = [each["values"].get("eval_loss") for each in job.finish().events("metrics")]
    assert [fault["kind"] for fault in job.events("fault")] == ["collective"]
    [(batch, _)] = default_batches(tmp_path, seq_len=16, share_size=64, seed=0).validation(0, 1)
    loss = AutoModelForCausalLM.from_pretrained(job.out / "model")(batch, labels=batch).loss
    assert list(filter(None, logged)) == [pytest.approx(loss.item(), rel=1e-4)]


def test_the_weights_are_those_of_a_plain_torch_loop(tmp_path):
    flags = ("--steps", 4, "--warmup", 2, "--seq-len", 32, "--seed", 5, "--clip", 0.5)
    with Job(tmp_path, "train", *flags, "--replicas", 3) as job:
        job.finish()

    batches = default_batches(tmp_path, seq_len=32, share_size=16, seed=5)
    torch.manual_seed(5)
    source = preset_source("llama3-tiny", 258, 256, 257)
    materialize(first := meta_model(source), source, torch.device("cpu"))
    model = LlamaForCausalLM(LlamaConfig(**source.origin))
    model.load_state_dict(first.state_dict())
    groups = [
        {"params": [p], "weight_decay": 0.1 if p.dim() == 2 else 0} for p in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for number, factor in enumerate([0.5, 1, 1, 0.1]):
        batch = batches(ShareKey(number, 0, 0))
        loss = model(batch, labels=batch).loss
        assert job.events("step")[number]["loss"] == pytest.approx(loss.item(), rel=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * factor
        optimizer.step()
        optimizer.zero_grad()
    trained = AutoModelForCausalLM.from_pretrained(job.out / "model")
    # Each update moves a weight by up to 3e-3.
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=1e-4)


def test_transformers_loads_the_result(reference):
    model = AutoModelForCausalLM.from_pretrained(reference.out / "model")
    tokenizer = AutoTokenizer.from_pretrained(reference.out / "model")
    text = "def größe(self):\n\t return '日本' \x7f\xad"
    inputs = tokenizer(text, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == list(text.encode())
    assert (tokenizer.eos_token_id, len(tokenizer)) == (model.config.eos_token_id, 258)
    output = model.generate(**inputs, max_new_tokens=4, do_sample=False)
    assert tokenizer.decode(output[0]).startswith(text)


def test_a_hugging_face_folder_is_trained_further_on_given_text(tmp_path, reference):
    (tmp_path / "my notes.txt").write_text("def main(self):\n    return self.name\n" * 50)
    flags = ("--model", reference.out / "model", "--data", "my notes.txt", "--steps", 20)
    with Job(tmp_path, "train", *flags, "--seq-len", 32, "--inject", "kill:step=3") as job:
        losses = [step["loss"] for step in job.finish().events("step")]
    assert losses[-1] < losses[0] < 3.5
    assert AutoTokenizer.from_pretrained(job.out / "model").encode("ab") == [97, 98]


@pytest.mark.parametrize(
    ("name", "parameters"), [("llama3-1b", 1_235_814_400), ("llama3-8b", 8_030_261_248)]
)
def test_the_presets_have_llama_3s_sizes(name, parameters):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**PRESETS[name]))
    assert model.num_parameters() == count_parameters(PRESETS[name]) == parameters


def test_a_finished_run_is_left_as_it_is(reference):
    def contents():
        return {path: path.read_bytes() for path in reference.out.rglob("*") if path.is_file()}

    before = contents()
    with Job(reference.out.parent, "train", *SMALL, "--replicas", 2) as again:
        assert "finished already" in again.finish().stdout
    with Job(reference.out.parent, "train", *SMALL, "--seed", 1) as other:
        assert "holds another run, with --seed 0, not 1" in other.finish(2).stderr
    assert contents() == before


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_controller(tmp_path, number, status):
    with Job(tmp_path, "train", *ENDLESS) as job:
        job.wait_until_whole(4)
        os.kill(job.pid(replica=0), signal.SIGSTOP)
        os.killpg(job.process.pid, number)
        assert job.process.wait() == status
        wait_for(lambda: not job.processes())
    assert "Traceback" not in job.stderr


def test_only_local_sockets_are_open_and_each_demands_the_token(tmp_path):
    with Job(tmp_path, "train", *ENDLESS) as job:
        job.wait_until_whole(4)
        listeners = set()
        for connection in (c for p in job.processes() for c in p.net_connections("all")):
            if connection.family == socket.AF_UNIX:
                if connection.laddr:
                    listeners.add((socket.AF_UNIX, connection.laddr.replace("@", "\0", 1)))
                continue
            assert ipaddress.ip_address(connection.laddr.ip).is_loopback
            if connection.status == psutil.CONN_LISTEN:
                listeners.add((connection.family, tuple(connection.laddr)))
        assert len(listeners) == 17  # The lighthouse, and four for each trainer.

        for family, address in listeners:
            with socket.socket(family) as stranger:
                stranger.connect(address)
                greeting = stranger.recv(44, socket.MSG_WAITALL)
                assert greeting.startswith(b"ROOST")
                stranger.sendall(greeting + bytes(32))
                assert stranger.recv(1) == b""
        job.wait_until_whole(4)
        assert not job.events("fault")

        os.kill(job.pid("host"), signal.SIGKILL)
        assert job.process.wait() == 1
        assert "host agent was lost" in job.stderr
        assert [fault["role"] for fault in job.events("fault")] == ["host"]
        wait_for(lambda: not job.processes())


def test_a_terminal_shows_the_replicas_live(tmp_path):
    ours, theirs = pty.openpty()
    flags = (
        "--steps",
        30,
        "--seq-len",
        16,
        "--min-replicas",
        4,
        "--inject",
        "kill:step=5,replica=1",
    )
    with Job(tmp_path, "train", *flags, stdout=theirs, env={"TERM": "xterm"}) as job:
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 - how a terminal ends
            while True:
                screen += os.read(ours, 65536)
        job.finish()
    for text in (b"\x1b[2K", b"3: training", b"fault: replica 1", b"healed: replica 1", b"sha256"):
        assert text in screen
