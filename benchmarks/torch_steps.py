"""The front ends that run a stock PyTorch loop: its own devices, torch-xla and Torus."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.worker import Timed
from benchmarks.workloads import Call, Chain, Decoding, Training


def _nothing() -> None:
    pass


@dataclass
class FrontEnd:
    device: str
    compiles: bool = False
    end_step: Callable[[], Any] = _nothing
    wait: Callable[[], Any] = _nothing
    needs_static_cache: bool = False

    def compiled(self, function: Any) -> Any:
        return torch.compile(function) if self.compiles else function

    def chain(self, work: Chain) -> Timed:
        start, run = work.start.to(self.device), self.compiled(work.run)

        def step() -> float:
            x = run(start)
            self.end_step()
            return float((x.cpu() if x.numel() < 100 else x)[0, 0].item())

        return Timed(step, self.wait)

    def call(self, work: Call) -> Timed:
        tensors = [tensor.to(self.device) for tensor in work.tensors]
        return Timed(lambda: work.function(*tensors).item(), self.wait)

    def update(self, work: Training) -> Callable[[], torch.Tensor]:
        model = work.model.to(self.device)
        batch = [tensor.to(self.device) for tensor in work.batch]
        fused = True if self.compiles else None
        optimizer = torch.optim.AdamW(model.parameters(), workloads.LEARNING_RATE, fused=fused)
        loss_of = self.compiled(work.loss)

        def update() -> torch.Tensor:
            with torch.autocast(self.device, torch.bfloat16) if work.autocasts else nullcontext():
                loss: torch.Tensor = loss_of(model, *batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            self.end_step()
            return loss

        return update

    def training(self, work: Training) -> Timed:
        update = self.update(work)
        return Timed(lambda: update().item(), self.wait)

    def decoding(self, work: Decoding) -> Timed:
        model, prompt = work.model.to(self.device), work.prompt.to(self.device)
        static = self.compiles or self.needs_static_cache
        count, mask = workloads.NEW_TOKENS, torch.ones_like(prompt)
        options = {"cache_implementation": "static", "disable_compile": True} if static else {}
        model.forward = self.compiled(model.forward)
        times: list[float] = []

        class Clock:
            """`generate` hands it the prompt, and then each token once that is on the host."""

            def put(self, _: torch.Tensor) -> None:
                times.append(time.perf_counter())

            def end(self) -> None:
                pass

        def step() -> list[int]:
            times.clear()
            tokens = model.generate(
                prompt,
                attention_mask=mask,
                max_new_tokens=count,
                do_sample=False,
                streamer=Clock(),
                **options,
            )
            return list(tokens.tolist()[0][-count:])

        if self.end_step is not _nothing:
            model.register_forward_hook(lambda *_: self.end_step())
        return Timed(step, self.wait, seconds=lambda: (times[-1] - times[1]) / (count - 1))

    def step(self, work: Call | Chain | Training | Decoding) -> Timed:
        if isinstance(work, Call):
            return self.call(work)
        if isinstance(work, Chain):
            return self.chain(work)
        return self.training(work) if isinstance(work, Training) else self.decoding(work)


def pytorch(work: Any, device: str = "cpu", compiles: bool = False) -> Timed:
    torch.backends.cudnn.allow_tf32 = False
    wait = torch.cuda.synchronize if device == "cuda" else _nothing
    return FrontEnd(device, compiles, wait=wait).step(work)


def torch_xla(work: Any, eager: bool) -> Timed:
    import torch_xla
    from torch_xla.core import xla_model

    torch_xla.experimental.eager_mode(eager)
    if isinstance(work, Training | Decoding):
        work.model.to("xla")
        # Moving a model to this device unties its weights.
        getattr(work.model, "tie_weights", _nothing)()
    end_step = _nothing if eager else torch_xla.sync
    return FrontEnd("xla", False, end_step, xla_model.wait_device_ops, True).step(work)


def torus(work: Any, mode: str = "fused", compiles: bool = False) -> Timed:
    torch.tpu.eager_mode = mode
    return FrontEnd("tpu", compiles, wait=torch.tpu.synchronize).step(work)


def torus_recording(work: Training) -> Timed:
    """All of the host's work for a step, with no program run."""
    from torch_torus import _C, _runtime

    _runtime.open_runtime(dry_run=True)
    update = FrontEnd("tpu").update(work)

    def step() -> None:
        update()
        _C.take_dry_launches(with_text=False)

    return Timed(step, torch.tpu.synchronize)


def torus_launches(work: Training, compiles: bool = False) -> Timed:
    """A bfloat16 step's programs, each with the bytes in use before it. `work` has only shapes."""
    from torch_torus import _C, _runtime

    _runtime.open_runtime(dry_run=True)
    work.model.to_empty(device="tpu")
    getattr(work.model, "tie_weights", _nothing)()
    work.batch = tuple(torch.zeros_like(x, device="cpu") for x in work.batch)
    update = FrontEnd("tpu", compiles).update(work)

    def step() -> list[tuple[str, int]]:
        update()
        torch.tpu.synchronize()
        return _C.take_dry_launches(with_text=True)

    return Timed(step)


def torus_among(work: Chain, tensors: int = 0, programs: int = 0) -> Timed:
    """With this many other tensors alive, and this many other programs in the cache."""
    torch.tpu.dynamic_shapes = False
    for size in range(programs):
        torch.arange(size + 2, device="tpu").cpu()
    alive = [torch.ones(2).to("tpu") for _ in range(tensors)]
    timed = torus(work)
    return Timed(timed.step, lambda: (timed.wait(), alive))


def one_pass(work: Decoding) -> Timed:
    """Reads as many bytes as the model's weights have, on all cores."""
    weights = torch.cat([weight.detach().flatten() for weight in work.model.parameters()])

    def step() -> None:
        weights.sum()

    return Timed(step)
