"""Streams and events. A device runs work in the order of recording, whatever its stream."""

from typing import Self

import torch
from torch.types import Device

from torch_torus.tpu._devices import current_device, index_of, set_device


class Stream(torch.Stream):
    """A label for work, so that code written for several CUDA streams runs unchanged."""

    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> Self:
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("tpu", index_of(device)), priority=priority)


class Event(torch.Event):
    """A point in a device's work. Recording one with `enable_timing` cuts the queue there."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Self:
        if interprocess:
            raise NotImplementedError("A TPU event cannot be shared between processes.")
        return super().__new__(cls, "tpu", enable_timing=enable_timing)


def current_stream(device: Device = None) -> Stream:
    found = torch.accelerator.current_stream(index_of(device))
    return Stream(
        stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type
    )


def default_stream(device: Device = None) -> Stream:
    found = current_stream(device)
    return Stream(stream_id=0, device_index=found.device_index, device_type=found.device_type)


def set_stream(stream: torch.Stream | None) -> None:
    """Makes `stream` and its device this thread's current ones."""
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    """A context in which `stream` is the current one. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._outer: list[tuple[int, Stream]] = []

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
