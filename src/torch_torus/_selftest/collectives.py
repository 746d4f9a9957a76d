"""One rank of the check of collectives. `torchrun` starts it."""

import torch
import torch.distributed as dist

from torch_torus._selftest.compare import require_close


def _rank() -> None:
    dist.init_process_group("tpu_dist")
    rank, size = dist.get_rank(), dist.get_world_size()
    everyone = torch.arange(size * size * 128.0).view(size, size, 128)
    own = everyone[rank].to("tpu")

    total = own.clone()
    dist.all_reduce(total)
    gathered = own.new_empty(size * size, 128)
    dist.all_gather_single(gathered, own)
    share = own.new_empty(1, 128)
    dist.reduce_scatter_single(share, own)
    swapped = torch.empty_like(own)
    dist.all_to_all_single(swapped, own)
    first = own.clone()
    dist.broadcast(first, 0)

    sums = everyone.sum(0)
    require_close(
        [total, gathered, share[0], swapped, first],
        [sums, everyone.flatten(0, 1), sums[rank], everyone[:, rank], everyone[0]],
        0,
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank()
