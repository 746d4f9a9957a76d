"""A small language model's first steps, beside the CPU's."""

import functools
import itertools

import torch
from torch import nn

from torch_torus import tpu
from torch_torus._selftest.compare import Check, require_close

_WORDS, _WIDTH = 256, 128


def _losses(device: str, lengths: list[int], compiled: bool, autocast: bool) -> torch.Tensor:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(_WIDTH, 2, 256, 0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(_WORDS, _WIDTH), *layers, nn.Linear(_WIDTH, _WORDS))
    text = torch.randint(_WORDS, (4, max(lengths) + 1))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-3)
    forward = torch.compile(model) if compiled and device == "tpu" else model
    losses = []
    for length in lengths:
        words, targets = text[:, :length].to(device), text[:, 1 : length + 1].to(device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(forward(words).flatten(0, 1), targets.flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def _train(lengths: list[int], compiled: bool = False, autocast: bool = False) -> str:
    ours, expected = (_losses(device, lengths, compiled, autocast) for device in ("tpu", "cpu"))
    found = require_close(ours, expected, 2e-2 if autocast else 1e-3)
    return f"{found}; {tpu.stats()['compiles']} compiles"


_STEADY = list(itertools.repeat(32, 8))
CHECKS: dict[str, Check] = {
    "eager": functools.partial(_train, _STEADY),
    "compiled": functools.partial(_train, _STEADY, compiled=True),
    "bfloat16": functools.partial(_train, _STEADY, autocast=True),
    "changing-lengths": functools.partial(_train, list(range(33, 45))),
}
