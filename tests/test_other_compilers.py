"""The models' programs pass jaxlib's verifier, XLA's CUDA plugin and the TPU's known rules."""

import pickle
from pathlib import Path

import judges
import pytest

from torch_torus import _targets, _tpu_compiler
from torch_torus._planner import planning
from torch_torus._planner.record import Request
from torch_torus._script import Script

TESTS = Path(__file__).parent
PRODUCT = """func.func @main(%a: tensor<2x3xf32>) -> tensor<2x2xf32> {
  %0 = stablehlo.dot_general %a, %a, contracting_dims = [1] x [0]
      : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x2xf32>
  return %0 : tensor<2x2xf32>
}"""


def assert_passes(script, devices, *words, steps=2):
    """Returns the programs' text. They are rehearsed as for a TPU."""
    work = pickle.dumps(Script(str(script), tuple(map(str, words))))
    record = planning._rehearse(Request(work, _targets.parse(f"v6e-{devices}"), steps, 600, []))
    assert {each.effect for each in record.findings} <= {"inexact"}
    texts = [program.labelled for program in record.programs]
    assert texts and list(filter(None, map(judges.objection, texts))) == []
    sources = [_tpu_compiler.Source(each.labelled, each.options) for each in record.programs]
    with judges.cuda_plugin():
        verdicts = _tpu_compiler.compile_all(sources, _targets.parse(f"cuda-{devices}"))
    assert [verdict.refusal for verdict in verdicts if verdict.refusal] == []
    return "".join(texts)


@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet"])
def test_a_model_that_decodes_and_trains(name, request, tmp_path):
    size = "full" if request.config.getoption("--full-size") else "small"
    text = assert_passes(TESTS / "models.py", 1, name, size, "tpu", tmp_path / "results", steps=1)
    assert "stablehlo.dot_general" in text


@pytest.mark.parametrize("form", ["apart", "lockstep"])
def test_a_sharded_model_with_its_collectives(form):
    text = assert_passes(TESTS / "plans/sharded_blocks.py", 8, form, steps=1)
    assert all(
        f"stablehlo.{name}" in text for name in ("all_gather", "all_reduce", "reduce_scatter")
    )


def test_both_judges_do_refuse_a_wrong_program():
    assert "contracting dimension sizes must match" in judges.objection(PRODUCT)
    with judges.cuda_plugin():
        sources = [_tpu_compiler.Source(PRODUCT)]
        (verdict,) = _tpu_compiler.compile_all(sources, _targets.parse("cuda"))
    assert "contracting dimension sizes must match" in verdict.refusal


def test_a_plan_saves_a_cache_whose_keys_are_steady_and_the_targets_own(tmp_path):
    (tmp_path / "job.py").write_text("import torch\n(torch.ones(9).to('tpu') * 2).cpu()")
    work = pickle.dumps(Script(str(tmp_path / "job.py")))
    with judges.cuda_plugin():
        plans = planning.make_plans(work, ["cuda", "cuda", "cpu"], save_cache=tmp_path / "cache")
    assert all(plan.compiled and plan.fits and len(plan.programs) == 1 for plan in plans)
    assert len(list(tmp_path.glob("cache/*.torus"))) == 2
