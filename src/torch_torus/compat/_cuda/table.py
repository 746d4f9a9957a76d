"""What CUDA's names mean under the switch. One that `torch.tpu` also has means the same."""

from collections.abc import Callable

import torch

from torch_torus import tpu
from torch_torus.compat._cuda import devices

TOLD_THE_TRUTH = [
    "torch",
    "torch_torus",
    "functorch",
    "helion",
    "torchvision.ops",  # It would compile `roi_align`, to be deterministic.
    "transformers.generation.continuous_batching",  # It would capture CUDA graphs.
]
"""These see "tpu" and no GPU. All other code sees "cuda"."""

IS_THERE_A_GPU: dict[str, tuple[Callable[[], object], object]] = {
    "torch.cuda:is_available": (tpu.is_available, False),
    "torch.cuda:is_initialized": (tpu.is_initialized, False),
    "torch.cuda:device_count": (devices.device_count, 0),
    "torch.distributed:is_nccl_available": (tpu.is_available, False),
}
"""With the answer for scripts, and the true one."""

REPLACED: dict[str, object] = {
    "torch:get_autocast_gpu_dtype": lambda: torch.get_autocast_dtype("tpu"),
    "torch:set_autocast_gpu_dtype": lambda dtype: torch.set_autocast_dtype("tpu", dtype),
    "torch.cuda:get_device_capability": devices.get_device_capability,
    "torch.cuda:get_device_properties": devices.get_device_properties,
    "torch.cuda:set_device": devices.set_device,
    "torch.cuda:set_rng_state_all": devices.set_rng_state_all,
    "torch.cuda:_exchange_device": devices.exchange_device,
    # Dynamo needs the two to be different objects.
    "torch.cuda:_maybe_exchange_device": lambda index: devices.exchange_device(index),
    # It would fetch kernels for CUDA from the Hub, unasked.
    "transformers.integrations.hub_kernels:_kernels_enabled": lambda: False,
    "transformers.utils.import_utils:is_kernels_available": lambda *_, **__: False,
}

TAKES_A_DEVICE_TYPE = [
    "torch.amp.autocast_mode:_cast",
    "torch.amp.grad_scaler:GradScaler.__init__",
    "torch.distributed.device_mesh:DeviceMesh.__init__",
]
"""These keep the string, and later compare it with a tensor's."""

HARMLESS: dict[str, Callable[..., object] | None] = {
    "torch.cuda:make_graphed_callables": lambda callables, *_, **__: callables,
    "torch.cuda:set_sync_debug_mode": None,
    "torch.cuda:cudart": devices.Runtime,
    "torch.cuda.memory:_record_memory_history": None,
    "torch.cuda.memory:_set_allocator_settings": None,
    "torch.cuda.nvtx:mark": None,
    "torch.cuda.nvtx:range_end": None,
    "torch.cuda.nvtx:range_pop": None,
    "torch.cuda.nvtx:range_push": None,
    "torch.cuda.nvtx:range_start": None,
    "torch.cuda.profiler:start": None,
    "torch.cuda.profiler:stop": None,
}
"""They do nothing, or only give back what the script needs to go on."""

HARMLESS_CUDNN_SETTINGS = ["benchmark", "deterministic", "enabled"]

_COMPILE = "Run the step as it is, or under torch.compile."
_ATTENTION = "Use torch.nn.functional.scaled_dot_product_attention."
_KERNELS = "Use PyTorch's ops, or write the kernel in Pallas with torch.tpu.pallas."
_MEMORY = "Use torch.cuda.memory_stats(), or `torus plan` to see what holds the memory."
_PROFILER = "Use torch.profiler."

REFUSED = {
    "torch.cuda:CUDAGraph": _COMPILE,
    "torch.cuda:graph": _COMPILE,
    "torch.cuda:graph_pool_handle": _COMPILE,
    "torch.cuda:ExternalStream": "Use torch.cuda.Stream().",
    "torch.cuda:MemPool": "Leave it out.",
    "torch.cuda:clock_rate": _PROFILER,
    "torch.cuda:power_draw": _PROFILER,
    "torch.cuda:temperature": _PROFILER,
    "torch.cuda:utilization": _PROFILER,
    "torch.cuda:device_memory_used": _MEMORY,
    "torch.cuda:memory_snapshot": _MEMORY,
    "torch.cuda:memory_usage": _MEMORY,
    "torch.cuda.memory:_dump_snapshot": _MEMORY,
    "torch.cuda.memory:_snapshot": _MEMORY,
    "torch.cuda.jiterator:_create_jit_fn": _KERNELS,
}

REFUSED_DEEPER = {
    "torch.cuda:_lazy_init": (
        "This call",
        'Use torch.tpu. If it names a torch.device("cuda"), make that after enable_cuda().',
    ),
    "torch.utils.cpp_extension:_join_cuda_home": ("An extension in CUDA", _KERNELS),
    "triton.runtime.jit:JITFunction.run": ("A Triton kernel", _KERNELS),
    "transformers.modeling_utils:PreTrainedModel._flash_attn_can_dispatch": (
        "FlashAttention",
        'Use attn_implementation="sdpa".',
    ),
}
"""What many calls come to, each with what the user would call it."""

ABSENT = {
    "apex": "Use torch.amp, and PyTorch's optimizers with fused=True.",
    "causal_conv1d": _KERNELS,
    "flash_attn": _ATTENTION,
    "flash_attn_interface": _ATTENTION,
    "mamba_ssm": _KERNELS,
    "transformer_engine": "Use torch.nn under bfloat16 autocast.",
    "triton": _KERNELS,
    "xformers": _ATTENTION,
}
"""They seem not to be installed, so that a library takes its path without them."""
