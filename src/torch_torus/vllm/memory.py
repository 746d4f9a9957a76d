"""How much of the device goes to the cache."""

from typing import Any

from torch_torus import tpu
from torch_torus.vllm.batches import Sizes, runs_on_the_host

_SHARE_OF_THE_HOST = 0.1


def for_a_step(model: Any, sizes: Sizes) -> int:
    """A generous bound on temporaries: a few float32 copies of the widest layer and the logits."""
    text, hidden = model.hf_text_config, model.get_hidden_size()
    widest = getattr(text, "intermediate_size", None) or 4 * hidden
    widest = max(widest) if isinstance(widest, list) else widest
    if model.is_moe:
        inner = getattr(text, "moe_intermediate_size", widest)
        widest = max(widest, inner + hidden) * getattr(text, "num_experts_per_tok", 8)
    return int(4 * (4 * sizes.tokens[-1] * widest + 6 * sizes.rows[-1] * model.get_vocab_size()))


def for_cache(config: Any, sizes: Sizes, block_bytes: int) -> int:
    """The pool's size is part of each program, so this must not vary from start to start."""
    cache, model = config.cache_config, config.model_config
    if cache.kv_cache_memory_bytes:
        return int(cache.kv_cache_memory_bytes)
    total = tpu.get_device_properties().total_memory
    if runs_on_the_host():
        total //= config.parallel_config.tensor_parallel_size
    taken = tpu.memory_allocated() + for_a_step(model, sizes)
    if not runs_on_the_host() or cache.gpu_memory_utilization is not None:
        return max(int(total * cache.resolved_gpu_memory_utilization) - taken, 0)
    # Other programs need the host's memory too.
    free, longest = max(total - taken, 0), -(-model.max_model_len // cache.block_size) + 1
    one, everyone = longest * block_bytes, longest * block_bytes * sizes.sequences
    return int(min(max(free * _SHARE_OF_THE_HOST, one), everyone, free / 2))
