"""A small pretrained Llama, a text and a config, and ways to train on them."""

import json
import random
import subprocess
import sys

import sweep
import torch
import transformers
from support import WITH_TESTS, python

CONFIG = """
output: run
steps: 6
save_every: 2
eval_every: 3
model: {name: llama, dtype: float32}
data: {path: book.txt, length: 16, batch_size: 4, held_out: 2}
optimizer: {lr: 1.0e-2, warmup_steps: 2}
"""


def sentences(count):
    words = random.Random(0)
    subjects, verbs = ["The ferry", "A heron", "Old Zoë", "The tide"], ["waits", "turns", "sings"]
    places = ["by the mill", "at dawn, slowly", "under the bridge", "in the rain"]
    return [" ".join(map(words.choice, [subjects, verbs, places])) + "." for _ in range(count)]


def write(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    architecture = transformers.LlamaConfig(
        vocab_size=259, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(architecture).save_pretrained(folder / "llama")
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(folder / "llama")
    (folder / "book.txt").write_text("\n".join(sentences(10)))
    (folder / "config.yaml").write_text(CONFIG)
    return folder


def start(folder, *arguments, before=(), **environ):
    """`torus`, with its output in `folder/log`."""
    settings = {"TORUS_FALLBACK": "error", "XLA_FLAGS": sweep.QUICK_COMPILES}
    environ = python("", PYTHONPATH=WITH_TESTS, **settings | environ)["env"]
    with (folder / "log").open("w") as log:
        command = [*before, sys.executable, "-m", "torch_torus", *map(str, arguments)]
        return subprocess.Popen(command, cwd=folder, env=environ, stdout=log, stderr=log)


def finish(folder, *arguments, status=0, **options):
    ended = start(folder, *arguments, **options).wait(1500)
    log = (folder / "log").read_text()
    assert ended == status, log[-6000:]
    return log


def logged(run, name="loss"):
    file = run / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {each["step"]: each[name] for each in map(json.loads, lines) if name in each}


def saved_steps(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())
