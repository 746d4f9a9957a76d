"""Corners of PyTorch that take another path, or none, for a device that they do not know."""

import copy
import io
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torchvision
from support import assert_matches_cpu, run_python
from torch import nn
from torch.autograd import forward_ad

PADDINGS = {
    "right": [[0, 0, 0, 0], [0, 0, 1, 1]],
    "every row": [[0, 0, 0, 1], [0, 1, 1, 1]],
    "left": [[0, 0, 0, 1], [1, 0, 0, 0]],
    "a hole": [[0, 1, 0, 1], [0, 0, 0, 0]],
}


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, **options).eval()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("padding", "options"),
    [
        *((padding, {}) for padding in PADDINGS),
        ("right", {"mask_check": False}),
        ("a hole", {"mask_check": False}),
        ("right", {"enable_nested_tensor": False}),
        ("right", {"norm": nn.Linear(8, 8)}),
    ],
)
@pytest.mark.parametrize("with_grad", [False, True])
def test_an_encoder_gives_the_cpus_values_at_padded_positions_too(padding, options, with_grad):
    def program(device):
        model = encoder(**copy.deepcopy(options)).to(device)
        mask = torch.tensor(PADDINGS[padding], dtype=torch.bool, device=device)
        with torch.set_grad_enabled(with_grad):
            return model(torch.randn(2, 4, 8).to(device), src_key_padding_mask=mask)

    assert_matches_cpu(program)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:.*torch.jit.script")
def test_an_encoder_can_still_be_hooked_compiled_and_scripted(fresh_compiler):
    def program(device):
        model, x = encoder().to(device), torch.randn(2, 4, 8).to(device)
        mask = torch.tensor(PADDINGS["right"], dtype=torch.bool, device=device)
        with torch.no_grad():
            scripted = torch.jit._script.script(model)(x)
            compiled = torch.compile(model, backend="eager", fullgraph=True)(x, None, mask)
            model.layers[1].linear1.register_forward_hook(lambda *_: None)
            return scripted, compiled, model(x, None, mask)

    assert_matches_cpu(program)


BOXES = [[0.0, 0, 4, 4], [1, 0, 4, 4], [5, 5, 7, 7]]
WIDENED = {
    "inv": torch.linalg.inv,
    "inverse": torch.inverse,
    "solve": lambda x: torch.linalg.solve(x, x.new_ones(8).float()),
    "cholesky": torch.linalg.cholesky,
    "eigvalsh": torch.linalg.eigvalsh,
    "svdvals": torch.linalg.svdvals,
    "rfft": torch.fft.rfft,
    "polar": lambda x: torch.polar(x, x),
    "quantile": lambda x: x[0].quantile(0.3),
    "binary_cross_entropy": lambda x: nn.functional.binary_cross_entropy(x / 16, x.float() / 32),
    "index_copy": lambda x: x.float().index_copy(0, x.new_tensor([1]).long(), x[:1]),
    "grid_sampler_2d": lambda x: torch.grid_sampler_2d(
        x[None, None], x.detach().float().view(1, 4, 8, 2) / 16, 0, 0, False
    ),
    "roi_align": lambda x: torchvision.ops.roi_align(x[None, None], [x.new_tensor(BOXES)], 2),
    "nms": lambda x: torchvision.ops.nms(x.new_tensor(BOXES), x[0, :3], 0.5),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32])
