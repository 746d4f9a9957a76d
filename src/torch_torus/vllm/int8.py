"""`--quantization int8`: an ordinary checkpoint's weights, rounded as they load.

Each output has a scale of its own. They load on the host, so the device never holds them whole.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from torch_torus.vllm.experts import Experts


def _rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Its scales are in its own dtype, and it is rounded against those."""
    scales = (weight.abs().amax(-1) / 127).clamp(min=torch.finfo(weight.dtype).tiny)
    return (weight.float() / scales[..., None]).round().clamp(-127, 127).to(torch.int8), scales


def _replace(layer: nn.Module, name: str, integers: Tensor, scales: Tensor) -> None:
    """As buffers, since vLLM returns to the host any parameter that it found there."""
    delattr(layer, name)
    layer.register_buffer(name, integers.contiguous())
    layer.register_buffer(f"{name}_scales", scales)


class _Linear(UnquantizedLinearMethod):
    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        with torch.device("cpu"):
            super().create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        _replace(layer, "weight", *_rounded(layer.weight.data))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        y = torch._weight_int8pack_mm(rows, layer.weight, layer.weight_scales)
        return (y if bias is None else y + bias).view(*x.shape[:-1], -1)


class _Experts(Experts):
    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        with torch.device("cpu"):
            super().create_weights(*args, **kwargs)

    def store(self, layer: Any, name: str, weight: Tensor) -> None:
        integers, scales = _rounded(weight)
        _replace(layer, name, integers.mT, scales)

    def product(
        self, layer: Any, name: str, rows: Tensor, experts: Tensor, sizes: Tensor
    ) -> Tensor:
        scales: Tensor = getattr(layer, f"{name}_scales")
        return super().product(layer, name, rows, experts, sizes) * scales[experts]


@register_quantization_config("int8")
class Int8(QuantizationConfig):
    def get_name(self) -> str:
        return "int8"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: object) -> "Int8":
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> object:
        if isinstance(layer, RoutedExperts):
            return _Experts(layer.moe_config)
        # A router is small, and its rounding would send tokens to other experts.
        return _Linear() if isinstance(layer, LinearBase) and not prefix.endswith("gate") else None
