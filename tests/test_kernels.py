import functools
import runpy
import traceback
from pathlib import Path

import helion
import helion.language as hl
import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas as pl
from support import count, next_line, run_python
from torch.nn import functional
from torch.tpu.ops import register_lowering, stablehlo_op, type_of
from torch.tpu.pallas import custom_jax_kernel, helion_kernel, jax_op

from torch_torus import _tpu_compiler
from torch_torus._kernels import tracing

EXAMPLE = Path(__file__).parents[1] / "examples/pallas_kernel.py"
TEXT = """
#loc1 = loc("a.py":1:0)
module @anything attributes {note = "func.func @main() {"} {
  func.func public @main(%x: tensor<2x3xf32> {test.a = "}"} loc(#loc1), %n: tensor<i32>)
      -> (tensor<2x3xf32> {test.name = "twice"}, tensor<i32>) {
    %y = func.call @twice(%x) : (tensor<2x3xf32>) -> tensor<2x3xf32> loc(#loc1)  // A } here.
    %m = stablehlo.negate %n : tensor<i32>
    return %y, %m : tensor<2x3xf32>, tensor<i32>
  }
  func.func @twice(%x: tensor<2x3xf32>) -> tensor<2x3xf32> attributes {test.b = 1} {
    %y = stablehlo.add %x, %x : tensor<2x3xf32>
    return %y : tensor<2x3xf32>
  }
}
"""


def close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, check_device=False, **tolerances)


def pair(*shape, **options):
    host = torch.randn(shape, requires_grad=True, **options)
    return host, host.detach().to("tpu").requires_grad_()


def add_in_pallas(x, y):
    def kernel(x, y, out):
        out[...] = x[...] + y[...]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, y)


def test_a_pallas_kernel_joins_the_program_in_each_mode(mode):
    add = custom_jax_kernel(add_in_pallas)
    x = torch.randn(8, 128)
    on_device = x.to("tpu")
    result = add(on_device.exp(), on_device.T.contiguous().T).sin()
    assert (count("host_reads"), mode != "fused" or count("launches") == 1) == (0, True)
    close(result, (x.exp() + x).sin())


def test_the_example_trains_as_the_plain_formula_does():
    train = runpy.run_path(str(EXAMPLE))["train"]
    losses = list(train())
    assert losses == pytest.approx(list(train("cpu", lambda a, b: functional.silu(a) * b)), 1e-3)
    assert losses[-1] < losses[0] / 5


@pytest.mark.parametrize("compiled", [False, True])
def test_results_statics_and_gradients_with_one_trace_for_each_signature(compiled, fresh_compiler):
    traces = []

    @custom_jax_kernel(static_argnums=1)
    def kernel(parts, power, *, axis):
        traces.append(power)
        x, y = parts
        return (x**power * y).sum(axis), jnp.argmax(x, axis)

    def run(x, y, power):
        total, best = kernel([x.tanh(), y], power, axis=1)
        return total + 1, best

    run = torch.compile(run, fullgraph=True) if compiled else run
    for rows, power in [(4, 2), (4, 2), (4, 3), (6, 2), (4, 2)]:
        (x, device_x), (y, device_y) = pair(rows, 5), pair(rows, 5)
        total, best = run(device_x, device_y, power)
        expected = (x.tanh() ** power * y).sum(1) + 1
        close((total, best), (expected, x.argmax(1).int()))
        close(
            torch.autograd.grad(total.sum(), [device_x, device_y]),
            torch.autograd.grad(expected.sum(), [x, y]),
        )
    assert traces == [2, 2, 3, 3, 2, 2]  # Forward and backward.


def test_wide_complex_and_second_derivatives_and_linear_algebra():
    big = torch.tensor([1 << 40], device="tpu")
    assert custom_jax_kernel(lambda x: x + 1)(big).item() == (1 << 40) + 1

    z, on_device = pair(3, dtype=torch.complex64)
    weights = torch.randn(3, dtype=torch.complex64)
    close(
        torch.autograd.grad(custom_jax_kernel(jnp.exp)(on_device), on_device, weights.to("tpu")),
        torch.autograd.grad(z.exp(), z, weights),
    )

    x, on_device = pair(3)
    (slope,) = torch.autograd.grad(
        custom_jax_kernel(jnp.sin)(on_device).sum(), on_device, create_graph=True
    )
    close(torch.autograd.grad(slope.sum(), on_device)[0], -x.sin())

    matrix = torch.rand(4, 4) + 4 * torch.eye(4)
    matrix = matrix + matrix.T
    close(custom_jax_kernel(jnp.linalg.cholesky)(matrix.to("tpu")), torch.linalg.cholesky(matrix))


