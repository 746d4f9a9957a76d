"""What vLLM asks of a platform, and what Torus refuses. None of it opens the device."""

import os
from typing import Any, ClassVar

import torch
from vllm.exceptions import VLLMValidationError
from vllm.platforms.interface import Platform, PlatformEnum
from vllm.version import __version__

from torch_torus import tpu
from torch_torus.vllm import VERSION

_SEEDED = "seeded:"
_UNSUPPORTED_OPTIONS = (
    "prompt_logprob_token_ids",
    "thinking_token_budget",
    "trace_decode_token_ids",
)


def _unsupported_settings(config: Any) -> list[str]:
    model, parallel = config.model_config, config.parallel_config
    media = model.multimodal_config
    is_asked_for = {
        "models that do not generate text": model.runner_type != "generate",
        "encoder-decoder models": model.is_encoder_decoder,
        "models with a recurrent state": model.is_hybrid or model.is_attention_free,
        # Given token ids, vLLM's model leaves out the embeddings of each layer.
        "Gemma 3n": model.hf_text_config.model_type == "gemma3n_text",
        "images and sound (pass --language-model-only)": media and not media.language_model_only,
        "--speculative-config": config.speculative_config,
        "--diffusion-config": config.diffusion_config,
        "--watermark-config": config.watermark_config,
        "--kv-transfer-config": config.kv_transfer_config,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--nnodes": parallel.nnodes > 1,
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        "--kv-cache-dtype": config.cache_config.cache_dtype != "auto",
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb,
        "--logits-processors": model.logits_processors,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--enable-sleep-mode": model.enable_sleep_mode,
        "--return-sampling-mask": model.return_sampling_mask,
        "--enable-return-routed-experts": config.aux_output_config.enable_return_routed_experts,
        "--fully-sharded-loras": config.lora_config and config.lora_config.fully_sharded_loras,
        "--enable-lora on a mixture of experts": config.lora_config and model.is_moe,
    }
    return [name for name, value in is_asked_for.items() if value]


class TorusPlatform(Platform):
    _enum = PlatformEnum.OOT  # TPU would choose the paths of Google's plugin.
    device_name = device_type = "tpu"
    dispatch_key = "PrivateUse1"
    dist_backend = "tpu_dist"
    simple_compile_backend = "tpu"
    supported_quantization: ClassVar[list[str]] = ["int8"]

    @classmethod
    def import_kernels(cls) -> None:
        """There are none of vLLM's own."""

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        if __version__.partition("+")[0] != VERSION:
            raise RuntimeError(
                f"Torus serves with vLLM {VERSION}, and this is {__version__}. "
                "Run `torus install-vllm`."
            )
        from torch_torus.vllm import int8  # noqa: F401  It registers itself.

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.model_config is None:
            return
        if unsupported := _unsupported_settings(vllm_config):
            raise ValueError(f"Torus does not support {', or '.join(unsupported)}.")
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "torch_torus.vllm.worker.Worker"
        if tpu.is_initialized():  # A forked worker could not use the device.
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """The worker chooses it, since it knows the device."""

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        for name in _UNSUPPORTED_OPTIONS:
            if getattr(params, name, None) is not None:
                raise VLLMValidationError(f"Torus does not support {name}.", parameter=name)
        # Blocks that were worked out in other shapes differ in their last bits.
        salt = processed_inputs.get("cache_salt") or ""
        if params.seed is not None:
            processed_inputs["cache_salt"] = _SEEDED + salt.removeprefix(_SEEDED)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: object, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        from torch_torus.vllm.attention import Backend

        # vLLM itself names Triton's for a model that FlashAttention cannot take, such as Gemma 4.
        if selected_backend not in (None, AttentionBackendEnum.TRITON_ATTN):
            raise ValueError("Torus does not support --attention-backend: it has its own.")
        needs = attn_selector_config._asdict()
        if reasons := Backend.validate_configuration(device_capability=None, **needs):
            raise ValueError(f"Torus cannot run this model's attention: {', '.join(reasons)}.")
        return "torch_torus.vllm.attention.Backend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "torch_torus.vllm.lora.Products"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return tpu.get_device_name() if tpu.is_initialized() else "tpu"

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        tpu.set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        tpu.manual_seed_all(seed)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def inference_mode(cls) -> torch.no_grad:
        return torch.no_grad()
