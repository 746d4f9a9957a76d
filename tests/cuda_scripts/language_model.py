"""Trains as a script for one GPU or for torchrun does. With no GPU, it takes the CPU."""

import contextlib
import json
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(24, 16), nn.Embedding(8, 16)
        self.mixed, self.norm, self.out = nn.Linear(16, 48), nn.LayerNorm(16), nn.Linear(16, 24)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.size(1), device=tokens.device))
        heads = [each.unflatten(2, (2, 8)).transpose(1, 2) for each in self.mixed(x).chunk(3, 2)]
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return self.out(self.norm(x))


device = "cuda" if torch.cuda.is_available() else "cpu"
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("nccl")
    device = f"cuda:{os.environ['LOCAL_RANK']}"
    torch.cuda.set_device(device)
on_gpu = "cuda" in device
torch.manual_seed(1)
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
narrow = "--narrow" in sys.argv and on_gpu and torch.cuda.is_bf16_supported()
region = torch.autocast("cuda", torch.bfloat16) if narrow else contextlib.nullcontext()

model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, fused=on_gpu)
trained = torch.compile(model) if "--compile" in sys.argv else model
if ranks > 1:
    trained = nn.parallel.DistributedDataParallel(trained, [int(os.environ["LOCAL_RANK"])])

losses = []
for _ in range(5):
    batch = ((torch.randint(24, (4, 1)) + torch.arange(9)) % 24).chunk(ranks)[rank]
    batch = batch.pin_memory().to(device, non_blocking=True) if on_gpu else batch
    if on_gpu:
        torch.cuda.nvtx.mark("step")
    with region:
        logits = trained(batch[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if ranks > 1:
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
    losses.append(loss.item())

if rank == 0:
    print(json.dumps({"losses": losses, "dtype": str(logits.dtype), "place": repr(logits.device)}))
if ranks > 1:
    dist.destroy_process_group()
