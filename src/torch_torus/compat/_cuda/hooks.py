"""Autocast, process groups and the profiler, which need more than another name."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity

from torch_torus import _process_group
from torch_torus._integrations import autocast
from torch_torus.compat._cuda import notices


def _adapt_autocast() -> None:
    # Code that was written for CUDA's default may call `.numpy()`, which bfloat16 does not have.
    autocast.default_to(torch.float16)
    initialize = torch.autocast.__init__

    @functools.wraps(initialize)
    def for_our_device(
        self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "tpu" and dtype is None and not torch.is_autocast_enabled("tpu"):
            dtype = torch.bfloat16
        initialize(self, "tpu" if device_type == "cuda" else device_type, dtype, *args, **kwargs)
        if device_type == "cuda" and self._enabled and self.fast_dtype == torch.float16:
            notices.note("autocast used float16, though a TPU is made for dtype=torch.bfloat16")

    torch.autocast.__init__ = for_our_device  # type: ignore[method-assign]


def _adapt_process_groups() -> None:
    _process_group.register("nccl")
    config: Any = dist.distributed_c10d.BackendConfig
    parse = config.__init__

    @functools.wraps(parse)
    def with_our_device(self: Any, backend: str) -> None:
        parse(self, backend)
        served = self.device_backend_map.pop("cuda", None)
        if served is not None:  # Gloo too takes a GPU's tensors.
            self.device_backend_map["tpu"] = "tpu_dist" if served == "gloo" else served

    config.__init__ = with_our_device


def _ours(activity: Any) -> Any:
    return ProfilerActivity.PrivateUse1 if activity == ProfilerActivity.CUDA else activity


def _adapt_profiler() -> None:
    module: Any = torch.profiler.profiler
    parse, toggle = module._parse_activities, module._KinetoProfile.toggle_collection_dynamic

    def with_our_activity(given: Any) -> Any:
        activities, settings = parse(given)
        settings.pop(ProfilerActivity.CUDA, None)
        return set(map(_ours, activities)), settings

    module._parse_activities = with_our_activity
    module._KinetoProfile.toggle_collection_dynamic = lambda self, enable, activities: toggle(
        self, enable, list(map(_ours, activities))
    )


def _adapt_older_profiler() -> None:
    initialize = torch.autograd.profiler.profile.__init__

    @functools.wraps(initialize)
    def for_our_device(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("use_device") == "cuda":
            kwargs |= {"use_device": "tpu", "use_kineto": True}
        initialize(self, *args, **kwargs)

    torch.autograd.profiler.profile.__init__ = for_our_device  # type: ignore[method-assign]


def install() -> None:
    _adapt_autocast()
    _adapt_process_groups()
    _adapt_profiler()
    _adapt_older_profiler()