def test_a_kernel_sees_no_padding(poison):
    mean = custom_jax_kernel(lambda x: (x.mean(0), x + 1))
    x = torch.randn(5, 3)
    padded = x.to("tpu")
    torch.tpu.mark_dynamic(padded, 0)
    close(mean(padded), (x.mean(0), x + 1))


def test_a_donated_buffer_is_reused_and_a_tensor_that_is_kept_stays_whole(tmp_path):
    code = """
    import torch
    bump = torch.tpu.pallas.custom_jax_kernel(lambda n, x: x.at[0].add(n), donate_argnums=1)
    x = torch.randn(4).to("tpu")
    first = x.tolist()
    assert bump(1, x)[0].item() != first[0] and x.tolist() == first
    x = bump(2, x)
    assert abs(x.tolist()[0] - first[0] - 2) < 1e-6
    """
    run_python(code, TORUS_DUMP=tmp_path)
    assert sorted("aliasing_output" in path.read_text() for path in tmp_path.iterdir()) == [
        False,
        True,
    ]


@pytest.mark.parametrize("compiled", [False, True])
def test_jax_op_defines_an_operator_from_annotations(compiled, fresh_compiler):
    @jax_op(f"test::affine_{compiled}")
    def affine(
        x: jax.Array, shift: jax.Array | None, factor: float = 2.0, *, sign: int = 1
    ) -> tuple[jax.Array, jax.Array]:
        return sign * factor * x * x + (0 if shift is None else shift), x.max()

    def run(x, shift):
        return (
            affine(x, shift, 3.0, sign=-1)[0]
            + getattr(torch.ops.test, f"affine_{compiled}")(x, None)[0]
        )

    assert isinstance(affine, torch.library.CustomOpDef)
    (x, device_x), (shift, device_shift) = pair(4), pair(4)
    result = (torch.compile(run, fullgraph=True) if compiled else run)(device_x, device_shift)
    close(result, shift - x * x)
    close(torch.autograd.grad(result.sum(), [device_x, device_shift]), (-2 * x, torch.ones(4)))


def test_a_custom_rule_replaces_the_gradient():
    def rounded(x: jax.Array) -> jax.Array:
        return jnp.round(x)

    op = jax_op("test::rounded", rounded)
    op.register_autograd(lambda _, grad: grad)
    _, x = pair(3)
    close(torch.autograd.grad(op(x).sum(), x)[0], torch.ones(3))


