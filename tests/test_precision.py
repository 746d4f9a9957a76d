"""Autocast, the gradient scaler, the precision of float32 products, and 8-bit numbers."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu, count, run_python

from torch_torus import _tpu_compiler

Precision = torch.tpu.Precision


def test_autocast_uses_bfloat16_on_every_thread():
    x = torch.ones(2, 2, device="tpu")

    def dtypes():
        with torch.autocast("tpu"):
            return (x @ x).dtype, (x @ x).softmax(0).dtype

    with ThreadPoolExecutor(1) as pool:
        assert dtypes() == pool.submit(dtypes).result() == (torch.bfloat16, torch.float32)


def test_a_step_under_autocast_is_near_the_cpus():
    def program(device):
        model = torch.nn.Sequential(
            torch.nn.Conv1d(2, 4, 3), torch.nn.GELU(), torch.nn.Linear(6, 3)
        ).to(device)
        with torch.autocast(device, torch.bfloat16):
            output = model(torch.randn(5, 2, 8).to(device))
            loss = F.mse_loss(output, torch.randn(5, 4, 3).to(device))
        loss.backward()
        return output, loss, [each.grad for each in model.parameters()]

    assert_matches_cpu(program, rtol=1.6e-2, atol=4e-3)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_the_scaler_skips_an_overflow_and_adapts_as_on_the_cpu(name, fused):
    def program(device):
        weights = [torch.randn(shape).to(device).requires_grad_() for shape in [(3, 4), (4,)]]
        optimizer = getattr(torch.optim, name)(weights, lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(device, init_scale=8, growth_interval=2)
        history = []
        for factor in 1, float("inf"), 1, 1, 1:
            optimizer.zero_grad()
            scaler.scale(weights[0].square().sum() + factor * weights[1].sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append([scaler.get_scale(), *(each.detach().clone() for each in weights)])
        assert [scale for scale, *_ in history] == [8, 4, 4, 8, 8]
        return history

    assert_matches_cpu(program)


def test_a_fused_optimizer_neither_reads_nor_recompiles_as_its_rate_changes():
    weights = [torch.randn(4, 4).to("tpu").requires_grad_() for _ in range(3)]
    optimizer = torch.optim.AdamW(weights, fused=True)
    for step in range(6):
        if step == 3:
            count("compiles")
            torch.tpu.reset_stats()
        optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        sum(each.square().sum() for each in weights).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (count("compiles"), count("host_reads")) == (0, 0)


def test_a_fused_optimizer_updates_states_that_share_a_buffer():
    def program(device):
        weight, mean, square = (flat := torch.rand(3, 4).to(device))
        lists = [weight], [torch.randn(4).to(device)], [mean], [square], [], [flat.new_ones(())]
        numbers = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
        torch._fused_adam_(*lists, **numbers, amsgrad=False, maximize=False)
        return flat

    assert_matches_cpu(program)


@pytest.fixture
def emulated():
    torch.tpu.emulate_precision = True
    yield
    torch.tpu.emulate_precision = False


PRODUCTS = {
    "matmul": (torch.matmul, (64, 256), (256, 64)),
    "convolution": (torch.conv2d, (2, 32, 8, 8), (16, 32, 3, 3)),
}


@pytest.mark.parametrize(("product", "x_shape", "w_shape"), PRODUCTS.values(), ids=PRODUCTS)
def test_emulation_rounds_as_each_level_would(emulated, product, x_shape, w_shape):
    x, w = torch.randn(x_shape), torch.randn(w_shape)

    def error(level, exact):
        with torch.tpu.precision(level):
            return (product(x.to("tpu"), w.to("tpu")).cpu() - exact).norm() / exact.norm()

    exact = product(x.double(), w.double())
    assert 2e-3 < error(Precision.DEFAULT, exact) < 3e-3
    assert 3e-6 < error(Precision.HIGH, exact) < 6e-6
    assert error(Precision.HIGHEST, exact) < 1e-6
    assert error(Precision.DEFAULT, product(x.bfloat16().double(), w.bfloat16().double())) < 1e-6


def test_the_variable_emulates_and_pytorchs_setting_chooses_the_level():
    code = """
        import torch
        x = torch.full((2, 2), 1 + 2**-10, device="tpu", requires_grad=True)
        def show():
            y = x @ x
            print(y[0, 0].item(), torch.autograd.grad(y[0, 0], x)[0][0, 1].item())
        show()
        for level in "medium", "high", "highest":
            torch.set_float32_matmul_precision(level)
            show()
    """
    lines = run_python(code, TORUS_EMULATE_PRECISION=1).stdout.splitlines()
    near = 1 + 2**-10
    expected = [(2 * near**2, near), (2, 1), (2 + 2**-8, near), (2 * near**2, near)]
    assert [tuple(map(float, line.split())) for line in lines] == expected


# Each line is run after those above it, and is followed by the passes that products then take.
SETTINGS = {
    "plain": [
        ("", 6),
        ("torch.backends.cudnn.allow_tf32 = True", 6),
        ("torch.backends.cuda.matmul.allow_tf32 = True", 3),
        ("torch.backends.cuda.matmul.allow_tf32 = False", 6),
        ("torch.backends.fp32_precision = 'tf32'", 3),
        ("torch.set_float32_matmul_precision('medium')", 1),
        ("torch.set_float32_matmul_precision('high')", 3),
        ("torch.set_float32_matmul_precision('highest')", 6),
    ],
    "xla": [
        ("import torch_torus.compat; torch_torus.compat.enable_xla(); import torch_xla", 1),
        ("assert torch_xla.backends.get_mat_mul_precision() == 'default'", 1),
        ("torch.backends.cuda.matmul.allow_tf32 = True", 1),
        ("torch.set_float32_matmul_precision('highest')", 6),
        ("torch_xla.backends.set_mat_mul_precision('high')", 3),
    ],
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_matmuls_and_convolutions_follow_the_settings(settings):
    code = f"""
        import torch
        near = 1 + 2**-10
        passes = {{1: 1, 1 + 2**-9: 3, near**2: 6}}
        x = torch.full((1, 1, 1, 1), near).to("tpu")
        for line, _ in {settings}:
            exec(line)
            print(passes[(x @ x).item()], passes[torch.conv2d(x, x).item()])
    """
    lines = run_python(code, TORUS_EMULATE_PRECISION=1).stdout.splitlines()
    assert lines == [f"{passes} {passes}" for _, passes in settings]


@pytest.fixture
def programs_of_products(tmp_path):
    code = """
        import torch
        x = torch.randn(32, 32).to("tpu")
        (x @ x).cpu()
        for level in "medium", "high":
            torch.set_float32_matmul_precision(level)
            (x[None] @ x[None]).cpu()
        one = torch.ones((), device="tpu")
        for dtype in torch.float8_e4m3fn, torch.float8_e5m2:
            torch._scaled_mm(x.to(dtype), x.to(dtype).t(), one, one, out_dtype=torch.float32).cpu()
        torch._int_mm(x.char(), x.char()).cpu()
        (x.bfloat16() @ x.bfloat16()).cpu()
    """
    run_python(code, TORUS_DUMP=tmp_path)
    return list(tmp_path.glob("*.mlir"))


def test_programs_carry_the_level(programs_of_products):
    levels = {re.search(r"precision (\w+)>", path.read_text())[1] for path in programs_of_products}
    assert levels == {"DEFAULT", "HIGH", "HIGHEST"}


@pytest.mark.tpu_compiler
def test_the_tpu_compiler_accepts_each_level_and_8_bit_products(programs_of_products):
    assert programs_of_products
    assert _tpu_compiler.refusals(programs_of_products, ["v5e", "v6e"]) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_accumulate_in_float32(dtype):
    # In their own type, a running sum of ones would stop at 256 or at 2,048.
    ones = torch.ones(1, 8192).to("tpu", dtype)
    first = torch.zeros(8192, dtype=torch.long, device="tpu")
    sums = [
        ones.sum(),
        ones.nansum(),
        ones.mean() * 8192,
        ones.cumsum(1)[0, -1],
        ones.norm(1),
        ones @ ones.t(),
        1 / ones.softmax(1)[0, 0],
        F.avg_pool1d(ones, 8192) * 8192,
        ones.new_zeros(1).index_add(0, first, ones[0]),
        F.embedding_bag(first[None], ones[:, :1], mode="sum"),
    ]
    assert [total.item() for total in sums] == [8192] * len(sums)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_float16_is_cast_to_float8_as_on_the_cpu(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    assert_matches_cpu(lambda device: every.to(device).to(dtype).float(), rtol=0, atol=0)


@pytest.mark.parametrize("by_row", [False, True])
def test_float8_products_are_scaled(by_row):
    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in [(16, 32), (48, 32)])
    scales = [torch.rand(shape if by_row else ()) for shape in [(16, 1), (1, 48)]]
    bias = torch.randn(48)
    expected = (a.float() @ b.float().t()) * scales[0] * scales[1] + bias
    a, b, a_scale, b_scale, bias = (x.to("tpu") for x in [a, b.t(), *scales, bias])
    recipe = F.ScalingType.RowWise if by_row else F.ScalingType.TensorWise
    for actual in (
        torch._scaled_mm(a, b, a_scale, b_scale, bias, out_dtype=torch.float32),
        F.scaled_mm(a, b, a_scale, recipe, b_scale, recipe, bias=bias, output_dtype=torch.float32),
    ):
        torch.testing.assert_close(actual.cpu(), expected)


def test_int8_products_match_the_cpu():
    def program(device):
        a, b = (torch.randint(-128, 128, (32, 64), dtype=torch.int8).to(device) for _ in "ab")
        x, scales = torch.randn(4, 64).to(device), torch.rand(32).to(device) / 100
        return torch._int_mm(a, b.t()), torch._weight_int8pack_mm(x, b, scales)

    assert_matches_cpu(program)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}])
def test_a_narrow_embedding_gradient_is_rounded_once(dtype, options):
    ids = torch.cat([torch.randint(2, 5, (8192,)), torch.tensor([6, 0])]).view(2, -1)
    upstream = torch.randint(0, 4, (*ids.shape, 5))

    def gradient(device, dtype):
        table = torch.zeros(8, 5, device=device, dtype=dtype, requires_grad=True)
        F.embedding(ids.to(device), table, **options).backward(upstream.to(device, dtype))
        return table.grad.cpu()

    assert torch.equal(gradient("tpu", dtype), gradient("cpu", torch.float64).to(dtype))