def test_factors_of_any_dtype_are_unpacked(dtype):
    factors, pivots = torch.linalg.lu_factor(10 * torch.randn(2, 3, 4))
    assert_matches_cpu(
        lambda d: torch.lu_unpack(factors.to(d, dtype), pivots.to(d)), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", WIDENED)
def test_autocast_widens_what_takes_no_bfloat16(name):
    def program(device):
        x = torch.rand(8, 8)
        x = (x + x.T + 8 * torch.eye(8)).to(device, torch.bfloat16).requires_grad_()
        with torch.autocast(device):
            result = WIDENED[name](x)
        return result, torch.autograd.grad(result.abs().sum(), x) if result.requires_grad else ()

    assert_matches_cpu(program)


@pytest.mark.filterwarnings("ignore:torchvision.*has no TPU lowering")
@pytest.mark.parametrize("name", ["roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"])
def test_autocast_widens_the_ops_that_torchvision_widens_only_on_cuda(name):
    def call(x):
        if name == "deform_conv2d":
            return torchvision.ops.deform_conv2d(x, x[:, :2], x[..., :1, :1].float())
        return getattr(torchvision.ops, name)(x, [x.new_tensor(BOXES).float()], 2)

    x = torch.randn(1, 4, 8, 8).bfloat16()
    with torch.autocast("tpu"):
        result = call(x.to("tpu"))
    assert torch.equal(result.cpu(), call(x.float()).bfloat16())


def test_autocast_means_bfloat16_on_every_thread():
    run_python("""
        from concurrent.futures import ThreadPoolExecutor
        def elsewhere(function):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(function).result()
        torch = elsewhere(lambda: __import__("torch"))

        def product():
            with torch.autocast("tpu"):
                return (torch.ones(1, 1, device="tpu") @ torch.ones(1, 1, device="tpu")).dtype
        def chosen():
            torch.set_autocast_dtype("tpu", torch.float16)
            return product()

        assert product() == elsewhere(product) == torch.bfloat16
        assert elsewhere(lambda: torch.get_autocast_dtype("tpu")) == torch.bfloat16
        assert elsewhere(chosen) == chosen() == torch.float16
    """)


@pytest.mark.parametrize(
    "fill",
    [
        lambda out: torch.arange(0, 4, out=out),
        lambda out: torch.arange(4, out=out),
        lambda out: torch.linspace(0, 3, 4, out=out),
        lambda out: torch.logspace(0, 3, 4, 2, out=out),
        lambda out: torch.eye(2, out=out),
        lambda out: torch.full((2, 2), 3.0, out=out),
        lambda out: torch.stack([out.new_ones(2), out.new_full((2,), 2)], out=out),
    ],
)
@pytest.mark.parametrize(
    "view", [lambda x: x[:2, 1:3], lambda x: x[:2, :2].T, lambda x: x[::2, ::2]]
)
def test_out_keeps_its_shape_and_strides(fill, view):
    def program(device):
        x = torch.full((4, 4), -1.0, device=device)
        with warnings.catch_warnings(action="error"):
            return x, fill(view(x)).stride()

    assert_matches_cpu(program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_mode_finds_the_cpus_values_and_a_place_of_each(dtype):
    x = torch.randint(4, (5, 9)).to(dtype)
    for dim in 0, 1:
        values, indices = (each.cpu() for each in x.to("tpu").mode(dim, keepdim=True))
        assert torch.equal(values, x.mode(dim, keepdim=True).values)
        assert torch.equal(values, x.gather(dim, indices))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("kind", "bias"), [(nn.LSTM, True), (nn.GRU, True), (nn.LSTMCell, False), (nn.GRUCell, False)]
)
def test_recurrent_layers_have_forward_derivatives(kind, bias):
    def program(device):
        model, x = kind(3, 2, bias=bias).to(device), torch.randn(2, 3).to(device)
        weights = {name: each.detach() for name, each in model.named_parameters()}

        def run(x, weights=weights):
            return torch.func.functional_call(model, weights, x)[0]

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(x, x))).tangent
        return (
            tangent,
            torch.func.grad(lambda x: run(x).sum())(x),
            torch.func.jvp(run, (x, weights), (x, weights)),
            torch.func.jacfwd(run)(x),
            torch.func.jvp(torch.func.grad(lambda x: run(x).sum()), (x,), (x,)),
        )

    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # Its LSTM has none.
        assert_matches_cpu(program)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:, ::2].T, lambda x: x[:0]])
def test_dlpack_copies_to_the_host_and_shares_on_the_device(view):
    expected = torch.arange(12.0).view(3, 4)
    x = expected.to("tpu")
    assert torch.equal(torch.from_dlpack(view(x), device="cpu"), view(expected))
    assert np.array_equal(np.from_dlpack(view(x), device="cpu"), view(expected))
    assert torch.equal(torch.from_dlpack(view(expected), device="tpu"), view(x))
    torch.from_dlpack(view(x), copy=True).zero_()
    torch.from_dlpack(view(x)).neg_()
    view(expected).neg_()
    assert torch.equal(x.cpu(), expected)
    with pytest.raises(ValueError, match="without copying"):
        torch.from_dlpack(x, device="cpu", copy=False)


def test_a_message_to_another_process_keeps_views_types_and_values():
    x = torch.arange(6, device="tpu").bfloat16() * 2
    sent = [x, x[2:].view(2, 2).T, nn.Parameter(x + 1), x[:0].clone(), x > 3]
    message = io.BytesIO(ForkingPickler.dumps(sent))
    received = pickle.load(message)
    torch.testing.assert_close(received, sent, rtol=0, atol=0, check_stride=True)
    assert isinstance(received[2], nn.Parameter) and received[2].requires_grad
    received[0].zero_()
    assert not received[1].any() and x.any()