def test_a_helion_kernel_runs_on_the_device():
    @helion.kernel(backend="pallas", config=helion.Config(block_sizes=[8, 128]), static_shapes=True)
    def gated(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        for tile in hl.tile(out.size()):
            out[tile] = torch.sigmoid(x[tile]) * y[tile]
        return out

    x, y = torch.randn(2, 16, 256)
    close(helion_kernel(gated)(x.to("tpu"), y.to("tpu")), x.sigmoid() * y)


def test_failures_name_the_cause_and_the_users_line():
    x = torch.ones(8, 128, device="tpu", requires_grad=True)
    with pytest.raises(
        RuntimeError, match=r"could not trace the kernel <lambda>.*boolean"
    ) as raised:
        line = next_line()
        custom_jax_kernel(lambda x: x if x.sum() > 0 else -x)(x)
    assert line in [f"{each.filename}:{each.lineno}" for each in traceback.extract_tb(raised.tb)]
    with pytest.raises(RuntimeError, match="calls back into Python"):
        custom_jax_kernel(lambda x: jax.debug.print("{}", x) or x)(x)
    with pytest.raises(RuntimeError, match=r"needs jax\.custom_vjp"):
        custom_jax_kernel(add_in_pallas)(x, x).sum().backward()
    with pytest.raises(ValueError, match="number 1 is on cpu"):
        custom_jax_kernel(jnp.add)(x, torch.ones(1))
    with pytest.raises(TypeError, match="annotation"):
        jax_op("test::bare", lambda x: x)

    broken = stablehlo_op(TEXT.replace("stablehlo.negate", "stablehlo.nonsense"))
    good = torch.ones(2, 3, device="tpu").exp()
    line = next_line()
    bad, _ = broken(good, torch.tensor(1, dtype=torch.int32, device="tpu"))
    with pytest.raises(RuntimeError, match=f"torus::kernel at {line} failed"):
        bad.cpu()
    close(good, torch.ones(2, 3).exp())


def test_kernels_of_one_text_keep_their_own_gradients():
    def with_slope(slope):
        function = jax.custom_vjp(lambda x: x * 2)
        function.defvjp(lambda x: (x * 2, None), lambda _, grad: (grad * slope,))
        return custom_jax_kernel(function)

    kernels = {slope: with_slope(slope) for slope in (3, 5)}
    for slope in 3, 5, 3:
        x = torch.ones(2, device="tpu", requires_grad=True)
        kernels[slope](x).sum().backward()
        assert x.grad.tolist() == [slope, slope]


def test_what_the_plugins_stablehlo_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(tracing, "_plugin_version", lambda: "1.0.0")
    exact = functools.partial(jax.lax.exp, accuracy=jax.lax.AccuracyMode.HIGHEST)
    x = torch.ones(3, device="tpu")
    close(custom_jax_kernel(jnp.exp)(x), torch.ones(3).exp())
    with pytest.raises(RuntimeError, match=r"newer StableHLO than the plugin's, which is 1\.0\.0"):
        custom_jax_kernel(exact)(x)


def test_only_kernels_need_jax_and_its_absence_gives_the_command():
    code = """
    import sys
    sys.modules["jax"] = None
    import pytest, torch
    assert torch.tpu.ops.ragged_dot and torch.tpu.embedding.SGD
    with pytest.raises(ImportError, match="-m pip install jax"):
        torch.tpu.pallas
    """
    run_python(code)


def test_an_op_from_text(mode):
    x = torch.randn(3, 2)
    number = torch.tensor(5, dtype=torch.int32)
    squared = stablehlo_op(TEXT.replace("stablehlo.add", "stablehlo.multiply"))
    close(squared(*stablehlo_op(TEXT)(x.to("tpu").T, number.to("tpu"))), (4 * x.T**2, number))
    with pytest.raises(RuntimeError, match="must be tensor<2x3xf32>, but is tensor<3x2xf32>"):
        squared(x.to("tpu"), number.to("tpu"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no `func.func @main"),
        (TEXT.replace("2x3", "?x3"), "fixed sizes"),
        ("func.func @main(%x: tensor<f32>) -> tensor<f32> {", "never closed"),
    ],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        stablehlo_op(text)


def test_a_lowering_from_outside(fresh_compiler):
    @torch.library.custom_op("test::flipped", mutates_args=())
    def flipped(x: torch.Tensor, axis: int) -> torch.Tensor:
        return x.flip(axis)

    flipped.register_fake(lambda x, axis: torch.empty_like(x))
    lowered = []

    def lower(x, axis):
        lowered.append(axis)
        return f"""func.func @main(%x: {type_of(x)}) -> {type_of(x)} {{
          %y = stablehlo.reverse %x, dims = [{axis}] : {type_of(x)}
          return %y : {type_of(x)}
        }}"""

    register_lowering("test::flipped", lower)
    x = torch.randn(2, 3)
    for run in flipped, torch.compile(lambda x, axis: flipped(x, axis), fullgraph=True):
        close([run(x.to("tpu"), axis) for axis in (0, 1)], [x.flip(0), x.flip(1)])
    assert lowered == [0, 1]


def mosaic_programs(folder):
    """The example's programs for a TPU, as a rehearsal lists them."""
    code = f"""
    import pathlib, runpy, torch
    from torch_torus import _C, _platforms, _runtime
    _platforms.rehearsed_generation = "v6e"
    _runtime.open_runtime(dry_run=True)
    list(runpy.run_path({str(EXAMPLE)!r})["train"](steps=1))
    for number, (text, _) in enumerate(_C.take_dry_launches(with_text=True)):
        if "tpu_custom_call" in text:
            pathlib.Path({str(folder)!r}, f"{{number}}.mlir").write_text(text)
    """
    run_python(code)
    return sorted(folder.iterdir())


def test_for_a_tpu_pallas_becomes_a_mosaic_call(tmp_path):
    assert len(mosaic_programs(tmp_path)) == 2


@pytest.mark.tpu_compiler
def test_the_tpu_compiler_accepts_the_mosaic_calls(tmp_path):
    verdicts = _tpu_compiler.verdicts(mosaic_programs(tmp_path), ["v6e"])
    assert [(each.refusal, "tpu_custom_call" in each.kernels) for each in verdicts] == [
        (None, True)
    ] * 2
