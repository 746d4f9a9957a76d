"""SmolLM2 behind vLLM on Torus, transformers' server and llama.cpp's, which take turns."""

import contextlib
import functools
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import servers
from benchmarks.measures import Figure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = (1, 16)
CONTENDERS = ["vLLM on Torus", "transformers serve", "llama.cpp"]
_NEW_TOKENS = 64
_HEROES = ["baker", "sailor", "doctor", "farmer", "pilot", "painter", "miner"]
_PLACES = ["desert", "harbour", "forest", "castle", "market", "island", "valley", "library", "mill"]


def _llama_cpp(folder, dtype, scratch):
    from benchmarks import gguf_file

    if shutil.which("llama-server") is None:
        raise RuntimeError("llama-server is not on the PATH")
    gguf_file.write(folder, scratch / "model.gguf", dtype)
    cache = "f32" if dtype == "float32" else "bf16"
    options = f"--parallel {CLIENTS[-1]} --ctx-size 8192 -ctk {cache} -ctv {cache} --offline"
    options += " --flash-attn off --device none"  # It decodes faster without those and BLAS.
    return ["llama-server", "--model", scratch / "model.gguf", *options.split()]


def _commands(folder, dtype, scratch):
    """For each contender and number of clients. transformers batches only if it is told to."""
    ours = [servers.VLLM / "vllm", "serve", folder, "--dtype", dtype]
    plain = [Path(sys.executable).with_name("transformers"), "serve", folder, "--dtype", dtype]
    plain += ["--device", "cpu"]
    batching = "--continuous-batching --attn-implementation sdpa --cb-num-blocks 32"
    batching += " --cb-max-batch-tokens 256"
    yield CONTENDERS[0], CLIENTS, lambda: ours
    yield CONTENDERS[1], CLIENTS[:1], lambda: plain
    yield CONTENDERS[1], CLIENTS[1:], lambda: [*plain, *batching.split()]
    yield CONTENDERS[2], CLIENTS, lambda: _llama_cpp(folder, dtype, scratch)


def _ask_at_once(client, model, questions):
    """The seconds for a token, with the prompts' time, and the first answer."""

    def ask(question):
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(
            model=model, messages=messages, max_tokens=_NEW_TOKENS, temperature=0
        )

    began = time.perf_counter()
    with ThreadPoolExecutor(len(questions)) as pool:
        answers = list(pool.map(ask, questions))
    tokens = sum(answer.usage.completion_tokens for answer in answers)
    return (time.perf_counter() - began) / tokens, answers[0].choices[0].message.content


def _warm_up_seconds(log):
    return float(re.search(r"Warm-up took ([\d.]+) s", log.read_text())[1])


def _measure(folder, dtype, rounds, scratch):
    figures = {str(count): {who: {"samples": []} for who in CONTENDERS} for count in CLIENTS}
    figures["start"] = {}
    log, running = scratch / "log", []
    with contextlib.ExitStack() as stack:
        for who, counts, command in _commands(folder, dtype, scratch):
            try:
                if who == CONTENDERS[0]:
                    environ = {"TORUS_CACHE_DIR": scratch / "cache"}
                    with servers.serving(command(), log, **environ):
                        figures["start"]["cold"] = {"samples": [_warm_up_seconds(log)]}
                    client = stack.enter_context(servers.serving(command(), log, **environ))
                    figures["start"]["warm"] = {"samples": [_warm_up_seconds(log)]}
                else:
                    server = servers.serving(command(), log, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
                    client = stack.enter_context(server)
                running += [(figures[str(count)][who], count, client) for count in counts]
            except RuntimeError as error:
                for count in counts:
                    figures[str(count)][who]["failure"] = str(error).splitlines()[-1]

        # No question comes twice to a server, so that a cache of prefixes has only the template.
        questions = (
            f"{hero.title()} number {number} in the {place}: write a long story about that."
            for number in itertools.count()
            for hero, place in itertools.product(_HEROES, _PLACES)
        )
        for turn in range(1 + rounds):
            asked = {count: list(itertools.islice(questions, count)) for count in CLIENTS}
            for figure, count, client in running:
                seconds, answer = _ask_at_once(client, str(folder), asked[count])
                figure["samples"] += [seconds] if turn else []
                figure.setdefault("answer", answer if dtype == "float32" else None)
    return figures


def model_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@functools.cache
def _in_a_network_of_its_own(dtype, rounds):
    command = [sys.executable, "-m", "benchmarks.serving", model_folder(), dtype, rounds]
    return json.loads(subprocess.check_output(servers.isolated(command)))


def measure(entries, conditions, dtype, part):
    """All the rows of a dtype come from one start of the servers."""
    figures = _in_a_network_of_its_own(dtype, conditions.rounds)[str(part)]
    return {who: Figure(**figure) for who, figure in figures.items() if who in entries}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, dtype, rounds = sys.argv[1:]
        print(json.dumps(_measure(Path(folder), dtype, int(rounds), Path(scratch))))
