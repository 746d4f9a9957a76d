"""Model families, int8, adapters and tensor parallelism, against transformers."""

import functools
import json
import math

import pytest
import torch
from support import run_python, torus
from vllm.lora.request import LoRARequest

from serving import engines, references
from serving.engines import assert_greedy_as_transformers, engine, generate, prompts

SCORED = {"logprobs": 0}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        references.save_model(family, folder := tmp_path_factory.mktemp(family))
        return folder

    return save


@pytest.mark.parametrize("family", references.FAMILIES)
def test_float32_gives_the_same_tokens(saved, family):
    with engine(saved(family)) as llm:
        assert_greedy_as_transformers(saved(family), generate(llm, prompts(), SCORED))


def test_a_model_that_also_sees_serves_its_text(saved):
    with pytest.raises(ValueError, match="--language-model-only"), engine(saved("gemma3")):
        pass
    with engine(saved("gemma3"), language_model_only=True) as llm:
        assert_greedy_as_transformers(saved("gemma3"), generate(llm, prompts(), SCORED))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(each, "bfloat16") for each in ["llama", "qwen3", "gemma3_text", "gpt2", "qwen3_moe"]]
    + [("qwen2_moe", "float16")],
)
def test_16_bits_are_as_exact_as_transformers_and_a_seed_gives_the_same_bits(saved, family, dtype):
    folder, seeded = saved(family), SCORED | {"seed": 7, "temperature": 1, "max_tokens": 60}
    with engine(folder, dtype=dtype) as llm:
        results = generate(llm, prompts(), SCORED)
        (alone,) = generate(llm, prompts()[3:4], seeded)
        assert llm.reset_prefix_cache()
        crowd = [*prompts(), *prompts()[::-1]]
        beside = generate(llm, crowd, [SCORED] * 9 + [seeded] * 9)[14]
    assert engines.sequence(beside) == engines.sequence(alone)
    assert torch.equal(engines.chosen_logprobs(beside), engines.chosen_logprobs(alone))

    def of_transformers(dtype):
        logits = engines.logits_of_replies(folder, results, dtype=dtype)
        return torch.cat(list(map(engines.logprobs_at, logits, results)))

    exact, ours = of_transformers("float32"), torch.cat(list(map(engines.chosen_logprobs, results)))
    assert (ours - exact).abs().mean() < 1.5 * (of_transformers(dtype) - exact).abs().mean()


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_int8_is_the_model_with_its_weights_rounded(saved, family):
    with engine(saved(family), quantization="int8") as llm:
        assert_greedy_as_transformers(saved(family), generate(llm, prompts(), SCORED), int8=True)
        (weights,) = llm.apply_model(lambda model: dict(model.state_dict()))
    large = [each for name, each in weights.items() if "layers" in name and each.numel() > 2000]
    assert large and all(each.dtype == torch.int8 and each.is_tpu for each in large)


@pytest.mark.parametrize("ranks", [1, 2])
def test_adapters_take_turns_in_fewer_slots(saved, tmp_path, ranks):
    folder = saved("llama")
    kinds = {
        4: ["q_proj", "v_proj"],
        8: ["k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        3: ["embed_tokens", "lm_head", "up_proj"],
    }
    for rank, targets in kinds.items():
        references.save_adapter(folder, tmp_path / str(rank), rank, targets)
    adapters = [None, *(LoRARequest(str(rank), rank, str(tmp_path / str(rank))) for rank in kinds)]
    options = {"max_loras": 2, "max_cpu_loras": 3, "max_lora_rank": 8}
    options["enable_lora_embedding_modules"] = True
    with engine(folder, enable_lora=True, tensor_parallel_size=ranks, **options) as llm:
        results = generate(llm, prompts()[1:], SCORED, lora_request=adapters * 2)
        if ranks == 1:
            references.save_adapter(folder, tmp_path / "nan", 2, ["q_proj"], factor=math.nan)
            with pytest.raises(ValueError, match="broken is not finite"):
                llm.llm_engine.add_lora(LoRARequest("broken", 9, str(tmp_path / "nan")))
    for at, adapter in enumerate(adapters):
        assert_greedy_as_transformers(folder, results[at::4], adapter=adapter and adapter.lora_path)


@pytest.mark.parametrize(
    ("family", "on_a_slice"), [("gemma3_text", False), ("qwen2_moe", False), ("llama", True)]
)
def test_two_processes(saved, family, on_a_slice, request, monkeypatch):
    for name, value in (request.getfixturevalue("stand_in") if on_a_slice else {}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    with engine(saved(family), tensor_parallel_size=2) as llm:
        results = generate(llm, prompts(), SCORED)
        drawn = generate(llm, prompts(), SCORED | {"temperature": 1})
    assert_greedy_as_transformers(saved(family), results)
    # If the ranks had drawn different tokens, their caches would be of different texts.
    for result, logits in zip(drawn, engines.logits_of_replies(saved(family), drawn), strict=True):
        expected = engines.logprobs_at(logits, result)
        torch.testing.assert_close(engines.chosen_logprobs(result), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"runner": "pooling"}, "models that do not generate text"),
        ({"quantization": "awq"}, "awq"),
        ({"attention_backend": "FLASH_ATTN"}, "--attention-backend"),
    ],
)
def test_other_settings_are_refused_by_name(saved, options, message):
    with pytest.raises(ValueError, match=message), engine(saved("llama"), **options):
        pass


def test_a_model_that_vllm_gets_wrong_is_refused(tmp_path):
    config = {"model_type": "gemma3n_text", "architectures": ["Gemma3nForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="does not support Gemma 3n"), engine(tmp_path):
        pass


def test_a_plain_script_forks_its_engine(saved):
    printed = run_python(f"""
        from serving import engines
        llm = engines.LLM({str(saved("llama"))!r}, **engines.SMALL)
        print("Reply:", engines.sequence(engines.generate(llm, [[5, 6, 7]], {{}})[0])[3:])
    """).stdout
    assert f"Reply: {references.greedy(saved('llama'), [[5, 6, 7]], [24])[0]}" in printed


def test_a_plan_for_a_llama_of_8_billion(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(
        json.dumps(config | sizes | {"max_position_embeddings": 8192})
    )

    def plans(targets, *options):
        command = "plan", "--serve", tmp_path, "--target", targets, "--json", tmp_path / "plan"
        result = torus(*command, "--no-compile", "--", *options)
        print(result.stdout)
        assert "Traceback" not in result.stderr, result.stderr
        return result.returncode, json.loads((tmp_path / "plan").read_text())

    status, (four, too_small) = plans("v6e-4,v5e-1")
    assert (status, four["fits"], four["ranks"], too_small["fits"]) == (1, True, 4, False)
    assert four["weight_bytes"] == pytest.approx(2 * 8.03e9 / 4, rel=0.01)
    assert four["cache_bytes"] == pytest.approx(four["cache_tokens"] * 32 * 2 * 2 * 128 * 2, 0.01)
    assert 0.85 < four["peak_bytes"] / four["capacity_bytes"] < 1
    at_the_memory_s_rate = 1.64e12 / four["weight_bytes"]
    assert 0.3 < four["tokens_per_second_for_one"] / at_the_memory_s_rate < 1
    assert four["tokens_per_second_for_all"] > 10 * four["tokens_per_second_for_one"]
    status, rounded = plans("v5e-1", "--quantization", "int8")
    assert (status, rounded["fits"]) == (0, True)
    assert rounded["weight_bytes"] == pytest.approx(8.03e9 + 2 * 128256 * 4096, rel=0.01)
