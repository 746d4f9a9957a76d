"""Attention over the paged cache."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder

from torch_torus.tpu import ops

_LANES = 128


class Places(NamedTuple):
    """Where a batch's tokens go in the cache, and which pages its sequences have."""

    blocks: Tensor
    offsets: Tensor
    page_table: Tensor
    lengths: Tensor
    starts: Tensor


def new_pages(layer: Any, count: int, page_size: int) -> Tensor:
    """A TPU would pad heads that do not fill its tiles, so those lie in one row."""
    heads, size = 2 * layer.num_kv_heads, layer.head_size
    fills_tiles = size % _LANES == 0 and (heads in (2, 4) or heads % 8 == 0)
    token = (heads, size) if fills_tiles else (heads * size,)
    return torch.zeros(count, page_size, *token, dtype=layer.kv_cache_torch_dtype, device="tpu")


class Attention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **others: object,
    ) -> None:
        for name, value in {"ALiBi": alibi_slopes, **others}.items():
            if value is not None:
                raise ValueError(f"Torus cannot run this model's attention: it has {name}.")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.soft_cap = scale, sliding_window, logits_soft_cap or None
        self.owns_pages = kv_sharing_target_layer_name is None

    def forward(
        self,
        layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pages: Tensor,
        places: Places,
        output: Tensor,
        **_: object,
    ) -> Tensor:
        if self.owns_pages:
            both = torch.stack([key, value], 2).reshape(-1, *pages.shape[2:])
            pages[places.blocks, places.offsets] = both
        attended = ops.paged_attention(
            query,
            pages,
            places.page_table,
            places.lengths,
            places.starts,
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
        )
        return output.copy_(attended)


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> Any:
        """The runner makes the `Places` itself."""
        return AttentionMetadataBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
