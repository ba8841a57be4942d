"""`roost train` on other models than its presets, and its options for large ones."""

import json
import re

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from roost._common.errors import InputError
from roost.train._models.build import materialize, meta_model
from roost.train._models.sources import folder_source
from support import Job

SMALL = {"vocab_size": 258, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
KINDS = {
    "gpt2": {"bos_token_id": 256, "eos_token_id": 257},
    "gemma2": {"intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 8},
    "mixtral": {"intermediate_size": 8, "num_key_value_heads": 1, "num_local_experts": 2},
}


def built(folder):
    source = folder_source(str(folder), folder, with_weights=True)
    materialize(model := meta_model(source), source, torch.device("cpu"))
    return model.eval()


@pytest.mark.parametrize("kind", KINDS)
def test_a_meta_model_gets_the_weights_that_transformers_would_give_it(tmp_path, kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SMALL, **KINDS[kind])
    original = AutoModelForCausalLM.from_config(config).eval()
    config.save_pretrained(tmp_path / "random")
    drawn = dict(built(tmp_path / "random").named_parameters())
    assert drawn.keys() == dict(original.named_parameters()).keys()
    for name, expected in original.named_parameters():
        assert drawn[name].abs().mean().item() == pytest.approx(expected.abs().mean().item(), 0.6)

    original.save_pretrained(tmp_path / "trained")
    if kind == "gpt2":  # As its first checkpoints are.
        file = tmp_path / "trained/model.safetensors"
        save_file({k.removeprefix("transformer."): v for k, v in load_file(file).items()}, file)
    tokens = torch.arange(9)[None]
    assert torch.equal(built(tmp_path / "trained")(tokens).logits, original(tokens).logits)


def test_weights_that_would_be_misread_are_refused(tmp_path):
    config = AutoConfig.for_model("gpt2", **SMALL, **KINDS["gpt2"])
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    good = {k: v.clone() for k, v in load_file(file).items()}
    for stored, words in [
        ({f"_orig_mod.{k}": v for k, v in good.items()}, "lacks .* it has _orig_mod"),
        ({**good, "lm_head.weight": torch.zeros(258, 16)}, "tie_word_embeddings"),
    ]:
        save_file(stored, file)
        with pytest.raises(ValueError, match=words):
            built(tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot read"):
        built(tmp_path)
    file.rename(tmp_path / "consolidated.safetensors")
    with pytest.raises(InputError, match="convert its weights"):
        built(tmp_path)
    AutoConfig.for_model("bert", **SMALL).save_pretrained(tmp_path / "bert")
    with pytest.raises(InputError, match="sees the tokens ahead"):
        built(tmp_path / "bert")


def test_a_dry_run_plans_a_large_model_and_leaves_nothing(tmp_path):
    flags = ("--model", "llama3-8b", "--seq-len", 2048, "--procs-per-replica", 8, "--dry-run")
    with Job(tmp_path, "train", *flags, "--device", "cpu") as job:
        plan = job.finish().stdout
    assert "8,030.26 M parameters" in plan
    assert "3.74 GiB  weights" in plan
    assert 20 < float(re.search(r"([\d.]+) GiB  activations", plan)[1]) < 80
    assert "That does not fit" in plan
    assert not job.out.exists()


@pytest.mark.slow
def test_evaluating_and_checkpointing_leave_the_bits_of_a_sharded_tied_model(tmp_path):
    config = AutoConfig.for_model("gpt2", **SMALL, **KINDS["gpt2"])
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "start")
    flags = ("--model", "start", "--steps", 6, "--seq-len", 16, "--validation", 5, "--shares", 2)
    flags += ("--replicas", 1, "--procs-per-replica", 2, "--dtype", "bf16", "--silence-timeout", 60)
    weights = []
    for more in (("--eval-every", 0), ("--eval-every", 2, "--activation-checkpointing")):
        with Job(tmp_path, "train", *flags, *more, out=f"every-{more[1]}") as job:
            weights.append((job.finish().out / "model/model.safetensors").read_bytes())
    assert weights[0] == weights[1]
    assert [e["step"] for e in job.events("metrics") if "eval_loss" in e["values"]] == [2, 4, 6]
    model = AutoModelForCausalLM.from_pretrained(job.out / "model")
    assert model.lm_head.weight is model.transformer.wte.weight


@pytest.mark.large
def test_a_compiled_model_has_the_same_bits_after_a_kill(tmp_path):
    flags = ("--compile", "--steps", 40, "--seq-len", 16, "--shares", 2, "--silence-timeout", 60)
    weights = []
    for more in ((1,), (2, "--inject", "kill:step=2")):
        with Job(tmp_path, "train", *flags, "--replicas", *more, out=f"on-{more[0]}") as job:
            weights.append((job.finish().out / "model/model.safetensors").read_bytes())
    assert weights[0] == weights[1]


@pytest.mark.large
def test_distilgpt2_is_fine_tuned_through_a_kill(tmp_path):
    snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json"])
    birds = [f"Nest {n} has {n * 7 % 9 + 2} eggs, said the warden." for n in range(400)]
    (tmp_path / "birds.jsonl").write_text("\n".join(json.dumps({"note": each}) for each in birds))
    flags = ("--model", "distilbert/distilgpt2", "--data", "birds.jsonl", "--text-field", "note")
    flags += ("--steps", 12, "--seq-len", 32, "--shares", 2, "--replicas", 2, "--validation", 8)
    flags += ("--inject", "kill:step=3", "--silence-timeout", 60)
    with Job(tmp_path, "train", *flags, env={"HF_HUB_OFFLINE": "0"}) as job:
        said = job.finish().stdout
    last, first = map(float, re.search(r"Held-out loss: (\S+), from (\S+)", said).groups())
    assert last < first / 2
    assert len(job.events("fault")) == 1
    model = AutoModelForCausalLM.from_pretrained(job.out / "model")
    tokenizer = AutoTokenizer.from_pretrained(job.out / "model")
    prompt = tokenizer("Nest 7 has 3", return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=7, do_sample=False)
    assert "eggs, said the warden" in tokenizer.decode(output[0])
