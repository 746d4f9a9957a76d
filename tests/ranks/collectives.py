"""Every collective, on values from which each rank can work out what it must get."""

import functools
import operator
import os
from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh

Op = dist.ReduceOp
FOLDS = {
    Op.SUM: operator.add,
    Op.PRODUCT: operator.mul,
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.BAND: operator.and_,
    Op.BOR: operator.or_,
    Op.BXOR: operator.xor,
}


def of_rank(rank, *shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact in any order."""
    generator = torch.Generator().manual_seed(rank)
    if dtype.is_complex:
        return torch.view_as_complex(of_rank(rank, *shape, 2)).to(dtype)
    if dtype == torch.bool:
        return torch.randint(0, 2, shape, generator=generator).bool()
    return torch.randint(1, 3, shape, generator=generator).to(dtype) * (1 + rank % 2)


def distinct(rank, *shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()).view(shape) + 1000 * rank).to(dtype)


def place():
    return dist.get_rank(), dist.get_world_size()


def check(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0, atol=0, equal_nan=True)


def reductions(device):
    rank, size = place()
    cases = [(op, torch.int32) for op in FOLDS] + [(op, torch.bool) for op in FOLDS]
    cases += [(op, torch.float32) for op in (Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX)]
    others = torch.bfloat16, torch.half, torch.double, torch.long, torch.int16, torch.cfloat
    for op, dtype in cases + [(Op.SUM, dtype) for dtype in others]:
        inputs = [of_rank(each, size, 3, dtype=dtype) for each in range(size)]
        expected = functools.reduce(FOLDS[op], inputs)
        whole = inputs[rank].to(device, copy=True)
        part = torch.empty(1, 3, dtype=dtype, device=device)
        dist.reduce_scatter_tensor(part, whole, op)
        dist.all_reduce(whole, op)
        check((whole, part[0]), (expected, expected[rank]))

    total = sum(of_rank(each, 4) for each in range(size))
    for op, factor in (
        (Op.AVG, 1 / size),
        (dist._make_nccl_premul_sum(0.5), 0.5),
        (dist._make_nccl_premul_sum(torch.tensor([3.0], device=device)), 3),
    ):
        x = of_rank(rank, 4).to(device)
        dist.all_reduce(x, op)
        check(x, total * factor)
    large = torch.full((2,), 2**15, dtype=torch.half, device=device)
    dist.all_reduce(large, Op.AVG)
    check(large, torch.full((2,), 2**15, dtype=torch.half))


def rooted(device):
    rank, size = place()
    root = size - 1
    special = torch.tensor([-0.0, float("nan"), float("inf"), 1e-42])
    for source in special, special.bfloat16(), special.isnan(), distinct(root, 2, dtype=torch.long):
        x = (source if rank == root else torch.ones_like(source)).to(device)
        dist.broadcast(x, root)
        check(x.cpu().view(torch.uint8), source.view(torch.uint8))

    x = distinct(rank, 2, 3).to(device)
    gathered = [torch.empty_like(x) for _ in range(size)] if rank == root else None
    dist.gather(x, gathered, root)
    scattered = torch.empty_like(x)
    dist.scatter(scattered, gathered and gathered[::-1], root)
    check(scattered, distinct(root - rank, 2, 3))
    dist.reduce(x, root)
    check(x, sum(distinct(r, 2, 3) for r in range(size)) if rank == root else distinct(rank, 2, 3))


def gathers(device):
    rank, size = place()
    for dtype in torch.float32, torch.bfloat16, torch.bool, torch.complex64:
        expected = [of_rank(each, 2, 3, dtype=dtype) for each in range(size)]
        x = expected[rank].to(device)
        parts, whole = [torch.empty_like(x) for _ in range(size)], x.new_empty(2 * size, 3)
        dist.all_gather(parts, x)
        dist.all_gather_into_tensor(whole, x)
        check((parts, whole), (expected, torch.cat(expected)))

    long = torch.empty(size, 70000, device=device)  # Gloo gathers these another way.
    dist.all_gather_into_tensor(long, distinct(rank, 1, 70000).to(device))
    check(long, torch.stack([distinct(each, 70000) for each in range(size)]))

    uneven = [torch.empty(each, 2, device=device) for each in range(size)]
    dist.all_gather(uneven, distinct(rank, rank, 2).to(device))
    check(uneven, [distinct(each, each, 2) for each in range(size)])
    own = torch.empty(rank, 2, device=device)
    dist.reduce_scatter(own, uneven)
    check(own, size * distinct(rank, rank, 2))


def all_to_all(device):
    rank, size = place()
    out = torch.empty(size, 2, device=device)
    dist.all_to_all_single(out, distinct(rank, size, 2).to(device))
    check(out, torch.stack([distinct(each, size, 2)[rank] for each in range(size)]))

    # Rank 0 sends nothing at all, and rank 1 sends each rank the same amount.
    def chunk(source, target):
        return distinct(10 * source + target, source and (source - 1) * target + 2, 3)

    sent = [chunk(rank, each).to(device) for each in range(size)]
    expected = [chunk(each, rank) for each in range(size)]
    parts = [torch.empty_like(each, device=device) for each in expected]
    dist.all_to_all(parts, sent)
    out = torch.empty_like(torch.cat(expected), device=device)
    dist.all_to_all_single(out, torch.cat(sent), list(map(len, expected)), list(map(len, sent)))
    check((parts, out), (expected, torch.cat(expected)))


def transfers(device):
    rank, size = place()
    before, after = (rank - 1) % size, (rank + 1) % size
    x = distinct(rank, 2, 3).to(device)
    # Each rank posts its receive first, into a slice, and computes what it sends afterwards.
    rows = torch.zeros(2, 2, 3, device=device)
    receiving = dist.irecv(rows[1], before, tag=7)
    assert (x + 1).sum().item() == (distinct(rank, 2, 3) + 1).sum()
    dist.isend(x * 2, after, tag=7).wait()
    receiving.wait()
    check(rows, torch.stack([torch.zeros(2, 3), 2 * distinct(before, 2, 3)]))

    received = [torch.empty_like(x) for _ in range(2)]
    batch = [dist.P2POp(dist.isend, x + i, peer) for i, peer in enumerate([after, before])]
    batch += [dist.P2POp(dist.irecv, *pair) for pair in zip(received, [before, after], strict=True)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    x.zero_()
    check(received, [distinct(before, 2, 3), distinct(after, 2, 3) + 1])

    if device != "cpu":  # As on CUDA, synchronizing does for waiting.
        dist.irecv(late := torch.empty_like(x), before)
        dist.isend(x + rank, after)
        torch.tpu.synchronize()
        check(late, torch.full((2, 3), 1.0 * before))

    if rank == 1:
        dist.send(x + 5, 0, tag=3)
    elif rank == 0:
        assert dist.recv(x, tag=3) == 1
        check(x, torch.full((2, 3), 5.0))


def batches_and_functional_forms(device):
    rank, size = place()
    world = dist.group.WORLD
    inputs = [distinct(each, size, 2) for each in range(size)]
    total, x = sum(inputs), inputs[rank].to(device)

    sums, wholes, parts = [x.clone(), x.double()], x.new_empty(2, size**2, 2), x.new_empty(2, 1, 2)
    with dist._coalescing_manager():
        dist.all_reduce(sums[0])
        dist.all_reduce(sums[1])
    with dist._coalescing_manager(async_ops=True) as batch:
        for i in range(2):
            dist.all_gather_into_tensor(wholes[i], x + i)
    batch.wait()
    with dist._coalescing_manager():
        for i in range(2):
            dist.reduce_scatter_tensor(parts[i], x * i)
    check(sums, [total, total.double()])
    check(wholes, torch.stack([torch.cat(inputs) + i for i in range(2)]))
    check(parts[:, 0], torch.stack([total[rank] * i for i in range(2)]))

    def chain(y):
        y = functional.all_reduce(y + 1, "sum", world) * 2
        y = functional.all_gather_tensor(
            functional.reduce_scatter_tensor(y, "max", 0, world), 0, world
        )
        return functional.all_to_all_single(y, None, None, world) - 1

    check(chain(x) + 0, ((total + size) * 2)[rank].expand(size, 2) - 1)
    check(functional.broadcast(x, 1, world) + 0, inputs[1])


def objects(_):
    rank, size = place()
    everyone = [None] * size
    dist.all_gather_object(everyone, {"rank": "r" * rank})
    assert everyone == [{"rank": "r" * each} for each in range(size)]
    message = [rank, "text"]
    dist.broadcast_object_list(message, 1)
    own = [None]
    dist.scatter_object_list(own, everyone, 0)
    assert (message, own) == ([1, "text"], [everyone[rank]])


def views_and_odd_sizes(device):
    rank, size = place()
    base = distinct(rank, 4, 6).to(device)
    dist.all_reduce(base[:, 1::2].t())
    expected = distinct(rank, 4, 6)
    expected[:, 1::2] = sum(distinct(each, 4, 6) for each in range(size))[:, 1::2]
    check(base, expected)

    # One rank holds a constant, another a reshaped upload, and the rest a result.
    ones = [torch.ones(2, 2, device=device), torch.ones(4).to(device).view(2, 2).clone()]
    x = ones[rank] if rank < 2 else base[:2, :2] * 0 + 1
    scalar, nothing = torch.tensor(2.0, device=device), torch.empty(0, 3, device=device)
    weight = torch.nn.Parameter(x.clone())
    for tensor in x, scalar, nothing, weight:
        dist.all_reduce(tensor)
    check(
        (x, weight.detach(), scalar),
        (*[torch.full((2, 2), 1.0 * size)] * 2, torch.tensor(2.0 * size)),
    )

    if device != "cpu":
        padded = distinct(rank, 5, 3).to(device)
        if rank == 0:
            torch.tpu.mark_dynamic(padded, 0)
        dist.all_reduce(padded)
        check(padded, sum(distinct(each, 5, 3) for each in range(size)))


def subgroups(device):
    rank, size = place()
    groups = [dist.new_group(range(first, size, 2)) for first in range(2)]
    x, y = distinct(rank, 3).to(device), distinct(rank, 3).to(device)
    # Half of the ranks start the two in the other order.
    calls = [(x, groups[rank % 2]), (y, None)][:: 1 if rank < size // 2 else -1]
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in calls]:
        work.wait()
    check(x, sum(distinct(each, 3) for each in range(rank % 2, size, 2)))
    check(y, sum(distinct(each, 3) for each in range(size)))
    dist.destroy_process_group(groups[rank % 2])


def split_groups(device):
    rank, size = place()
    halves = [list(range(first, size, 2))[::-1] for first in range(2)]
    half, own = dist.split_group(split_ranks=halves), halves[rank % 2]
    assert dist.get_process_group_ranks(half) == own
    gathered = torch.empty(len(own), 3, device=device)
    dist.all_gather_into_tensor(gathered, distinct(rank, 1, 3).to(device), group=half)
    check(gathered, torch.cat([distinct(each, 1, 3) for each in own]))

    alone = dist.split_group(half, [[0]])
    if rank == own[0]:
        assert dist.get_process_group_ranks(alone) == [rank]
    else:
        assert alone == dist.GroupMember.NON_GROUP_MEMBER


def sparse_sums(device):
    rank, size = place()

    def entries(rank):
        rows = [[1, 1, 4 + rank][: 0 if rank == 1 else 2 + (rank == 0)]]
        indices = torch.tensor(rows, dtype=torch.long)
        return torch.sparse_coo_tensor(indices, distinct(rank, len(rows[0]), 2), (6, 2))

    x = entries(rank).to(device)
    dist.all_reduce(x)
    check(x.indices(), torch.tensor([[1, 4]]))
    check(x.to_dense(), sum(entries(each).to_dense() for each in range(size)))
    with pytest.raises(ValueError, match="only be summed"):
        dist.all_reduce(x, Op.MAX)
    with pytest.raises(dist.DistBackendError, match="do not match"):
        dist.all_reduce(torch.eye(2 + rank).to_sparse().to(device))


def ddp_with_sparse_gradients(device):
    rank, size = place()
    torch.manual_seed(0)
    stock = torch.nn.Sequential(torch.nn.Embedding(20, 4, sparse=True), torch.nn.Linear(4, 1))
    model = torch.nn.parallel.DistributedDataParallel(deepcopy(stock).to(device))
    for ids in torch.randint(20, (3, size, 5)):
        for module, batch in (stock, ids), (model, ids[rank].to(device)):
            optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
            optimizer.zero_grad()
            module(batch).square().mean().backward()
            optimizer.step()
    assert model.module[0].weight.grad.is_sparse
    torch.testing.assert_close(model.module.state_dict(), stock.state_dict(), check_device=False)


def a_call_does_not_wait_for_the_others(device):
    rank, size = place()
    store = dist.distributed_c10d._get_default_store()
    x = torch.ones(3, device=device)
    if rank > 0:
        store.wait([f"went on/{torch.device(device).type}"])
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        assert torch.arange(4, device=device).sum().item() == 6
        store.set(f"went on/{torch.device(device).type}", "")
    check(work.get_future().wait(), [torch.full((3,), 1.0 * size)])


def the_cpus_collectives_have_their_own_order(device):
    rank, size = place()
    x, y = torch.ones(2, device=device), torch.ones(3)
    tensors = [x, y][:: 1 if rank == 0 or device == "cpu" else -1]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    check((x, y), (torch.full((2,), 1.0 * size), torch.full((3,), 1.0 * size)))


def bad_arguments(device):
    _, size = place()
    x = torch.ones(size, device=device)
    for error, words, call in (
        (TypeError, "BAND on a tensor of Float", lambda: dist.all_reduce(x, Op.BAND)),
        (ValueError, "times the elements", lambda: dist.all_gather_into_tensor(x, x)),
        (TypeError, "one dtype", lambda: dist.reduce_scatter_tensor(x[:1].int(), x)),
        (ValueError, "for each of the", lambda: dist.all_gather([x], x)),
        (ValueError, "cannot split", lambda: dist.all_to_all_single(x, x, None, [2] * size)),
    ):
        with pytest.raises(error, match=words):
            call()
    dist.all_reduce(x)
    check(x, torch.full((size,), 1.0 * size))


def random_dtensors(device):
    """Not in ALL, since threads would share PyTorch's one tracker of offsets."""
    _, size = place()
    mesh = init_device_mesh("tpu", (size,))
    torch.manual_seed(0)
    shards = dtensor.rand(size, 64, device_mesh=mesh, placements=[dtensor.Shard(0)]).full_tensor()
    copy = dtensor.rand(1, 64, device_mesh=mesh, placements=[dtensor.Replicate()]).to_local()
    dist.all_gather_into_tensor(copies := torch.empty(size, 64, device=device), copy)
    check(copies, copy.expand(size, 64))
    assert torch.cat([shards, copy]).cpu().unique().numel() == (size + 1) * 64


def a_gloo_group_beside_a_world_that_is_bound_to_its_device(device):
    rank, size = place()
    assert dist.group.WORLD.bound_device_id == torch.device(device)
    dist.all_reduce(x := distinct(rank, 3), group=dist.new_group(backend="gloo"))
    check(x, sum(distinct(each, 3) for each in range(size)))


ALL = (
    reductions,
    rooted,
    gathers,
    all_to_all,
    transfers,
    batches_and_functional_forms,
    objects,
    views_and_odd_sizes,
    subgroups,
    split_groups,
    sparse_sums,
    a_call_does_not_wait_for_the_others,
    the_cpus_collectives_have_their_own_order,
    bad_arguments,
)


def graphed_in_lockstep(device):
    calls = []

    def summed(x):
        calls.append(None)
        y = x * 2
        dist.all_reduce(y)
        return [y + 1]

    graphed = torch.tpu.distributed.spmd_safe(torch.tpu.graphed(summed))
    with torch.no_grad():
        for step in range(4):
            (result,) = graphed(torch.tensor([step, dist.get_rank()]).to(device))
            size = dist.get_world_size()
            assert result.tolist() == [2 * step * size + 1, size * (size - 1) + 1]
    # Between processes on the CPU plugin the host takes part, so nothing is recorded.
    assert len(calls) == (2 if "TORUS_CPU_DEVICES" in os.environ else 4)
