"""Ranks that disagree, run out of memory, stay away or die. Each program returns the errors."""

import contextlib
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import next_line


def error_of(tensor):
    with pytest.raises(dist.DistBackendError) as caught:
        tensor.cpu()
    return str(caught.value)


def assert_usable(device):
    x = torch.ones(2, device=device)
    dist.all_reduce(x)
    assert x.tolist() == [dist.get_world_size()] * 2


def mismatches(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    others = "rank 1" if size == 2 else f"ranks 1-{size - 1}"
    x, kept = torch.ones(3 if rank == 0 else 4, device=device), torch.ones(size, device=device)
    line = next_line()
    dist.all_reduce(x)
    assert (
        error_of(x + 1)
        == error_of(x)
        == (
            "The ranks' collectives do not match:\n"
            f"  rank 0: all_reduce (SUM) of 3 x f32 at {line}\n"
            f"  {others}: all_reduce (SUM) of 4 x f32 at {line}"
        )
    )

    if rank == 0:
        with pytest.raises(dist.DistBackendError) as caught:
            dist.barrier()
        message = str(caught.value)
    else:
        dist.broadcast(x := kept.clone(), 0)
        message = error_of(x)
    assert "rank 0: barrier at " in message and f"{others}: broadcast from 0 of {size} x" in message

    out = torch.empty(size + (rank == 0), device=device)
    dist.all_to_all_single(out, kept, [1] * (size - 1) + [1 + (rank == 0)], [1] * size)
    assert "rank 0: all_to_all of f32, sending [1, 1" in error_of(out)

    if rank < 2:
        x = kept.to(torch.int32 if rank else torch.half)
        (dist.recv if rank else dist.send)(x, 1 - rank)
        with pytest.raises(
            dist.DistBackendError, match=f"rank 1: awaited a message of {size} x i32"
        ):
            torch.tpu.synchronize()
    assert kept.tolist() == [1] * size
    assert_usable(device)


def a_mismatch_in_backward(device):
    """Each rank numbers its autograd nodes from its own start, and thus differently."""
    rank, sums = dist.get_rank(), []
    x = torch.ones(2, device=device, requires_grad=True)
    for _ in range(rank):
        x = x + 1
    line = next_line()
    y = x.exp()
    y.register_hook(lambda grad: sums.append(grad.repeat(1 + rank)) or dist.all_reduce(sums[0]))
    with contextlib.suppress(dist.DistBackendError):  # Raised here too if it is known by then.
        y.sum().backward()
    assert error_of(sums[0]).count(f"in the backward pass of {line}") == dist.get_world_size()


def in_debug_mode_a_mismatch_raises_at_its_call(device):
    """Only for processes: the mode is that of all threads."""
    with torch.tpu.set_eager_mode("debug"):
        x = torch.ones(1 + dist.get_rank(), device=device)
        with pytest.raises(dist.DistBackendError, match="do not match"):
            dist.all_reduce(x)
        assert x.eq(1).all()
        assert_usable(device)


def one_rank_runs_out_of_memory(device):
    x, whole = (
        torch.ones(1 << 18, device=device),
        torch.empty(dist.get_world_size() << 18, device=device),
    )
    if dist.get_rank() == 1:
        total = torch.tpu.get_device_properties().total_memory
        torch.tpu.set_per_process_memory_fraction((whole.nbytes + 1024) / total)
    dist.all_gather_into_tensor(whole, x)
    message = error_of(whole)
    torch.tpu.set_per_process_memory_fraction(1.0)
    assert "could not do its part" in message
    assert "out of memory" in message.split("rank 1: ")[1].splitlines()[0].lower()
    assert_usable(device)


def one_rank_stays_away(device):
    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
    if dist.get_rank() != 1:
        x = torch.ones(2, device=device)
        line = next_line()
        dist.all_reduce(x, group=group)
        message = error_of(x)
        assert "rank 1: did not take part" in message and f"of 2 x f32 at {line}" in message
        dist.all_reduce(y := torch.ones(2, device=device), group=group)
        assert error_of(y) == message
    assert_usable(device)


def one_rank_misses_a_monitored_barrier(device):
    group = dist.new_group()
    dist.monitored_barrier(group)
    if dist.get_rank() != 1:
        with pytest.raises(dist.DistBackendError, match="rank 1: did not take part"):
            dist.monitored_barrier(group, timedelta(seconds=1))
    assert_usable(device)


def ranks_break_their_lockstep(device):
    with torch.tpu.distributed.spmd_safe():
        x = torch.ones(4, device=device).cumsum(0)
        x = x.exp() if dist.get_rank() == 0 else x.sin()
        line = next_line()
        dist.all_reduce(x)
    message = error_of(x)
    assert "do not match:\n  rank 0: program " in message
    assert f"under spmd_safe, whose last collective is at {line}" in message
    assert_usable(device)


def one_rank_dies(device):
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN
    )  # torchrun would end the others before they speak.
    assert_usable(device)
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    x = torch.ones(2, device=device)
    line = next_line()
    dist.all_reduce(x)
    message = error_of(x)
    assert torch.arange(3, device=device).sum().item() == 3
    os.write(1, f"{dist.get_rank()} saw {message.replace(line, 'this line')!r}\n".encode())
    os._exit(0)
