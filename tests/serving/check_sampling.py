"""Each sampling option, against its formula on transformers' logits."""

import math
from collections import Counter

import psutil
import pytest
import scipy.stats
import torch
import transformers
from vllm.exceptions import VLLMValidationError

from serving import engines, references
from serving.engines import engine, generate, logits_of_replies, prompts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    references.save_model("llama", folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="module")
def shared(folder):
    with engines.started(folder) as llm:
        yield llm


@pytest.fixture
def llm(shared):
    with engines.staying_warm(shared):
        yield shared


def adjusted(logits, prompt, so_far, options):
    logits = logits.clone()
    for token, bias in options.get("logit_bias", {}).items():
        logits[token] += bias
    repeat = transformers.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))
    logits = repeat(torch.tensor([prompt + so_far]), logits[None])[0]
    for token, count in Counter(so_far).items():
        logits[token] -= options.get("presence_penalty", 0)
        logits[token] -= options.get("frequency_penalty", 0) * count
    if len(so_far) < options.get("min_tokens", 0):
        logits[options["stop_token_ids"]] = -math.inf
    if allowed := options.get("allowed_token_ids"):
        logits[~torch.isin(torch.arange(len(logits)), torch.tensor(allowed))] = -math.inf
    return logits


def test_penalties_biases_and_masks_in_one_batch(folder, llm):
    every_token = {token: math.sin(token) for token in range(references.VOCABULARY)}
    options = [
        {},
        {"repetition_penalty": 0.6},
        {"presence_penalty": -1.5},
        {"frequency_penalty": 0.4, "allowed_token_ids": [31, 32, 63, 64, 499]},
        {"logit_bias": every_token, "repetition_penalty": 1.4, "presence_penalty": 0.3},
        {"logit_bias": {7: 100}, "stop_token_ids": [7], "min_tokens": 5},
        {"logit_bias": {9: 6}, "frequency_penalty": 2, "repetition_penalty": 1.1},
        {"temperature": 2, "top_k": 1, "frequency_penalty": -0.5},
        {"temperature": 1, "min_p": 1, "repetition_penalty": 2.0},
    ]
    results = generate(llm, prompts(), options)
    for result, rows, own in zip(results, logits_of_replies(folder, results), options, strict=True):
        prompt, reply = result.prompt_token_ids, list(result.outputs[0].token_ids)
        expected = [adjusted(row, prompt, reply[:at], own).argmax() for at, row in enumerate(rows)]
        assert reply == expected, own
    assert len(results[5].outputs[0].token_ids) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.5},
        {"temperature": 1.5, "top_k": 12},
        {"temperature": 0.4, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.3},
        {"temperature": 0.7, "min_p": 0.05, "top_k": 30, "top_p": 0.8, "seed": 1},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(folder, llm, options):
    (prompt,), draws = prompts([17]), 1500
    (result,) = generate(llm, [prompt], options | {"n": draws, "max_tokens": 1})
    logits = torch.from_numpy(references.logits(folder, [prompt])[0][-1:]) / options["temperature"]
    for warper in (
        transformers.MinPLogitsWarper(options.get("min_p", 0)),
        transformers.TopKLogitsWarper(options.get("top_k", references.VOCABULARY)),
        transformers.TopPLogitsWarper(options.get("top_p", 1)),
    ):
        logits = warper(None, logits)
    expected = draws * logits[0].double().softmax(0)
    seen = torch.tensor([each.token_ids[0] for each in result.outputs])
    seen = seen.bincount(minlength=references.VOCABULARY)
    assert seen[expected == 0].sum() == 0
    is_common = expected > 5
    pairs = [*zip(seen[is_common], expected[is_common], strict=True)]
    if (rest := expected[~is_common].sum()) > 0:
        pairs.append((seen[~is_common].sum(), rest))
    assert scipy.stats.chisquare(*torch.tensor(pairs).T).pvalue > 1e-3


def test_seeds_differ_and_repeat(llm):
    seeds = [1, -1 - 1, 2, 2**63 - 1, 1, None, None]
    options = [{"temperature": 1, "seed": seed} for seed in seeds]
    replies = [tuple(engines.sequence(x)) for x in generate(llm, prompts([9]) * 7, options)]
    assert replies[0] == replies[4] and len(set(replies)) == 6


