"""jaxlib's verifier and XLA's CUDA plugin. test_models.py gives them the models' programs."""

import pickle
import re
from pathlib import Path

import judges
import pytest

from torch_torus import _targets, _tpu_compiler
from torch_torus._planner import planning
from torch_torus._planner.record import Request
from torch_torus._script import Script

PRODUCT = """func.func @main(%a: tensor<2x3xf32>) -> tensor<2x2xf32> {
  %0 = stablehlo.dot_general %a, %a, contracting_dims = [1] x [0]
      : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x2xf32>
  return %0 : tensor<2x2xf32>
}"""


@pytest.mark.parametrize("form", ["apart", "lockstep"])
def test_a_sharded_model_with_its_collectives(form):
    work = pickle.dumps(
        Script(str(Path(__file__).with_name("plans") / "sharded_blocks.py"), (form,))
    )
    record = planning._rehearse(Request(work, _targets.parse("v6e-8"), 1, 600, []))
    assert {each.effect for each in record.findings} <= {"inexact"}
    texts = [program.labelled for program in record.programs]
    for name in "all_gather", "all_reduce", "reduce_scatter":
        assert any(f"stablehlo.{name}" in text for text in texts)
    assert list(filter(None, map(judges.objection, texts))) == []
    sources = [_tpu_compiler.Source(each.labelled, each.options) for each in record.programs]
    with judges.cuda_plugin():
        verdicts = _tpu_compiler.compile_all(sources, _targets.parse("cuda-8"))
    assert [verdict.refusal for verdict in verdicts if verdict.refusal] == []


def test_both_judges_do_refuse_a_wrong_program():
    assert "contracting dimension sizes must match" in judges.objection(PRODUCT)
    with judges.cuda_plugin():
        sources = [_tpu_compiler.Source(PRODUCT)]
        (verdict,) = _tpu_compiler.compile_all(sources, _targets.parse("cuda"))
    assert "contracting dimension sizes must match" in verdict.refusal


@pytest.mark.parametrize("quotient", ["x / x.flip(0)", "x / x.sum(1, keepdim=True)"])
def test_a_gpu_is_told_to_round_its_quotients(quotient, tmp_path, monkeypatch):
    job = tmp_path / "job.py"
    job.write_text(f"import torch\nx = torch.rand(256, 512).to('tpu').exp()\n({quotient}).cpu()")
    record = planning._rehearse(
        Request(pickle.dumps(Script(str(job))), _targets.parse("cuda"), 1, 600, [])
    )
    sources = [_tpu_compiler.Source(each.labelled, each.options) for each in record.programs]
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path} --xla_dump_emitter_re=.*")
    with judges.cuda_plugin():
        _tpu_compiler.compile_all(sources, _targets.parse("cuda"))
    assembly = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert set(re.findall(r"div\.\w+\.f32", assembly)) == {"div.rn.f32"}


def test_a_plan_saves_a_cache_whose_keys_are_steady_and_the_targets_own(tmp_path):
    (tmp_path / "job.py").write_text("import torch\n(torch.ones(9).to('tpu') * 2).cpu()")
    work = pickle.dumps(Script(str(tmp_path / "job.py")))
    with judges.cuda_plugin():
        plans = planning.make_plans(work, ["cuda", "cuda", "cpu"], save_cache=tmp_path / "cache")
    assert all(plan.compiled and plan.fits and len(plan.programs) == 1 for plan in plans)
    assert len(list(tmp_path.glob("cache/*.torus"))) == 2
