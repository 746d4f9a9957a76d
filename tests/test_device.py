"""`torch.tpu`, `torch.accelerator`, and what PyTorch expects of any device."""

import queue
import threading

import pytest
import torch
from support import assert_matches_cpu, count, run_python
from torch import nn


def test_asking_about_the_device_does_not_open_it():
    run_python("""
        import torch
        assert torch.tpu.is_available() and torch.tpu.device_count() == 1
        assert torch.accelerator.current_accelerator() == torch.device("tpu")
        assert torch.accelerator.is_available() and torch.accelerator.device_count() == 1
        torch.manual_seed(1)
        torch.tpu.synchronize()
        assert torch.tpu.memory_allocated() == 0

        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        assert not torch.tpu.is_initialized()
        assert "pjrt" not in open("/proc/self/maps").read()

        torch.ones(1, device="tpu")
        assert torch.tpu.is_initialized()
    """)


def test_the_ways_to_name_the_device():
    from torch.tpu.memory import memory_allocated

    assert memory_allocated is torch.tpu.memory_allocated
    assert torch.get_device_module("tpu") is torch.tpu
    assert all(hasattr(torch.tpu, name) for name in torch.tpu.__all__)
    x = torch.ones(2).tpu()
    assert x.is_tpu and x.device == torch.tpu.get_device() == torch.device("tpu:0")
    assert nn.Linear(2, 2).tpu().weight.is_tpu
    with torch.device("tpu"), torch.tpu.device_of(x):
        assert torch.tensor([1, 2]).is_tpu


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(RuntimeError, match="no device tpu:3"):
        torch.ones(1, device="tpu:3")
    with pytest.raises(RuntimeError, match="no device tpu:3"):
        torch.tpu.set_device(3)
    with pytest.raises(ValueError, match="Expected a tpu device"):
        torch.tpu.synchronize("cpu")


def test_several_devices_keep_their_own_tensors():
    run_python(
        """
        import pytest, torch
        a = torch.arange(3.0, device="tpu:0")
        with torch.tpu.device(1):
            b = (a.to("tpu") * 2).requires_grad_()
        assert b.device.index == 1 and torch.tpu.current_device() == 0
        (b * b).sum().backward()
        assert b.grad.tolist() == [0, 4, 8]
        with pytest.raises(RuntimeError, match="tpu:0 and tpu:1"):
            a + b
        """,
        TORUS_PLATFORM="cpu",
        TORUS_CPU_DEVICES=2,
    )


def test_properties_describe_the_device():
    properties = torch.tpu.get_device_properties()
    assert properties.name == torch.tpu.get_device_name()
    assert properties.name.startswith("TPU") == (properties.version is not None)
    free, total = torch.tpu.mem_get_info()
    assert 0 < free <= total == properties.total_memory


def test_memory_statistics_follow_live_tensors():
    before = torch.tpu.memory_allocated()
    torch.tpu.reset_peak_memory_stats()
    x = torch.ones(1024, device="tpu")
    view = x[:10]
    assert torch.accelerator.memory_allocated() == before + 4096
    del x, view
    assert torch.tpu.memory_allocated() == before
    assert torch.tpu.max_memory_allocated() == before + 4096 <= torch.tpu.max_memory_reserved()


def test_streams_and_events_order_work():
    side = torch.tpu.Stream()
    start, end = torch.tpu.Event(enable_timing=True), torch.tpu.Event(enable_timing=True)
    x = torch.ones(4, device="tpu")
    assert isinstance(side, torch.tpu.Stream) and isinstance(start, torch.tpu.Event)
    start.record(side)
    side.wait_stream(torch.tpu.current_stream())
    with torch.tpu.stream(side):
        assert torch.tpu.current_stream() == side == torch.accelerator.current_stream()
        y = x * 3
        done = side.record_event()
    assert torch.tpu.current_stream() == torch.tpu.default_stream() != side
    torch.tpu.current_stream().wait_event(done)
    y.record_stream(torch.tpu.current_stream())
    end.record()
    end.synchronize()
    assert torch.tpu.stats()["launches"] == 1
    assert end.query() and done.query() and side.query()
    assert start.elapsed_time(end) >= 0
    assert y.tolist() == [3, 3, 3, 3]


def test_tied_weights_and_an_earlier_optimizer_survive_the_move():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    before = model[0].weight.detach().clone()
    model.to("tpu")
    assert model[1].weight is model[0].weight
    model(torch.tensor([1], device="tpu")).sum().backward()
    optimizer.step()
    assert model.cpu()[1].weight is model[0].weight
    assert not torch.equal(model[1].weight, before)


def test_autograd_crosses_devices_and_differentiates_twice(mode):
    def program(device):
        x = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
        y = x.to(device).clone()
        y[0].mul_(2)
        (gradient,) = torch.autograd.grad((y @ y).tanh().sum(), x, create_graph=True)
        gradient.square().sum().backward()
        return gradient, x.grad

    assert_matches_cpu(program)


def test_threads_can_share_the_device():
    results = {}

    def work(step):
        x = torch.zeros(2, device="tpu")
        for _ in range(100):
            x += step
        results[step] = x.tolist()

    threads = [threading.Thread(target=work, args=(step,)) for step in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {1: [100, 100], 2: [200, 200], 3: [300, 300]}


def test_an_event_orders_one_threads_stream_after_anothers(mode):
    buffer = torch.zeros(64, device="tpu")
    ready, free, seen = queue.SimpleQueue(), queue.SimpleQueue(), []

    def produce():
        with torch.tpu.stream(torch.tpu.Stream()):
            for step in range(20):
                torch.tpu.current_stream().wait_event(free.get())
                buffer.add_(step)
                ready.put(torch.tpu.current_stream().record_event())

    producer = threading.Thread(target=produce)
    producer.start()
    with torch.tpu.stream(torch.tpu.Stream()):
        for _ in range(20):
            free.put(torch.tpu.current_stream().record_event())
            ready.get().wait()
            seen.append(buffer.mean())
    producer.join()
    assert torch.tpu.current_stream() == torch.tpu.default_stream()
    assert torch.stack(seen).tolist() == [step * (step + 1) / 2 for step in range(20)]


def test_counters_count_and_reset():
    x = torch.randn(17, 3).to("tpu")
    for _ in range(2):
        (x.sin() + x).cpu()
    stats = torch.tpu.stats()
    assert (stats["compiles"], stats["cache_hits"], stats["launches"]) == (1, 1, 2)
    assert stats["compile_seconds"] > 0
    torch.tpu.reset_stats()
    assert not any(torch.tpu.stats().values())
    assert count("launches") == 0
