"""Models from the Hugging Face Hub, against a stand-in on loopback and a cache folder."""

import http.server
import json
import shutil
import threading

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from support import Job

FIRST, SECOND = "1" * 40, "2" * 40
REASON = "Access to model lab/small is restricted and you are not in the authorized list."


class GatedHub(http.server.BaseHTTPRequestHandler):
    """Anyone may list a gated model's files."""

    def do_GET(self):
        listing = [{"type": "file", "path": "config.json", "size": 2, "oid": SECOND}]
        about = {"id": "lab/small", "sha": FIRST, "siblings": [{"rfilename": "config.json"}]}
        body = json.dumps(listing if "/tree/" in self.path else about).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.send_response(403)
        self.send_header("X-Error-Message", REASON)
        if self.server.code:
            self.send_header("X-Error-Code", self.server.code)
        self.end_headers()


@pytest.mark.parametrize("code", ["GatedRepo", None], ids=["gated", "forbidden"])
def test_the_hubs_reason_is_shown_whole(tmp_path, code):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        hub.code = code
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        try:
            with Job(tmp_path, "train", "--model", "lab/small", env=env) as job:
                [line] = job.finish(2).stderr.splitlines()
        finally:
            hub.shutdown()
    assert REASON in line
    assert ("HF_TOKEN" in line) == bool(code)


def test_a_run_stays_on_the_commit_that_it_began_with(tmp_path):
    cached = tmp_path / "hub/models--lab--small"
    (cached / "refs").mkdir(parents=True)

    def publish(commit, width):
        sizes = {"vocab_size": 258, "n_embd": width, "n_layer": 1, "n_head": 1}
        config = AutoConfig.for_model("gpt2", **sizes, bos_token_id=256, eos_token_id=257)
        AutoModelForCausalLM.from_config(config).save_pretrained(cached / "snapshots" / commit)
        (cached / "refs/main").write_text(commit)

    def train():
        flags = ("--model", "lab/small", "--data", "a.txt", "--data-cache", "cache", "--seq-len", 8)
        flags += ("--steps", 2, "--replicas", 1, "--silence-timeout", 60)
        return Job(tmp_path, "train", *flags, env={"HF_HUB_CACHE": str(tmp_path / "hub")})

    (tmp_path / "a.txt").write_text("abc" * 99)
    publish(FIRST, 8)
    with train() as job:
        assert job.finish().events("run_started")[0]["model_commit"] == FIRST
    publish(SECOND, 16)
    with train() as again:
        assert "finished already" in again.finish().stdout
    shutil.rmtree(cached / "snapshots" / FIRST)
    with train() as again:
        assert f"did not give its commit {FIRST}" in again.finish(2).stderr
