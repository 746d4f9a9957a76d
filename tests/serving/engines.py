"""vLLM's engine on small models, with small batches and a pool that forces preemption."""

import contextlib
import os
import random
from unittest import mock

import torch
from vllm import LLM, SamplingParams

from serving import references

SMALL = {
    "skip_tokenizer_init": True,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 8,
    "block_size": 16,
    "num_gpu_blocks_override": 20,
    "generation_config": "vllm",
    "dtype": "float32",
}


def prompts(lengths=(1, 5, 17, 40, 150, 70, 33, 9, 120), seed=0):
    """Every other one starts alike."""
    draws = random.Random(seed)
    shared, *own = (
        [draws.randrange(3, references.VOCABULARY) for _ in range(length)]
        for length in (48, *lengths)
    )
    return [(shared + each)[: len(each)] if at % 2 else each for at, each in enumerate(own)]


def _work_that_warm_up_ends(llm):
    ranks = llm.collective_rpc("stats")
    # Processes on the CPU plugin meet through the host, so theirs cannot be recorded.
    is_recorded = len(ranks) == 1 or os.environ["TORUS_PLATFORM"] == "tpu"
    return [
        (each["compiles"] + each["disk_cache_hits"], is_recorded and each["batches_in_python"])
        for each in ranks
    ]


@contextlib.contextmanager
def started(folder, **options):
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0", TORUS_FALLBACK="error"):
        llm = LLM(str(folder), **SMALL | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


@contextlib.contextmanager
def staying_warm(llm):
    """Whatever it is asked, it may load no program, and may not run the model's Python."""
    warm = _work_that_warm_up_ends(llm)
    yield llm
    assert _work_that_warm_up_ends(llm) == warm, torch.tpu.report()
    assert not any(each["fallbacks"] for each in llm.collective_rpc("stats"))


@contextlib.contextmanager
def engine(folder, **options):
    with started(folder, **options) as llm, staying_warm(llm):
        yield llm


def generate(llm, prompts, options, **more):
    """`options` is a dict, or one for each prompt."""
    each = options if isinstance(options, list) else [options] * len(prompts)
    defaults = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
    return llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [SamplingParams(**defaults | one) for one in each],
        use_tqdm=False,
        **more,
    )


def sequence(result):
    return [*result.prompt_token_ids, *result.outputs[0].token_ids]


def logits_of_replies(folder, results, **options):
    """transformers' logits for each token that was generated."""
    whole = references.logits(folder, list(map(sequence, results)), **options)
    return [
        torch.from_numpy(logits[len(result.prompt_token_ids) - 1 : -1])
        for logits, result in zip(whole, results, strict=True)
    ]


def chosen_logprobs(result):
    (reply,) = result.outputs
    pairs = zip(reply.logprobs, reply.token_ids, strict=True)
    return torch.tensor([scores[token].logprob for scores, token in pairs])


def logprobs_at(logits, result):
    return logits.log_softmax(1)[range(len(logits)), result.outputs[0].token_ids]


def assert_greedy_as_transformers(folder, results, **options):
    for result, logits in zip(results, logits_of_replies(folder, results, **options), strict=True):
        assert list(result.outputs[0].token_ids) == logits.argmax(1).tolist()
        torch.testing.assert_close(
            chosen_logprobs(result), logprobs_at(logits, result), atol=1e-4, rtol=0
        )
