"""Two places in PyTorch's Python code that need to know of us, once the device is in use."""

import torch
from torch import _tensor_str
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_torus import _C


def _cut_after_step(*_: object) -> None:
    # The update starts at once, and its programs are the same whether or not a read follows.
    if not torch.compiler.is_compiling():
        _C.flush()


def _print_from_the_host() -> None:
    # Formatting runs dozens of ops whose shapes depend on the data, and each would compile.
    format_values = _tensor_str._tensor_str

    def format_on_host(tensor: torch.Tensor, indent: int) -> str:
        on_host = tensor.cpu() if tensor.device.type == "tpu" else tensor
        return str(format_values(on_host, indent))  # type: ignore[no-untyped-call]

    _tensor_str._tensor_str = format_on_host


def install() -> None:
    register_optimizer_step_post_hook(_cut_after_step)
    _print_from_the_host()
