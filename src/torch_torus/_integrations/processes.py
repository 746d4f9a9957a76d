"""Child processes: sending them tensors, and letting them run autograd after a fork."""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.autograd import Variable
from torch.multiprocessing import reductions

from torch_torus import _C


def _receive(pickled: bytes, index: int) -> torch.UntypedStorage:
    content: torch.Tensor = pickle.loads(pickled)
    if _C.in_forked_child():  # It cannot use the device.
        return content.untyped_storage()
    return content.to(f"tpu:{index}" if index < _C.device_count() else "tpu").untyped_storage()


def send_by_value() -> None:
    """PyTorch would move a storage to shared memory, which only the CPU's can be."""

    def reduce(storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "tpu":
            return reductions.reduce_storage(storage)  # type: ignore[no-untyped-call]
        content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()
        # Plain pickling puts the bytes in the message, so the sender need not outlive it.
        return _receive, (pickle.dumps(content), storage.device.index)

    ForkingPickler.register(torch.UntypedStorage, reduce)


def keep_autograd_forkable() -> None:
    """Until the device is opened: see `csrc/aten/autograd_threads.h`."""
    engine = Variable._execution_engine

    class BeforeFirstBackward(torch._C._ImperativeEngine):
        @property
        def run_backward(self) -> Any:
            _C.put_off_autograd_threads()
            Variable._execution_engine = engine
            return engine.run_backward

    Variable._execution_engine = BeforeFirstBackward()
