"""Mixtures of experts, as grouped products whose sizes are data."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from torch_torus.tpu import ops

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


@UnquantizedFusedMoEMethod.register_oot
class Experts(UnquantizedFusedMoEMethod):
    is_monolithic = True  # The routing is ours too, since vLLM's needs its CUDA kernels.

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        unsupported = {
            f"the activation {layer.activation.value}": layer.activation.value not in _GATES,
            "biases": self.moe.has_bias,
            "a limit on the gate": layer.swiglu_limit is not None,
            "routing weights on the input": layer.apply_router_weight_on_input,
        }
        if names := [name for name, is_there in unsupported.items() if is_there]:
            raise ValueError(f"Torus cannot run this model's experts: they have {names[0]}.")
        super().create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in "w13_weight", "w2_weight":
            self.store(layer, name, getattr(layer, name).data)

    def store(self, layer: Any, name: str, weight: Tensor) -> None:
        setattr(layer, name, nn.Parameter(weight.mT.contiguous(), requires_grad=False))

    def product(
        self, layer: Any, name: str, rows: Tensor, experts: Tensor, sizes: Tensor
    ) -> Tensor:
        return ops.ragged_dot(rows, getattr(layer, name), sizes)

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        shares, chosen = select_experts(
            x,
            router_logits.float(),
            layer.top_k,
            layer.use_grouped_topk,
            layer.renormalize,
            layer.topk_group,
            layer.num_expert_group,
            layer.custom_routing_function,
            layer.scoring_func,
            layer.routed_scaling_factor,
            layer.e_score_correction_bias,
        )
        experts, order = chosen.flatten().sort(stable=True)
        everyone = torch.arange(layer.global_num_experts, dtype=experts.dtype, device="tpu")
        sizes = (experts == everyone[:, None]).sum(1, dtype=torch.int32)
        rows = x[order // layer.top_k]
        gate, up = self.product(layer, "w13_weight", rows, experts, sizes).chunk(2, 1)
        hidden = _GATES[layer.activation.value](gate) * up
        results = self.product(layer, "w2_weight", hidden, experts, sizes)
        by_token = torch.empty_like(results).index_copy_(0, order, results).view(*shares.shape, -1)
        mixed: Tensor = (by_token * shares[:, :, None]).sum(1).to(x.dtype)
        return mixed
