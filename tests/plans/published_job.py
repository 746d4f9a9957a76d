"""One of the published jobs, with FSDP2. It is only for rehearsals: offloading is pretended."""

import functools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from published import JOBS
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.tpu import ops
from torch.utils.checkpoint import checkpoint

STAGES = ("qkv", "attend", "out", "up", "down")
TOKENS_IN_A_CHUNK = 2048
linear = functools.partial(nn.Linear, bias=False)


def rotated(x):
    size = x.shape[-1]
    rates = 1e4 ** -(torch.arange(0, size, 2, device=x.device) / size)
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def offloading(tensors):
    """What is saved of these leaves the device, and comes back at no cost."""
    wanted = {id(x) for x in tensors}

    def pack(x):
        return (x.shape, x.dtype) if id(x) in wanted else x

    def unpack(saved):
        is_away = isinstance(saved, tuple)
        return torch.empty(saved[0], dtype=saved[1], device="tpu").normal_() if is_away else saved

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class Experts(nn.Module):
    def __init__(self, width, count, chosen, size):
        super().__init__()
        self.router, self.chosen = linear(width, count), chosen
        self.gate, self.up = (nn.Parameter(torch.empty(count, width, size)) for _ in range(2))
        self.down = nn.Parameter(torch.empty(count, size, width))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(1).topk(self.chosen)
        order = choices.flatten().argsort()
        sizes = F.one_hot(choices.flatten(), len(self.up)).sum(0)
        rows = tokens[order // self.chosen]
        gate, up = (ops.ragged_dot(rows, each, sizes) for each in (self.gate, self.up))
        results = ops.ragged_dot(F.silu(gate) * up, self.down, sizes)[order.argsort()]
        return (results.unflatten(0, weights.shape) * weights[..., None]).sum(1).view_as(x)


class Layer(nn.Module):
    """Each stage takes and gives the residual stream, and then its own tensors."""

    def __init__(self, job, number):
        super().__init__()
        self.job, model = job, job.model
        width, size, mlp = model.width, model.head_size, model.mlp
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        heads = model.heads, model.key_heads, model.key_heads
        self.projections = nn.ModuleList(linear(width, count * size) for count in heads)
        self.mix = linear(model.heads * size, width)
        self.experts = None
        if model.experts and number > 0:
            count, chosen, shared, each = model.experts
            self.experts, mlp = Experts(width, count, chosen, each), shared * each
        self.widen = nn.ModuleList(linear(width, mlp) for _ in range(1 + model.gated))
        self.narrow = linear(mlp, width)

    def qkv(self, x):
        normed, size = self.norms[0](x), self.job.model.head_size
        return x, *(
            each(normed).unflatten(2, (-1, size)).transpose(1, 2) for each in self.projections
        )

    def attend(self, x, q, k, v):
        if self.job.plain_attention:
            mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        else:
            mixed = ops.splash_sdpa(rotated(q), rotated(k), v, enable_gqa=True)
        return x, mixed.transpose(1, 2).flatten(2)

    def out(self, x, mixed):
        return (x + self.mix(mixed),)

    def up(self, x):
        normed = self.norms[1](x)
        wide = [each(normed) for each in self.widen]
        return x + self.experts(normed) if self.experts else x, *wide

    def down(self, x, first, second=None):
        return (x + self.narrow(first.relu() if second is None else F.silu(first) * second),)

    def run(self, stages, *state):
        for stage in stages:
            state = getattr(self, stage)(*state)
        return state

    def forward(self, x):
        state, stages, source = (x,), [], "input"
        away = []
        for stage in STAGES:
            stages.append(stage)
            if stage in self.job.kept or stage == STAGES[-1]:
                away += state if source in self.job.offloaded else []
                with offloading(away):
                    state = checkpoint(self.run, stages, *state, use_reentrant=False)
                stages, source = [], stage
        return state[0]


class Transformer(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, model = job, job.model
        self.embedding = nn.Embedding(model.words, model.width)
        self.layers = nn.Sequential(*(Layer(job, number) for number in range(model.layers)))
        self.norm, self.head = nn.RMSNorm(model.width), linear(model.width, model.words)
        if model.tied:
            self.head.weight = self.embedding.weight

    def chunk_loss(self, x, targets):
        return F.cross_entropy(self.head(x), targets)

    def forward(self, ids):
        """The loss, and whatever else the framework's model returns."""
        x, targets = self.norm(self.layers(self.embedding(ids))).flatten(0, 1), ids.flatten()
        if self.job.framework == "MaxText":
            return (self.chunk_loss(x, targets),)
        if self.job.framework == "torch_xla":
            logits = self.head(x).float()
            return F.cross_entropy(logits, targets), logits
        # It never stores the logits.
        chunks = zip(x.split(TOKENS_IN_A_CHUNK), targets.split(TOKENS_IN_A_CHUNK), strict=True)
        return (sum(checkpoint(self.chunk_loss, *each, use_reentrant=False) for each in chunks),)


def train(job):
    dist.init_process_group()
    with torch.device("meta"):
        model = Transformer(job).to(torch.bfloat16 if job.bfloat16_weights else torch.float32)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    # TorchTitan gathers a layer at a time. XLA's partitioner gathers each weight as it is needed.
    parts = list(model.layers)
    if job.framework != "torch_tpu":
        alone = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Embedding)]
        parts[:0] = alone[1:-1] if job.model.tied else alone
    for part in *parts, model:
        fully_shard(part, mp_policy=policy, reshard_after_forward=not job.stays_gathered)
    with torch.no_grad():
        for parameter in model.to_empty(device="tpu").parameters():
            parameter.to_local().normal_()
    if job.optimizer == "AdamW":
        optimizer = torch.optim.AdamW(model.parameters())
    else:  # PyTorch's Adafactor reads norms on the host. Its state is next to nothing, as is SGD's.
        optimizer = torch.optim.SGD(model.parameters())
    while True:
        ids = torch.randint(job.model.words, (job.batch // dist.get_world_size(), job.length))
        with torch.tpu.distributed.spmd_safe():
            results = model(ids.to("tpu"))
            results[0].backward()
            del results
            optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train(JOBS[sys.argv[1]])
