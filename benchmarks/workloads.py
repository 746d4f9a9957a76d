"""What is timed. Each workload takes a device, and returns a step that yields one number."""

import torch
from torch import nn


def dispatch(device):
    """300 ops on 2 x 2 tensors and one read."""
    start = torch.full((2, 2), 0.5).to(device)
    scale = torch.full((2, 2), 0.99).to(device)

    def step():
        x = start
        for _ in range(150):
            x = x * scale + start
        return x.cpu()[0, 0].item()

    return step


def elementwise(device):
    """30 elementwise ops on 2048 x 2048."""
    start = torch.rand(2048, 2048).to(device)

    def step():
        x = start
        for _ in range(10):
            x = (x * 0.9 + start).relu()
        return x[0, 0].item()

    return step


def _training(model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def mlp(device):
    """An AdamW step of 4 layers of 128, with a batch of 64."""
    layers = [module for _ in range(4) for module in (nn.Linear(128, 128), nn.ReLU())]
    model = nn.Sequential(*layers[:-1]).to(device)
    x, y = torch.randn(64, 128).to(device), torch.randn(64, 128).to(device)
    return _training(model, lambda: nn.functional.mse_loss(model(x), y))


def distilgpt2(device):
    """An AdamW step on 4 x 128 tokens, without dropout, so that all devices agree."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    tokens = torch.randint(model.config.vocab_size, (4, 128)).to(device)
    model.to(device).eval()
    return _training(model, lambda: model(tokens, labels=tokens).loss)


# With how many steps make one timed sample.
WORKLOADS = {dispatch: 50, elementwise: 3, mlp: 50, distilgpt2: 1}
