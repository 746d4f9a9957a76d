"""A training step on a table of 10 million rows, against one on 100,000."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch.tpu import embedding

SMALL, LARGE, WIDTH, BATCH, BAG = 100_000, 10_000_000, 16, 1024, 8
AIM, ROUNDS, STEPS = 1.2, 7, 20


def stock(kind: type, rows: int) -> Callable[[torch.Tensor], None]:
    table = torch.nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=True, device="tpu")
    optimizer = kind(table.parameters(), lr=0.01)

    def step(ids: torch.Tensor) -> None:
        table(ids).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def sharded(kind: type, rows: int) -> Callable[[torch.Tensor], None]:
    table = embedding.ShardedEmbeddingBag(rows, WIDTH, kind())
    return lambda ids: table(ids).square().mean().backward()


def seconds(step: Callable[[torch.Tensor], None], rows: int) -> float:
    start = time.perf_counter()
    for _ in range(STEPS):
        step(torch.randint(rows, (BATCH, BAG)).to("tpu"))
    torch.tpu.synchronize()
    return (time.perf_counter() - start) / STEPS


def main() -> None:
    tables = {
        f"`nn.EmbeddingBag`, {kind.__name__}": functools.partial(stock, kind)
        for kind in (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)
    } | {
        f"`ShardedEmbeddingBag`, {kind.__name__}": functools.partial(sharded, kind)
        for kind in (embedding.SGD, embedding.Adagrad, embedding.Adam)
    }
    print(
        f"| Table | {SMALL:,} rows, ms | {LARGE:,} rows, ms | Ratio (aim {AIM}) |\n"
        "|---|---|---|---|"
    )
    for name, make in tables.items():
        steps = {rows: make(rows) for rows in (SMALL, LARGE)}
        rounds = [[seconds(step, rows) for rows, step in steps.items()] for _ in range(ROUNDS + 2)]
        small, large = (statistics.median(each) for each in zip(*rounds[2:], strict=True))
        print(f"| {name} | {small * 1e3:.1f} | {large * 1e3:.1f} | {large / small:.2f} |")


if __name__ == "__main__":
    main()
