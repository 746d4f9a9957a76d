"""Accelerate, PEFT, and transformers' Trainer."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from torch_torus import _integrations, _platforms, _settings
from torch_torus.tpu import get_device, get_rng_state, is_initialized, set_rng_state


def join_the_ranks(module: Any) -> None:
    """Under torchrun, Accelerate would let each rank train a model of its own."""
    state, kinds = module.PartialState, module.DistributedType
    prepare_backend, set_device = state._prepare_backend, state.set_device

    @functools.wraps(prepare_backend)
    def with_our_backend(
        self: Any, cpu: bool = False, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any]:
        backend, kind = prepare_backend(self, cpu, *args, **kwargs)
        if cpu or kind != kinds.NO or int(os.environ.get("LOCAL_RANK", -1)) < 0:
            return backend, kind
        _integrations.check_version("accelerate")
        self.device = self.device or get_device()
        # Its kinds are an enumeration, and this one means plain torch.distributed.
        return backend or "tpu_dist", kinds.MULTI_GPU

    @functools.wraps(set_device)
    def with_notice(self: Any) -> None:
        set_device(self)
        if self.device.type == "tpu" and not _platforms.is_tpu() and not _settings.platform():
            _integrations.warn_once(
                'Trainer and Accelerate use "tpu" by themselves, which here is XLA\'s CPU plugin. '
                "For PyTorch's own CPU, pass use_cpu=True or cpu=True, or set "
                "TORCH_DEVICE_BACKEND_AUTOLOAD=0."
            )

    state._prepare_backend, state.set_device = with_our_backend, with_notice


def keep_random_state(module: Any) -> None:
    """Trainer's checkpoints have the generators of a fixed list of devices."""
    trainer = module.Trainer
    save, load = trainer._save_rng_state, trainer._load_rng_state

    def file_in(self: Any, folder: str) -> Path:
        return Path(folder, f"rng_state_tpu_{self.args.process_index}.pth")

    @functools.wraps(save)
    def save_ours_too(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if self.args.device.type == "tpu":
            _integrations.check_version("transformers")
            torch.save({"version": 1, "state": get_rng_state()}, file_in(self, output_dir))

    @functools.wraps(load)
    def load_ours_too(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        if checkpoint is not None and file_in(self, checkpoint).exists():
            set_rng_state(torch.load(file_in(self, checkpoint))["state"])

    trainer._save_rng_state, trainer._load_rng_state = save_ours_too, load_ours_too


def stay_on_the_cpu(module: Any) -> None:
    """PEFT loads adapters onto the accelerator, even for a program that has nothing else there."""
    infer_device = module.infer_device

    @functools.wraps(infer_device)
    def if_in_use() -> Any:
        device = infer_device()
        return "cpu" if device == "tpu" and not is_initialized() else device

    module.infer_device = if_in_use
