"""Ops with no lowering run on the CPU, and never silently."""

import warnings

import pytest
import torch
from support import assert_matches_cpu, next_line, run_python

quietly = pytest.mark.filterwarnings("ignore:.*has no TPU lowering")


def test_it_is_counted_and_warns_once_at_the_users_line():
    x = torch.tensor([0.5, 2.0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            line = next_line()
            result = torch.special.airy_ai(x.to("tpu"))
    assert result.is_tpu and torch.equal(result.cpu(), torch.special.airy_ai(x))
    assert torch.tpu.stats()["fallbacks"] == {"aten::special_airy_ai": 3}
    (warning,) = caught
    assert f"{warning.filename}:{warning.lineno}" == line
    assert "aten::special_airy_ai" in str(warning.message)


def test_the_variable_makes_it_an_error():
    code = """
        import pytest, torch
        x = torch.ones(2, device="tpu")
        with pytest.raises(NotImplementedError, match="aten::special_airy_ai at <string>:5"):
            torch.special.airy_ai(x)
        print(x * 2)
    """
    assert "[2., 2.]" in run_python(code, TORUS_FALLBACK="error").stdout


@quietly
def test_it_writes_through_views_resizes_outputs_and_has_gradients(mode):
    def program(device):
        base = torch.rand(3, 4).add(1).to(device)
        base[:, 1].digamma_()
        out = torch.empty(0, device=device)
        torch.lgamma(base, out=out)
        x = torch.rand(3, 3).to(device).requires_grad_()
        torch.linalg.matrix_exp(x).sum().backward()
        return base, out, x.grad

    assert_matches_cpu(program)


@quietly
def test_it_serves_arguments_that_a_lowering_does_not():
    assert_matches_cpu(lambda device: torch.tensor([1 + 2j]).to(device).sin())
    assert torch.tpu.stats()["fallbacks"] == {"aten::sin": 1}


@quietly
def test_a_cast_to_float8_overflows_as_on_the_cpu():
    assert_matches_cpu(lambda d: torch.tensor([1.3, 500]).to(d).to(torch.float8_e4m3fn).float())


@quietly
def test_its_random_numbers_follow_the_devices_generator():
    rates = torch.full((50,), 20.0, device="tpu")
    cpu_state = torch.get_rng_state()
    torch.tpu.manual_seed(3)
    first, second = torch.poisson(rates), torch.poisson(rates)
    torch.tpu.manual_seed(3)
    assert torch.equal(torch.poisson(rates), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)
