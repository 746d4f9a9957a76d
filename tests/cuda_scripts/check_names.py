"""CUDA's names, as a script sees them. `test_cuda.py` runs this with the switch on."""

import copy
import functools
import importlib.util
import io
import os
import pickle
import re
import threading
import zipfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import count
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
PLACES = ["cuda", "cuda:0", 0, torch.device("cuda"), torch.device("cuda", 0), torch.device(0)]


def ones(*sizes, **options):
    return torch.ones(sizes, device="cuda", **options)


@pytest.mark.parametrize("place", PLACES, ids=repr)
def test_a_place_is_the_device_wherever_one_goes(place):
    host = torch.ones(2)
    with torch.device(place):
        by_default = torch.ones(2)
    made = [
        by_default,
        torch.ones(2, device=place),
        torch.tensor([1.0, 1], device=place),
        torch.as_tensor(host.numpy(), device=place),
        torch.ones_like(host, device=place),
        torch.ops.aten.ones([2], device=torch.device(place)),
        host.new_ones(2, device=place),
        host.to(place),
        host.to(device=place, dtype=torch.float32, non_blocking=True),
        host.cuda(place),
        nn.LayerNorm(2, device=place).weight,
        nn.LayerNorm(2).to(place).weight,
        nn.LayerNorm(2).cuda(place).weight,
    ]
    assert all(x.is_tpu and x.tolist() == [1, 1] for x in made)
    assert all(x.to(place) is x and x.cuda() is x for x in made)


def test_a_script_takes_the_branches_of_a_gpu():
    x = ones(2)
    assert x.is_cuda and nn.Parameter(x).is_cuda and not x.cpu().is_cuda
    assert nn.utils.rnn.pack_sequence([torch.ones(2)]).cuda().is_cuda
    assert x.device.type == torch.device("cuda").type == "cuda" and x.cpu().device.type == "cpu"
    assert str(x.device) == f"{x.device}" == "cuda:0"
    assert x.device == torch.device("cuda:0") and x.device in {torch.device("cuda", 0)}
    assert isinstance(x.device, torch.device) and pickle.loads(pickle.dumps(x.device)) == x.device
    assert torch.cuda.is_available() and torch.cuda.is_initialized() and dist.is_nccl_available()
    assert torch.cuda.device_count() == 1 and torch.cuda.current_device() == 0
    assert torch.cuda.is_bf16_supported() and torch.cuda.is_tf32_supported()
    properties = torch.cuda.get_device_properties(0)
    assert torch.cuda.get_device_capability() == (properties.major, properties.minor) == (8, 0)
    assert properties.total_memory == torch.cuda.mem_get_info("cuda")[1] > 0
    assert torch.accelerator.current_accelerator().type == "cuda"
    with torch.cuda.device(0), torch.cuda.device_of(x):
        assert torch.cuda.get_device_name() == torch.tpu.get_device_name()


def test_pytorch_itself_is_told_the_truth():
    asked = "x.is_cuda, x.device.type, str(x.device), torch.cuda.is_available()"
    for name, answers in (
        ("torch.nn.somewhere", (False, "tpu", "tpu:0", False)),
        ("torchish", (True, "cuda", "cuda:0", True)),
    ):
        assert eval(asked, {"__name__": name, "torch": torch, "x": ones(1)}) == answers


def test_an_index_that_is_not_there_is_refused():
    for call in lambda: torch.ones(1).cuda(3), lambda: torch.ones(1, device="cuda:3"):
        with pytest.raises(RuntimeError, match="no device tpu:3"):
            call()


def test_the_old_tensor_types():
    x = torch.cuda.FloatTensor([[1, 2]])
    assert x.is_tpu and x.tolist() == [[1, 2]] and x.type() == "torch.cuda.FloatTensor"
    assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(x, torch.cuda.LongTensor)
    assert torch.cuda.LongTensor(2, 3).fill_(1).sum().item() == 6
    for kind in torch.cuda.HalfTensor, "torch.cuda.HalfTensor", x.half().type():
        moved = torch.ones(1).type(kind)
        assert moved.is_tpu and moved.dtype == torch.float16
    assert x.type(torch.FloatTensor).is_cpu and x.type(torch.int32).is_tpu
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    made = torch.ones(1)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert made.is_tpu and torch.ones(1).is_cpu


@pytest.mark.parametrize("seed", [torch.cuda.manual_seed, torch.cuda.random.manual_seed_all])
def test_seeds_and_states_are_the_devices(seed):
    def draw(**options):
        return torch.rand(4, device="cuda", **options).tolist()

    seed(5)
    state, first = torch.cuda.get_rng_state(), draw()
    with torch.random.fork_rng(device_type="cuda"):
        second = draw()
    assert draw() == second != first and torch.cuda.initial_seed() == 5
    torch.cuda.set_rng_state_all([state] * 8)
    assert draw() == first == draw(generator=torch.Generator("cuda").manual_seed(5))


