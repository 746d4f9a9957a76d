"""LoRA adapters. Which of them a token takes is data, and loading one compiles nothing."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.lora.layers import LoRAMapping
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.models import supports_lora


class Products:
    """What vLLM's layers call. They keep their adapters on the host, where `copies` has the
    device's."""

    def __init__(self, *_: object, **__: object) -> None:
        self.copies: dict[Tensor, Tensor] = {}
        self.slots: Tensor
        """For each row, the place of its adapter, or -1."""
        self.slots_by_id: dict[int, int] = {}

    @property
    def _embeddings_indices(self) -> Tensor:
        return self.slots.clamp(min=0)

    def update_metadata(self, _: object, ids: list[int | None], *__: object) -> None:
        self.slots_by_id = {each: slot for slot, each in enumerate(ids) if each is not None}

    def _expanded(self, shrunk: Tensor, stacked_b: Tensor) -> Tensor:
        """From [rows, slots or 1, rank]. All slots are one product, with the others' ranks at 0."""
        b = self.copies[stacked_b][:, 0]
        is_own = self.slots[:, None] == torch.arange(len(b), dtype=torch.int32, device="tpu")
        own = torch.where(is_own[:, :, None], shrunk, 0)
        return F.linear(own.flatten(1), b.transpose(0, 1).flatten(1))

    def _product(self, x: Tensor, stacked_a: Tensor, stacked_b: Tensor) -> Tensor:
        a = self.copies[stacked_a]
        shrunk = F.linear(x.to(a.dtype), a.flatten(0, 2)).view(len(x), len(a), -1)
        return self._expanded(shrunk, stacked_b)

    def add_lora_linear(
        self, y: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], *_: object
    ) -> None:
        y += torch.cat([self._product(x, *pair) for pair in zip(a, b, strict=True)], 1)

    def add_lora_embedding(self, y: Tensor, shrunk: Tensor, b: Tensor, **_: object) -> None:
        y += self._expanded(shrunk[:, None], b)

    def add_lora_logits(self, y: Tensor, x: Tensor, a: Tensor, b: Tensor, *_: object) -> None:
        change = self._product(x, a, b)
        y[:, : change.shape[1]] += change


class _Manager(LRUCacheWorkerLoRAManager):
    def _load_adapter(self, request: Any) -> Any:
        """A row is multiplied by every adapter, so NaN in one would reach all requests."""
        adapter = super()._load_adapter(request)
        for name, weights in adapter.loras.items():
            if not (weights.lora_a.isfinite().all() and weights.lora_b.isfinite().all()):
                raise ValueError(f"The adapter {request.lora_name} is not finite in {name}.")
        return adapter


class Adapters:
    """With LoRA off, it does nothing."""

    def __init__(self, model: Any, config: Any) -> None:
        self._products = Products()
        self._uploaded: dict[Tensor, int] = {}
        self.manager: Any = None
        if config.lora_config is None:
            return
        if not supports_lora(model):
            raise ValueError(f"vLLM's {type(model).__name__} takes no LoRA adapters.")
        self.manager = _Manager(config, torch.device("tpu"), model.embedding_modules)
        self.manager.create_lora_manager(model, config)
        for layer in self.manager._adapter_manager.modules.values():
            self._products = layer.punica_wrapper
            # vLLM writes slices of any rank, and each would be a program.
            for name in "lora_a_stacked", "lora_b_stacked":
                stacked = getattr(layer, name)
                is_one = isinstance(stacked, Tensor)
                on_host = self._on_host(stacked) if is_one else tuple(map(self._on_host, stacked))
                setattr(layer, name, on_host)
        self.activate(set())

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._products.copies.values())

    def _on_host(self, stacked: Tensor) -> Tensor:
        on_host = torch.zeros_like(stacked, device="cpu")
        self._products.copies[on_host] = stacked
        return on_host

    def activate(self, requests: set[Any]) -> None:
        if self.manager is None:
            return
        self.manager.set_active_adapters(requests, LoRAMapping((), ()))
        for on_host, on_device in self._products.copies.items():
            if self._uploaded.get(on_host) != on_host._version:
                on_device.copy_(on_host)
                self._uploaded[on_host] = on_host._version

    def slot_of(self, request: Any) -> int:
        return self._products.slots_by_id[request.lora_int_id] if request else -1

    @contextlib.contextmanager
    def chosen(self, slots: Tensor) -> Iterator[None]:
        """A tensor that outlived the call would be one more result of its programs."""
        self._products.slots = slots
        try:
            yield
        finally:
            del self._products.slots