def assert_scores(scores, logits, token, count):
    logprobs = logits.log_softmax(0)
    assert set(scores) == {token, *logprobs.topk(count).indices.tolist()}
    for each, score in scores.items():
        assert score.logprob == pytest.approx(logprobs[each].item(), abs=1e-4)
    higher = (logprobs > logprobs[token] + 1e-5).sum(), (logprobs > logprobs[token] - 1e-5).sum()
    assert higher[0] < scores[token].rank <= higher[1]


def test_logprobs_of_prompts_and_replies(folder, llm):
    counts = [0, 1, 20, None, 3, 5, None, 2, 1]
    options = [
        {"temperature": 0.5, "top_k": 9, "logprobs": count, "prompt_logprobs": counts[-1 - at]}
        | {"seed": at if at % 3 else None}
        for at, count in enumerate(counts)
    ]
    results = generate(llm, prompts(), options)
    whole = references.logits(folder, list(map(engines.sequence, results)))
    for result, logits, own in zip(results, map(torch.from_numpy, whole), options, strict=True):
        prompt, (reply,) = result.prompt_token_ids, result.outputs
        assert (reply.logprobs is None) == (own["logprobs"] is None)
        for at, scores in enumerate(reply.logprobs or []):
            assert_scores(
                scores, logits[len(prompt) - 1 + at], reply.token_ids[at], own["logprobs"]
            )
        if own["prompt_logprobs"] is not None:
            assert len(result.prompt_logprobs) == len(prompt) and not result.prompt_logprobs[0]
            for at, scores in enumerate(result.prompt_logprobs[1:]):
                assert_scores(scores, logits[at], prompt[at + 1], own["prompt_logprobs"])


def test_logprobs_of_named_tokens_and_of_part_of_a_prompt(folder, llm):
    options = {"logprob_token_ids": [4, 499], "prompt_logprobs": 0, "prompt_logprob_start": 35}
    (result,) = generate(llm, prompts([40]), options | {"max_tokens": 1})
    logits = torch.from_numpy(references.logits(folder, prompts([40]))[0])
    for token in 4, 499:
        expected = logits[-1].log_softmax(0)[token].item()
        assert result.outputs[0].logprobs[0][token].logprob == pytest.approx(expected, abs=1e-4)
    assert not any(result.prompt_logprobs[:36])
    for at in range(36, 40):
        assert_scores(result.prompt_logprobs[at], logits[at - 1], result.prompt_token_ids[at], 0)


def test_an_option_that_is_not_honoured_is_refused_by_name(llm):
    with pytest.raises(VLLMValidationError, match="prompt_logprob_token_ids"):
        generate(llm, [[5, 6]], {"prompt_logprob_token_ids": [[1]]})


def test_memory_is_flat_over_5000_requests(llm):
    kinds = [{}, {"temperature": 1, "top_p": 0.9}, {"logprobs": 2, "presence_penalty": 1}]
    kinds += [{"seed": 1, "temperature": 1}, {"prompt_logprobs": 1}]

    def memory_after(count, seed):
        for batch in range(count // 100):
            asked = prompts([3 + 7 * (at % 9) for at in range(100)], seed + batch)
            generate(llm, asked, [kind | {"max_tokens": 3} for kind in kinds] * 20)
        return psutil.Process().memory_info().rss, llm.collective_rpc("stats")[0]["memory_reserved"]

    host, device = memory_after(500, 0)
    later_host, later_device = memory_after(5000, 100)
    print(f"The process grew by {later_host - host} bytes.")
    assert later_device == device and later_host - host < 8 << 20


# Last, so that it compiles nothing for the others.
def test_processed_logprobs_are_those_of_the_draw(folder):
    with engine(folder, logprobs_mode="processed_logprobs", max_logprobs=-1) as llm:
        options = {"temperature": 0.5, "top_k": 3, "logprobs": -1, "max_tokens": 1}
        (result,) = generate(llm, prompts([9]), options)
    top = logits_of_replies(folder, [result])[0][0].topk(3)
    scores = result.outputs[0].logprobs[0]
    finite = {token: each.logprob for token, each in scores.items() if each.logprob > -math.inf}
    expected = zip(top.indices.tolist(), (top.values / 0.5).log_softmax(0).tolist(), strict=True)
    assert len(scores) == references.VOCABULARY and finite == pytest.approx(
        dict(expected), abs=1e-4
    )
