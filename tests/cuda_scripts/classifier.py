"""Starts a worker for each GPU itself, in the older style. With no GPU, it takes the CPU."""

import json
import tempfile

import torch
import torch.distributed as dist
from torch import nn


def work(index, count, meeting):
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(1)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
    if on_gpu:
        dist.init_process_group("nccl", f"file://{meeting}", rank=index, world_size=count)
        model = nn.parallel.DistributedDataParallel(model.to(index), device_ids=[index])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.cuda.amp.GradScaler(enabled=on_gpu)
    labels_type = torch.cuda.LongTensor if on_gpu else torch.LongTensor

    losses = []
    for _ in range(4):
        images, labels = (
            x.chunk(count)[index] for x in (torch.randn(8, 1, 6, 6), torch.randint(3, (8,)))
        )
        images = images.cuda(index, non_blocking=True) if on_gpu else images
        loss = nn.functional.cross_entropy(model(images), labels.type(labels_type))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if on_gpu:
            dist.all_reduce(loss := loss.detach())
        losses.append(loss.item() / count)
    if index == count - 1:
        print(json.dumps({"losses": losses, "place": repr(loss.device)}))
    if on_gpu:
        dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if gpus := torch.cuda.device_count():
            torch.multiprocessing.spawn(work, (gpus, f"{folder}/meeting"), nprocs=gpus)
        else:
            work(0, 1, None)
