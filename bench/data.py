"""Preparing JSON Lines: how time and memory grow, and the rate against the tokenizer's own.

Usage: data.py [TOKENIZER]. Run it on a machine that does nothing else.
"""

from __future__ import annotations

import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from figures import Figure
from transformers import AutoTokenizer

from roost.train._dataset.cache import TokenCache
from roost.train._dataset.files import find_data
from roost.train._dataset.readers.documents import read_documents
from roost.train._dataset.tokenizers import load_tokenizer
from roost.train._models.sources import tokenizer_folder

SIZES = (10_000_000, 100_000_000)
RECORD = 2000
BATCH = 512
ROUNDS = 3


def records() -> list[str]:
    """Cuts Python's standard library into records."""
    files = find_data(()).train
    text = "".join(file.path.read_text(errors="replace") for file in files)
    return [text[start : start + RECORD] for start in range(0, len(text) - RECORD, RECORD)]


def prepare(name: str, data: Path) -> dict[str, float]:
    tokenizer = load_tokenizer(origin := tokenizer_folder(name, None))
    folder = tempfile.mkdtemp(dir=data.parent)
    files = find_data((str(data),)).train
    start = time.process_time()
    for _ in read_documents(files[0], "text", lambda size: None):
        pass
    reading = time.process_time() - start

    cache = TokenCache(folder, files, "text", tokenizer)
    start = time.perf_counter()
    tokens = cache.find_or_make().corpus.tokens
    ours = time.perf_counter() - start
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    # The floor has its texts in memory, and neither converts nor stores the result.
    backend = AutoTokenizer.from_pretrained(origin).backend_tokenizer
    texts = [json.loads(line)["text"] for line in data.read_text().splitlines()]
    start = time.perf_counter()
    for first in range(0, len(texts), BATCH):
        backend.encode_batch_fast(texts[first : first + BATCH], add_special_tokens=False)
    floor = time.perf_counter() - start
    return {"ours": ours, "floor": floor, "reading": reading, "memory": memory, "tokens": tokens}


def main(name: str) -> None:
    print(
        "| data | tokens | time | peak memory | rate, of the tokenizer's | reading, CPU time |\n"
        "|---|---|---|---|---|---|"
    )
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            with (data := Path(folder, "data.jsonl")).open("w") as file:
                for number, text in zip(range(size // RECORD), itertools.cycle(records())):
                    file.write(json.dumps({"id": number, "text": text}) + "\n")
            command = [sys.executable, __file__, name, str(data)]
            outputs = [subprocess.check_output(command) for _ in range(ROUNDS)]
        runs = [json.loads(output.splitlines()[-1]) for output in outputs]  # After the progress.
        took = {key: Figure(run[key] for run in runs) for key in runs[0]}
        rate = Figure(run["floor"] / run["ours"] for run in runs)
        print(
            f"| {size / 1e6:.0f} MB | {took['tokens'] / 1e6:.1f} M | {took['ours'].shown('s')} | "
            f"{took['memory']:.0f} MiB | {rate.shown('%')} | {took['reading'].shown('s')} |",
            flush=True,
        )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(prepare(sys.argv[1], Path(sys.argv[2]))))
    else:
        main(sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2")
