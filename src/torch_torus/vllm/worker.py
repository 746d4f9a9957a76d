"""The process that holds one device, its share of the model and its share of the cache."""

import os
import time
import warnings
from typing import Any

import torch
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from torch_torus import tpu
from torch_torus.vllm import attention, experts, int8, memory  # noqa: F401  Two register on import.
from torch_torus.vllm.batches import Sizes, runs_on_the_host
from torch_torus.vllm.lora import Adapters
from torch_torus.vllm.runner import Runner

_logger = init_logger("vllm.torus")


class Worker(WorkerBase):
    def init_device(self) -> None:
        ranks = self.parallel_config.tensor_parallel_size
        if ranks > 1:
            os.environ.update(LOCAL_RANK=str(self.local_rank), LOCAL_WORLD_SIZE=str(ranks))
        init_distributed_environment(ranks, self.rank, self.distributed_init_method, 0, "tpu_dist")
        ensure_model_parallel_initialized(ranks, 1)
        set_random_seed(self.model_config.seed)
        self.device = tpu.get_device()
        if not self.cache_config.user_specified_block_size:
            # Attention loops over blocks, and an accelerator needs much work in each round.
            self.cache_config.block_size = 64 if runs_on_the_host() else 256
        self.sizes = Sizes.of(self.scheduler_config)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config), torch.no_grad():
            self.model = get_model(vllm_config=self.vllm_config)
            self.adapters = Adapters(self.model, self.vllm_config)
        tpu.synchronize()

    def get_model(self) -> Any:
        return self.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def _attention_layers(self) -> dict[str, Any]:
        return dict(get_layers_from_vllm_config(self.vllm_config, AttentionLayerBase))

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return {
            name: layer.get_kv_cache_config(self.vllm_config)
            for name, layer in self._attention_layers().items()
            if layer.kv_sharing_target_layer_name is None
        }

    def block_bytes(self) -> int:
        return sum(each.spec.page_size_bytes for each in self.get_kv_cache_layer_configs().values())

    def determine_available_memory(self) -> int:
        return memory.for_cache(self.vllm_config, self.sizes, self.block_bytes())

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        groups, layers = kv_cache_config.kv_cache_groups, self._attention_layers()
        if len(groups) != 1:
            raise ValueError("Torus cannot run a model whose layers need several kinds of cache.")
        pools = {
            name: attention.new_pages(
                layers[name], kv_cache_config.num_blocks, groups[0].block_size
            )
            for name in groups[0].layer_names
        }
        for name, layer in layers.items():
            layer.kv_cache = pools[layer.kv_sharing_target_layer_name or name]
        self.runner = Runner(
            self.vllm_config, self.model, self.adapters, self.sizes, [*pools.values()]
        )

    @torch.no_grad()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        began, before = time.monotonic(), tpu.stats()["compiles"]
        steps = list(self.runner.warm_up_steps())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The code at .* keeps compiling")
            for number, (name, step) in enumerate(steps, 1):
                _logger.info("Warming up, %d of %d: %s", number, len(steps), name)
                step()
                step()  # This one is recorded.
                tpu.synchronize()
        seconds, compiles = time.monotonic() - began, tpu.stats()["compiles"] - before
        _logger.info("Warm-up took %.1f s, and compiled %d programs.", seconds, compiles)
        return CompilationTimes(language_model=seconds, encoder=0)

    @torch.no_grad()
    def execute_model(self, scheduler_output: Any) -> Any:
        self.runner.start_step(scheduler_output)
        return None if scheduler_output.total_num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    @torch.no_grad()
    def sample_tokens(self, grammar_output: Any) -> Any:
        return self.runner.finish_step(grammar_output)

    def probe_forward(self) -> None:
        tpu.synchronize()

    def reset_encoder_cache(self) -> None:
        """There is none."""

    def _adapter_manager(self) -> Any:
        if self.adapters.manager is None:
            raise ValueError("LoRA adapters need --enable-lora.")
        return self.adapters.manager

    def add_lora(self, lora_request: Any) -> bool:
        return bool(self._adapter_manager().add_adapter(lora_request))

    def remove_lora(self, lora_id: int) -> bool:
        return bool(self._adapter_manager().remove_adapter(lora_id))

    def pin_lora(self, lora_id: int) -> bool:
        return bool(self._adapter_manager().pin_adapter(lora_id))

    def list_loras(self) -> set[int]:
        return set(self._adapter_manager().list_adapters())

    def stats(self) -> dict[str, Any]:
        """For `collective_rpc`."""
        return tpu.stats() | {
            "memory_reserved": tpu.memory_reserved(),
            "batches_in_python": self.runner.batches_in_python,
        }
