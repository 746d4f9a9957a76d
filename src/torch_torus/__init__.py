"""Torus: a PyTorch backend for TPUs. Its interface is the device "tpu" and `torch.tpu`.

`import torch` loads it. On a machine with a GPU and no TPU, import this package to turn it on.
"""

from torch_torus import _activation

__all__: list[str] = []

_activation.activate()
