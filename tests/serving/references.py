"""Small random models, and what transformers makes of them. It runs in a process with no Torus."""

import copy
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

VOCABULARY, LONGEST = 500, 256
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": LONGEST,
}
_WINDOWED = _SIZES | {
    "head_dim": 32,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS = _SIZES | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": _SIZES,
    "mistral": _SIZES | {"sliding_window": 24},
    "qwen2": _SIZES,
    "qwen3": _SIZES | {"head_dim": 128},
    "gemma2": _WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _WINDOWED,
    "gemma4_text": _WINDOWED
    | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": 2 * _WINDOWED["layer_types"],
        "global_head_dim": 64,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": LONGEST},
    "mixtral": _SIZES | {"num_local_experts": 4},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 48},
    "qwen3_moe": _EXPERTS | {"head_dim": 16, "norm_topk_prob": True},
}


@functools.cache
def _process():
    with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0", OMP_NUM_THREADS="1"):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(int).result()
    return pool


def _call(name, *arguments, **keywords):
    assert not hasattr(torch, "tpu")
    with torch.no_grad():
        return globals()[name].__wrapped__(*arguments, **keywords)


def _apart(function):
    @functools.wraps(function)
    def remote(*arguments, **keywords):
        return _process().submit(_call, function.__name__, *arguments, **keywords).result()

    return remote


def _load(folder, dtype="float32"):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


@_apart
def save_model(family, folder, vocabulary=VOCABULARY):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    ids = {"vocab_size": vocabulary, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if family == "gemma3":
        vision = {"image_size": 28, "patch_size": 14} | _SIZES
        settings = {"text_config": _WINDOWED | ids, "vision_config": vision}
    else:
        settings = FAMILIES[family] | ids
    config = AutoConfig.for_model(family, **copy.deepcopy(settings))
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        # Large enough for attention to choose, and exact in bfloat16.
        weight.copy_((weight + 0.1 * torch.randn_like(weight)).bfloat16())
    model.save_pretrained(folder)


@_apart
def save_adapter(folder, to, rank, targets, factor=1):
    import peft

    torch.manual_seed(rank)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)
    model = peft.get_peft_model(_load(folder), config)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.copy_(factor * 0.1 * torch.randn_like(weight))
    model.save_pretrained(to, save_embedding_layers=False)


def _round_to_int8(model):
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "layers" in name and not name.endswith("gate.weight"):
            step = weight.abs().amax(-1, keepdim=True) / 127
            weight.copy_((weight / step).round() * step)


@_apart
def logits(folder, sequences, dtype="float32", adapter=None, int8=False):
    model = _load(folder, dtype)
    if int8:
        _round_to_int8(model)
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return [model(torch.tensor([each])).logits[0].float().numpy() for each in sequences]


@_apart
def greedy(folder, prompts, lengths):
    model = _load(folder)
    return [
        model.generate(torch.tensor([prompt]), max_new_tokens=length, do_sample=False)[
            0, len(prompt) :
        ].tolist()
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
