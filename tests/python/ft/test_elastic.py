"""Elastic batches, data that is prefetched or streamed, and `roost verify`."""

import json
import os
import signal

from support import Command, Job

SCRIPT = """
import os, pathlib, sys, time, torch, roost.ft

class Rows:
    '''No random access, and a state that can be saved.'''
    def __init__(self, key): self.key, self.next = key, 0
    def __iter__(self): return self
    def __next__(self):
        self.next += 1
        return self.key.slot, self.next, torch.randn(4, 3)
    def state_dict(self): return {"next": self.next}
    def load_state_dict(self, state): self.next = state["next"]

torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer, seen = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), {"rows": {}}
if sys.argv[1] == "streams":
    source = {"streams": Rows}
else:
    source = {"workers": 1, "data": lambda key: (0, key.number, torch.randn(4, 3))}
replica = roost.ft.Replica(model, {"optimizer": optimizer, "seen": seen}, shares=6, **source)
for step in replica.steps():
    for share in step.shares():
        slot, row, inputs = share.batch
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        marks = {f"row {slot}": row, "constant": 2.5, "stop": pathlib.Path("stop").exists()}
        share.backward(loss, weight=1 + share.number % 2, **marks)
        time.sleep(0.002 * (os.environ["NUM_REPLICA_GROUPS"] != "1"))
    optimizer.step()
    assert step.metrics["constant"] == 2.5
    for name, row in step.metrics.items():
        if name.startswith("row") and sys.argv[1] == "streams":
            assert row == seen["rows"].get(name, 0) + 1, "a row was dropped or repeated"
            seen["rows"][name] = row
    if step.metrics["stop"]:
        replica.stop()
replica.once(lambda: pathlib.Path("result").write_text(repr(model.weight.tolist())))
"""


def run_through_faults(folder, source):
    (folder / "train.py").write_text(SCRIPT)
    flags = ("--replicas", 3, "--batch", "elastic", "--silence-timeout", 60)
    with Job(folder, "run", *flags, "train.py", source) as job:
        for faults, replica in enumerate((0, 2, 1), 1):
            job.wait_until_whole(3)
            os.kill(job.pid(replica=replica), signal.SIGKILL)
            job.wait_for(lambda count=faults: len(job.events("healed")) == count, "it healed")
        job.wait_until_whole(3)
        (folder / "stop").touch()
        job.finish()
    (folder / "stop").unlink()
    assert [fault["kind"] for fault in job.events("fault")] == ["crash"] * 3
    assert {len(step["shares"]) for step in job.history()} == {4, 6}
    job.assert_every_share_once(6)
    return job


def verify(job, status=0):
    with Command(job.out, "-m", "roost", "verify", job.out) as command:
        command.finish(status)
    return command.stdout + command.stderr


def test_streams_commit_with_the_step_through_3_then_2_then_3_replicas(tmp_path):
    job = run_through_faults(tmp_path, "streams")
    (tmp_path / "result").write_text("kept")
    assert "the same final weights" in verify(job)
    assert (tmp_path / "result").read_text() == "kept"


def test_verify_notices_a_log_that_is_not_what_happened(tmp_path):
    job = run_through_faults(tmp_path, "prefetched")
    events = job.events()
    short = next(e for e in events if e["event"] == "step" and len(e["shares"]) == 4)
    short["shares"].pop()
    (job.out / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    assert f"Not reproduced: the loss of step {short['step']} is" in verify(job, 1)

    events.remove(short)
    (job.out / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    assert f"lacks step {short['step']}" in verify(job, 2)