def test_a_tensor_arrives_through_a_queue(tmp_path):
    (tmp_path / "script.py").write_text("""if True:
        import torch, torch.multiprocessing as mp

        def double(inbox, outbox):
            x = inbox.get(timeout=120)
            outbox.put((x.device.type, (x * 2).tolist() if x.is_cpu else x * 2))

        if __name__ == "__main__":
            for method in "spawn", "fork":
                context = mp.get_context(method)
                inbox, outbox = context.Queue(), context.Queue()
                child = context.Process(target=double, args=(inbox, outbox))
                child.start()
                inbox.put(torch.arange(4, device="tpu")[1:])
                child.join()
                print(*outbox.get(timeout=120))
    """)
    printed = run_python(f"""
        import os, sys
        os.execv(sys.executable, [sys.executable, {str(tmp_path / "script.py")!r}])
    """).stdout
    assert printed.splitlines() == ["tpu tensor([2, 4, 6], device='tpu:0')", "cpu [2, 4, 6]"]


def test_the_device_has_autograd_after_a_backward_pass_on_the_cpu_and_after_a_fork():
    code = """
        import os, torch
        def gradient(device):
            x = torch.ones(2, device=device, requires_grad=True)
            (x * 3).sum().backward()
            return x.grad.tolist()
        assert gradient("cpu") == [3, 3]
        if os.fork() == 0:
            os._exit(0 if gradient("cpu") == gradient("tpu") == [3, 3] else 1)
        assert os.wait()[1] == 0 and gradient("tpu") == [3, 3]
    """
    # Beside a GPU, PyTorch starts its threads at the first backward pass, and no fork can follow.
    run_python(code, TORUS_PLATFORM="cpu", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("moved", ["before", "after"])
@pytest.mark.parametrize("inputs", ["cpu", "tpu"])
def test_data_parallel_runs_a_module_on_the_device(moved, inputs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # A GPU would get the module.

    def program(device):
        module = nn.Bilinear(2, 2, 3)
        model = nn.DataParallel(module.to(device if moved == "before" else "cpu")).to(device)
        x = torch.randn(4, 2).to(inputs if device == "tpu" else "cpu").requires_grad_()
        y = model(x, input2=x * 2)
        y.sum().backward()
        assert y.device.type == device
        return y, x.grad, module.weight.grad

    assert_matches_cpu(program)


@pytest.mark.parametrize(
    ("dtype", "draw"),
    [
        (torch.float32, lambda x: x.uniform_(2, 1)),
        (torch.float32, lambda x: x.uniform_(-3e38, 3e38)),
        (torch.float32, lambda x: x.uniform_(0, float("inf"))),
        (torch.float32, lambda x: x.uniform_(float("nan"), 1)),
        (torch.float16, lambda x: x.uniform_(0, 1e5)),
        (torch.float16, lambda x: x.uniform_(-6e4, 6e4)),
        (torch.complex64, lambda x: x.uniform_(2, 1)),
        (torch.int32, lambda x: x.uniform_(0, 1)),
        (torch.float32, lambda x: x.normal_(0, -1)),
        (torch.float32, lambda x: x.log_normal_(0, 0)),
        (torch.float32, lambda x: x.exponential_(0)),
        (torch.float32, lambda x: x.cauchy_(0, 0)),
        (torch.float32, lambda x: x.geometric_(1)),
        (torch.float32, lambda x: x.bernoulli_(1.5)),
        (torch.uint8, lambda x: x.random_(0, 300)),
        (torch.float32, lambda x: nn.functional.rrelu(x, 0.5, 0.1, training=True)),
    ],
)
def test_a_draw_refuses_the_numbers_that_the_cpu_does(dtype, draw):
    for device in "cpu", "tpu", "tpu":
        with pytest.raises(RuntimeError):
            draw(torch.zeros(3, dtype=dtype, device=device))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.uint8, torch.bool]
)
def test_deterministic_algorithms_fill_new_memory(dtype, deterministic, mode):
    def program(device):
        x = torch.ones(2, dtype=dtype, device=device)
        partly_written = x.new_empty(4)
        partly_written[1:3] = x
        return (
            torch.empty_like(x),
            torch.empty_strided((2, 2), (1, 3), dtype=dtype, device=device),
            partly_written,
            x.clone().resize_(2, 3),
            x.clone().resize_as_(partly_written),
            x.clone().resize_(1).resize_(2),
        )

    assert_matches_cpu(program)


def test_the_filling_can_be_turned_off(deterministic, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    assert not torch.empty(2, device="tpu").resize_(4).isnan().any()
