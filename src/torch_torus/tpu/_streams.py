"""Streams and events. A device runs work in the order of recording, whatever its stream."""

from typing import Any

import torch
from torch.types import Device

from torch_torus.tpu._devices import current_device, index_of, set_device


class _OnTpu(type):
    """PyTorch's methods refuse subclasses of its streams and events, so ours make plain ones."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), cls.__bases__) and instance.device.type == "tpu"


class Stream(torch.Stream, metaclass=_OnTpu):
    """A label for work, so that code written for several CUDA streams runs unchanged."""

    def __new__(cls, device: Device = None, priority: int = 0) -> Any:
        return torch.Stream(torch.device("tpu", index_of(device)), priority=priority)


class Event(torch.Event, metaclass=_OnTpu):
    """A point in a device's work. Recording one with `enable_timing` cuts the queue there."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Any:
        if interprocess:
            raise NotImplementedError("A TPU event cannot be shared between processes.")
        return torch.Event("tpu", enable_timing=enable_timing)


def current_stream(device: Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(index_of(device))


def default_stream(device: Device = None) -> torch.Stream:
    found = current_stream(device)
    return torch.Stream(stream_id=0, device_index=found.device_index, device_type=found.device_type)


def set_stream(stream: torch.Stream | None) -> None:
    """Makes `stream` and its device this thread's current ones."""
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    """A context in which `stream` is the current one. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._outer: list[tuple[int, torch.Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_device(), current_stream(self.stream.device)))
            set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        if self.stream is not None:
            device, previous = self._outer.pop()
            set_stream(previous)
            set_device(device)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def is_current_stream_capturing() -> bool:
    return False
