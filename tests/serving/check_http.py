"""`vllm serve`, asked through OpenAI's client."""

import contextlib
import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers

from benchmarks import servers, serving
from serving import references

FOLDER = serving.model_folder()
TOKENIZER = transformers.AutoTokenizer.from_pretrained(FOLDER)
STORY = "The keeper climbed the stairs, and lit the lamp before the storm. "


class Server:
    def __init__(self, client, log):
        self.client, self.log = client, log

    def url(self, path):
        return str(self.client.base_url.join(path))

    def stats(self):
        body = {"method": "stats"}
        return self.client.post(self.url("/collective_rpc"), body=body, cast_to=object)["results"][
            0
        ]

    def programs(self):
        return self.stats()["compiles"] + self.stats()["disk_cache_hits"]

    def metric(self, name):
        text = self.client.get(self.url("/metrics"), cast_to=str)
        return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)[1])

    def complete(self, prompt, max_tokens, temperature=0, stream=False, **options):
        answer = self.client.completions.create(
            model="model",
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            stream=stream,
            extra_body={"return_token_ids": True, **options},
        )
        return answer if stream else answer.choices[0]

    def at_once(self, prompts, lengths, **options):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda *each: self.complete(*each, **options), prompts, lengths))


@contextlib.contextmanager
def started(folder, scratch, options):
    """Whatever it is then asked, it may load no further program."""
    command = [servers.VLLM / "vllm", "serve", folder, "--served-model-name", "model"]
    environ = {"VLLM_SERVER_DEV_MODE": 1, "TORUS_FALLBACK": "error"}
    with servers.serving([*command, *options.split()], scratch / "log", **environ) as client:
        server = Server(client, scratch / "log")
        warm = server.programs()
        yield server
        assert server.programs() == warm


def chat(text):
    messages = [{"role": "user", "content": text}]
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def mixed(count):
    prompts = [
        chat(f"{STORY * (at * 5 % 8)}Question {at}: what comes next?") for at in range(count)
    ]
    return prompts, [12 + at * 7 % 30 for at in range(count)]


def test_a_small_model_from_end_to_end(tmp_path):
    references.save_model("llama", tmp_path, vocabulary=len(TOKENIZER))
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(FOLDER / name, tmp_path)
    prompts, lengths = mixed(6)
    options = "--dtype float32 --max-num-batched-tokens 16 --max-num-seqs 4 --block-size 16"
    with started(tmp_path, tmp_path, f"{options} --num-gpu-blocks-override 17") as server:
        answers = server.at_once(prompts, lengths)
        assert [each.token_ids for each in answers] == references.greedy(tmp_path, prompts, lengths)
        drawn = {"temperature": 0.9, "top_p": 0.9, "seed": 1, "presence_penalty": 1, "logprobs": 2}
        alone = server.complete(prompts[1], lengths[1], **drawn)
        assert server.at_once(prompts, lengths, **drawn)[1] == alone
        assert server.complete("Yes?", 9, structured_outputs={"choice": ["aye"]}).text == "aye"
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            server.complete([5] * 300, 1)
        assert "Warming up, 2 of" in server.log.read_text()


SMALL_POOL = "--max-model-len 512 --block-size 16 --num-gpu-blocks-override 48"


@pytest.mark.full_size
class TestSmolLM2:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        options = f"--dtype float32 {SMALL_POOL}"
        with started(FOLDER, tmp_path_factory.mktemp("server"), options) as server:
            yield server

    def test_greedy_tokens_alone_and_among_32(self, server):
        prompts, lengths = mixed(32)
        expected = references.greedy(FOLDER, prompts, lengths)
        assert server.complete(prompts[3], lengths[3]).token_ids == expected[3]
        assert [each.token_ids for each in server.at_once(prompts, lengths)] == expected
        assert server.metric("num_preemptions_total") > 0
        assert server.metric("prefix_cache_hits_total") > 0

    def test_streaming_stop_strings_n_and_bad_words(self, server):
        prompt = "One, two, three,"
        whole = server.complete(prompt, 12).text
        assert whole.startswith(" four, five, six")
        pieces = [each.choices[0].text for each in server.complete(prompt, 12, stream=True)]
        assert len(pieces) > 6 and "".join(pieces) == whole
        assert server.complete(prompt, 12, stop=["e, s"]).text == " four, fiv"
        assert server.complete(prompt, 4, bad_words=["four, five"]).text.startswith(" four,")
        assert "four, five" not in server.complete(prompt, 12, bad_words=["four, five"]).text
        three = server.client.completions.create(model="model", prompt=STORY, n=3, seed=1)
        assert len({choice.text for choice in three.choices}) == 3

    def test_structured_output_beside_other_requests(self, server):
        colour = {"enum": ["teal", "ochre"]}
        schema = {"type": "object", "properties": {"colour": colour, "good": {"type": "boolean"}}}
        schema |= {"required": ["colour", "good"], "additionalProperties": False}
        constraints = [None, {"regex": r"\d{3}-[a-c]{2}"}, None, {"json": schema}]
        with ThreadPoolExecutor(4) as pool:
            free, code, again, filled = pool.map(
                lambda each: server.complete(chat("Pick one."), 60, structured_outputs=each).text,
                constraints,
            )
        assert free == again and re.fullmatch(constraints[1]["regex"], code)
        assert json.loads(filled)["colour"] in colour["enum"]

    def test_bad_requests_harm_no_other(self, server):
        bad = [
            ({"prompt": [5] * 600}, "maximum context length"),
            ({"prompt": [10**6]}, "out of vocabulary"),
            ({"top_p": 7}, "top_p"),
            ({"logprobs": 1000}, "logprobs"),
            ({"logit_bias": {"999999": 1}}, "logit_bias"),
            ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
            ({"structured_outputs": {"regex": "("}}, "(?i)regex"),
        ]
        with ThreadPoolExecutor(1) as pool:
            good = pool.submit(server.complete, STORY, 80)
            for options, message in bad:
                with pytest.raises(openai.BadRequestError, match=message):
                    server.complete(**{"prompt": "Hello", "max_tokens": 3} | options)
            # Nothing is left to draw from.
            server.complete(
                "Hi", 3, 1, allowed_token_ids=[2], stop_token_ids=[2], logit_bias={2: -100}
            )
            before = server.metric("generation_tokens_total")
            with server.complete("Count:", 480, stream=True, ignore_eos=True) as stream:
                next(iter(stream))
            assert (
                good.result().token_ids
                == references.greedy(FOLDER, [TOKENIZER.encode(STORY)], [80])[0]
            )
        while server.metric("num_requests_running"):
            time.sleep(0.1)
        assert server.metric("generation_tokens_total") - before < 200


@pytest.mark.full_size
def test_a_seed_in_bfloat16_and_a_second_start(tmp_path):
    prompts, lengths = mixed(24)
    seeded = {"temperature": 1, "seed": 3, "top_p": 0.95, "logprobs": 1, "ignore_eos": True}
    with started(FOLDER, tmp_path, SMALL_POOL) as server:
        alone = server.complete(prompts[3], 60, **seeded)
    with started(FOLDER, tmp_path, SMALL_POOL) as server, ThreadPoolExecutor(2) as pool:
        assert server.stats()["compiles"] == 0
        crowd = pool.submit(server.at_once, prompts, lengths, temperature=1)
        others = pool.submit(server.at_once, prompts[:3], lengths[:3], temperature=1, seed=4)
        time.sleep(2)
        assert server.complete(prompts[3], 60, **seeded) == alone
        assert crowd.result() and others.result() and server.metric("num_preemptions_total") > 0