def test_memory_streams_and_events():
    torch.cuda.empty_cache()
    torch.cuda.reset_max_memory_allocated()
    before, side = torch.cuda.memory.memory_allocated(), torch.cuda.Stream()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        x = torch.ones(1000).pin_memory().cuda(non_blocking=True)
    x.record_stream(torch.cuda.current_stream())
    end.record(side)
    torch.cuda.synchronize()
    assert start.elapsed_time(end) >= 0 and torch.cuda.max_memory_allocated() >= before + 4000
    nested = torch.cuda.memory_stats_as_nested_dict()
    assert nested["allocated_bytes"]["all"]["current"] == torch.cuda.memory_allocated()
    with pytest.raises(torch.cuda.OutOfMemoryError):
        torch.ones(1 << 45, device="cuda").cpu()


def test_a_loader_pins():
    (batch,) = torch.utils.data.DataLoader(torch.ones(2, 2), 2, pin_memory=True)
    assert batch.is_pinned()


@pytest.mark.parametrize(
    ("region", "dtype"),
    [
        (lambda: torch.autocast("cuda", torch.bfloat16), torch.bfloat16),
        (lambda: torch.amp.autocast(device_type="cuda"), torch.float16),
        (lambda: torch.cuda.amp.autocast(dtype=torch.bfloat16), torch.bfloat16),
        (torch.cuda.amp.autocast, torch.float16),
        (lambda: torch.autocast("tpu"), torch.bfloat16),
        (torch.tpu.amp.autocast, torch.bfloat16),
    ],
)
def test_autocast_goes_on_and_off(region, dtype):
    x = ones(2, 2)
    with region():
        assert (x @ x).dtype == dtype == torch.get_autocast_dtype("cuda")
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        assert torch.get_autocast_gpu_dtype() == dtype
        for off in torch.autocast("cuda", enabled=False), torch.cuda.amp.autocast(enabled=False):
            with off:
                assert (x @ x).dtype == torch.float32 and not torch.is_autocast_enabled()
        with torch.autocast(x.device.type):
            assert (x @ x).dtype == dtype
    assert (x @ x).dtype == torch.float32


def test_autocast_has_the_same_default_on_another_thread():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.autocast("cuda").fast_dtype))
    thread.start()
    thread.join()
    assert seen == [torch.float16]


@pytest.mark.parametrize(
    ("amp", "where"),
    [(torch.amp, {"device_type": "cuda"}), (torch.cuda.amp, {}), (torch.tpu.amp, {})],
)
def test_a_function_that_asks_for_float32_gets_it(amp, where):
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @amp.custom_fwd(cast_inputs=torch.float32, **where)
        def forward(ctx, x, label):
            seen.extend([x.dtype, (x @ x).dtype, label])
            return x @ x

        @staticmethod
        @functools.partial(amp.custom_bwd, **where)
        def backward(ctx, grad):
            seen.append((grad @ grad).dtype)
            return grad, None

    with torch.autocast("cuda", torch.bfloat16):
        Square.apply(ones(2, 2, dtype=torch.bfloat16, requires_grad=True), "cuda").sum().backward()
    assert seen == [torch.float32, torch.float32, "cuda", torch.float32]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "make", [torch.cuda.amp.GradScaler, torch.tpu.amp.GradScaler, lambda: torch.GradScaler("cuda")]
)
def test_a_scaler_skips_an_overflow(make, fused):
    weight, scaler = nn.Parameter(ones(1)), make()
    optimizer = torch.optim.SGD([weight], lr=0.5, fused=fused)
    for factor in float("inf"), 1:
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == 0.5 and scaler.get_scale() == 2**15


@pytest.mark.parametrize("compiles", [False, True])
def test_each_tf32_switch_sets_the_level_of_its_own_ops(compiles, monkeypatch):
    x, kernel = torch.randn(64, 64).cuda(), torch.randn(64, 64, 1).cuda()

    def products():
        return x @ x, F.conv1d(x[None], kernel)

    with torch.tpu.precision(torch.tpu.Precision.HIGHEST):
        exact = products()
    run = torch.compile(products) if compiles else products
    monkeypatch.setattr(torch.tpu, "emulate_precision", True)
    for allowed in (False, False), (True, False), (True, True), (False, True):  # The default last.
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = allowed
        assert tuple(not torch.equal(*pair) for pair in zip(run(), exact, strict=True)) == allowed


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_with_a_kernel_of_cudas(backend):
    x = torch.randn(1, 2, 8, 4)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        found = F.scaled_dot_product_attention(*[x.cuda()] * 3, is_causal=True)
    torch.testing.assert_close(found.cpu(), F.scaled_dot_product_attention(x, x, x, is_causal=True))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.device = torch.device("cuda")

    def forward(self, x):
        taken = [
            x.is_cuda,
            x.device.type == "cuda",
            self.device.type == "cuda",
            "cuda" in str(x.device),
            x.type() == "torch.cuda.FloatTensor",
            torch.cuda.is_available(),
            torch.cuda.device_count() == 1,
            torch.cuda.get_device_capability()[0] >= 8,
        ]
        made = torch.arange(2, device="cuda") + torch.ones(2).cuda() + torch.ones(2).to("cuda")
        with torch.autocast("cuda", torch.bfloat16):
            narrow = x @ x
            with torch.cuda.amp.autocast(enabled=False):
                wide = x @ x
        return taken, made, narrow, wide


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune"])
def test_compiled_code_takes_the_same_branches(mode):
    torch.compiler.reset()
    compiled, x = torch.compile(Branches(), mode=mode, fullgraph=True), ones(2, 2)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.compiler.cudagraph_mark_step_begin()
        taken, made, narrow, wide = compiled(x)
    assert taken == [True] * 8 and made.is_tpu and made.tolist() == [2, 3]
    assert (narrow.dtype, wide.dtype) == (torch.bfloat16, torch.float32)


