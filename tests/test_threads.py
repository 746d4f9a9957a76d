"""Threads lose no writes, and do not disturb each other's programs or errors."""

import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from faults import memory_limited_to, on_threads
from support import count, programs_loaded
from torch import nn

ROW_WRITES = {
    "number": lambda t, k: t.__setitem__(k, k + 1),
    "add_": lambda t, k: t[k].add_(k + 1),
    "upload": lambda t, k: t[k].copy_(torch.full((3,), k + 1)),
    "out=": lambda t, k: torch.add(t[k], k + 1, out=t[k]),
    "index": lambda t, k: t.index_fill_(0, torch.tensor([k], device="tpu"), k + 1),
}


@pytest.mark.parametrize("name", ROW_WRITES)
def test_threads_that_write_rows_of_one_tensor_lose_none(name):
    rows = 2000 if name == "number" else 200
    table = torch.zeros(rows, 3, device="tpu")
    # Fused, each run of writes that one thread gets in would be a program of another length.
    with (
        torch.tpu.set_eager_mode("fused" if name == "number" else "strict"),
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(functools.partial(ROW_WRITES[name], table), range(rows)))
    assert table.cpu().equal(torch.arange(1.0, rows + 1)[:, None].expand(rows, 3))


def test_a_thread_reads_what_another_has_only_queued():
    (made,) = on_threads(lambda: torch.arange(3, device="tpu") * 2)
    assert on_threads(lambda: (made + 1).tolist()) == [[1, 3, 5]]


def test_each_thread_keeps_its_programs_and_its_bits_beside_another():
    def training(width, model_seed):
        torch.manual_seed(model_seed)
        layers = [layer for _ in range(6) for layer in (nn.Linear(width, width), nn.GELU())]
        model = nn.Sequential(*layers).to("tpu")
        x, labels = torch.randn(5, width).to("tpu"), torch.randint(width, (5,)).to("tpu")

        def run(steps):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(steps):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), labels)
                loss.backward()
                optimizer.step()
                torch.tpu.synchronize()
            return loss.item()

        return run

    widths = 7, 12
    alone = [on_threads(functools.partial(training(w, w), 20))[0] for w in widths]
    launches, programs = count("launches"), programs_loaded()
    together = on_threads(*(functools.partial(training(w, w), 20) for w in widths))
    assert together == alone
    assert (count("launches"), programs_loaded()) == (2 * launches, programs)


SIDE = 4
# A square with this side is within the limit of memory, and takes more than the ballast has left.
HUGE = 4096


def random_program(seed, device, own, shared_row):
    """Changes the tensors in `own`, and a row of one that other threads write to as well."""
    rng = random.Random(seed)
    weight = own[0].clone().requires_grad_()
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.5, weight_decay=0.1)
    caught = []

    def pick():
        return rng.choice(own)

    def rows(fault):
        return torch.tensor([1, SIDE + 3 if fault == "index" else 2]).to(device)

    def source(fault):
        x = pick()
        if fault != "memory":
            return x[rows(fault)].repeat(2, 1)
        if device == "cpu":
            raise torch.OutOfMemoryError
        line = x.flatten().repeat(HUGE // x.numel())
        square = line[:, None] * line
        torch.tpu.Event(enable_timing=True).record()  # A cut, or it would be fused away.
        return square[:SIDE, :SIDE].clone()

    def train(fault):
        optimizer.zero_grad()
        (weight * source(fault)).tanh().sum().backward()
        optimizer.step()
        return weight

    steps = [
        lambda fault: pick().add_(source(fault)).tanh_(),
        lambda fault: pick().copy_(source(fault).cos()),
        lambda fault: pick().t()[1:3].copy_(source(fault)[:2]),
        lambda fault: pick().index_add_(0, rows(None), source(fault)[:2]),
        lambda fault: pick().index_add_(0, rows(fault).flip(0), source(fault)[:2]),
        lambda fault: pick().add_(pick().mul_(source(fault).sin()).clone()).sin_(),
        lambda fault: own.append(source(fault).sigmoid()) or own.pop(),
        train,
    ]
    for step in range(12):
        fault = rng.choice([None, None, None, "index", "memory"])
        action, later = rng.choice(steps), rng.random()
        try:
            result = action(fault)
            if fault or later < 0.2:
                result.cpu()
        except (IndexError, torch.OutOfMemoryError) as error:
            caught.append((step, type(error)))
        rng.seed(later)  # The CPU has stopped drawing sooner.
        shared_row.add_(pick()[0])
        if rng.random() < 0.2:
            own.append(pick().clone())
    return caught, own, weight.detach(), list(optimizer.state.values())


def test_random_programs_with_caught_faults_leave_what_the_cpu_does(request):
    ballast = torch.ones(HUGE, HUGE).to("tpu")
    for seed in range(request.config.getoption("--programs")):
        threads = seed % 4 + 1

        def run(device, seed=seed, threads=threads):
            torch.manual_seed(seed)
            shared = torch.zeros(threads, SIDE).to(device)
            start = threading.Barrier(threads)

            def job(thread, own):
                start.wait()
                return random_program(100 * seed + thread, device, own, shared[thread])

            tensors = [[x.to(device) for x in torch.randn(3, SIDE, SIDE)] for _ in range(threads)]
            results = on_threads(*(functools.partial(job, *each) for each in enumerate(tensors)))
            return [result[0] for result in results], [result[1:] for result in results], shared

        expected_errors, *expected = run("cpu")
        with memory_limited_to(ballast.nbytes // 2):
            errors, *tensors = run("tpu")
        assert errors == expected_errors, seed
        torch.testing.assert_close(tensors, expected, check_device=False, rtol=1e-4, atol=1e-4)
