import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import torch


@contextlib.contextmanager
def memory_limited_to(room):
    """`room` bytes are left, beyond what is in use."""
    gc.collect()
    torch.tpu.synchronize()
    limit = torch.tpu.memory_reserved() + room
    torch.tpu.set_per_process_memory_fraction(limit / torch.tpu.mem_get_info()[1])
    try:
        yield
    finally:
        torch.tpu.set_per_process_memory_fraction(1.0)


def on_threads(*jobs):
    """Runs them side by side, and returns their results."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]