def test_compiled_code_may_use_streams_and_devices():
    def step(x):
        with torch.cuda.device(0), torch.cuda.stream(torch.cuda.current_stream()):
            x = x + 1
        torch.cuda.synchronize()
        return x * torch.cuda.current_device() + x

    assert torch.compile(step)(ones(1)).item() == 2


def test_torchscript_knows_the_name():
    scripted = torch.jit.CompilationUnit("def f(x):\n  return x.to(torch.device('cuda'))\n")
    assert scripted.f(torch.ones(1)).is_tpu


@pytest.mark.filterwarnings("error:.*CUDA")
def test_the_profilers_cuda_activity_has_the_programs():
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profiler:
        (ones(8, 8) @ ones(8, 8)).cpu()
    averages = profiler.key_averages()
    assert sum(each.self_device_time_total for each in averages) > 0
    assert "aten::mm" in averages.table(sort_by="cuda_time_total")
    with torch.autograd.profiler.profile(use_device="cuda") as older:
        (ones(8, 8) @ ones(8, 8)).cpu()
    assert sum(each.self_device_time_total for each in older.key_averages()) > 0


def saved_from_a_gpu(content):
    ours, theirs = io.BytesIO(), io.BytesIO()
    torch.save(content, ours)
    with zipfile.ZipFile(ours) as source, zipfile.ZipFile(theirs, "w") as target:
        for name in source.namelist():
            data = source.read(name).replace(b"X\x05\0\0\0tpu:0", b"X\x06\0\0\0cuda:5")
            target.writestr(name, data)
    assert b"cuda:5" in theirs.getvalue()
    theirs.seek(0)
    return theirs


@pytest.mark.parametrize(
    "where", [None, "cuda", torch.device("cuda:0"), {"cuda:5": "cuda:0"}, lambda x, _: x.cuda(0)]
)
def test_a_checkpoint_from_a_gpu_loads(where):
    file = saved_from_a_gpu({"x": ones(3), "host": torch.ones(1)})
    loaded = torch.load(copy.copy(file), map_location=where)
    assert loaded["x"].is_tpu and loaded["x"].tolist() == [1, 1, 1]
    assert torch.load(file, map_location="cpu")["x"].is_cpu


@pytest.mark.parametrize("backend", ["nccl", "gloo", "cpu:gloo,cuda:nccl", "cuda:nccl,cpu:gloo"])
def test_process_groups_and_meshes(backend):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    store = dist.HashStore()
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        x, host = ones(2), torch.ones(2)
        for group in None, dist.new_group([0], backend=backend):
            dist.all_reduce(x, group=group)
            dist.all_reduce(host, group=group)
            dist.barrier(group)
        spread = distribute_tensor(x, init_device_mesh("cuda", (1,)), [Shard(0)])
        assert (
            spread.is_cuda and spread.to_local().is_tpu and spread.sum().full_tensor().item() == 2
        )
        assert dist.get_backend() == backend and count("fallbacks") == {}
    finally:
        dist.destroy_process_group()


def test_data_parallel_moves_its_module_and_takes_one_device():
    assert nn.DataParallel(nn.Linear(2, 2))(torch.ones(1, 2)).is_tpu
    with pytest.raises(NotImplementedError, match="DistributedDataParallel"):
        nn.DataParallel(nn.Linear(2, 2), device_ids=[0, 1])


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: torch.cuda.CUDAGraph(), "torch.compile"),
        (lambda: torch.cuda.graphs.graph(None), "torch.compile"),
        (lambda: torch.cuda.utilization(), "torch.profiler"),
        (lambda: torch.cuda.memory._dump_snapshot(os.devnull), "memory_stats"),
        (
            lambda: importlib.import_module("torch.utils.cpp_extension").CUDAExtension("x", []),
            "Pallas",
        ),
    ],
)
def test_what_needs_a_gpu_is_refused_at_its_line(call, remedy):
    line = f"{__file__}:{call.__code__.co_firstlineno}"
    with pytest.raises(NotImplementedError, match=f"{re.escape(line)} needs a GPU.*{remedy}"):
        call()
    assert ones(1).item() == 1


def test_a_module_of_the_users_may_have_the_name_of_one_for_gpus(tmp_path, monkeypatch):
    (tmp_path / "apex.py").write_text("actors = 4")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("apex").actors == 4


def test_packages_of_gpu_kernels_seem_absent():
    assert importlib.util.find_spec("triton") is None
    with pytest.raises(ImportError):
        import triton.language  # noqa: F401
