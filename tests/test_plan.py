import copy
import json
import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import planned
import pytest
import torch
from support import python, torus
from torch import nn

from torch_torus import _targets
from torch_torus._planner import analysis, page, planning, report
from torch_torus._planner.record import PlanError, Request
from torch_torus._script import Script
from torch_torus._tpu_compiler import Verdict

GIB = 1 << 30
LLAMA = str(Path(__file__).parents[1] / "examples/llama.py")
LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(10):
    loss = model(torch.randn(8, 16).to("tpu")).sum()
    loss.backward()
    optimizer.step()
"""


def script(folder, *parts):
    path = folder / "train.py"
    path.write_text("import torch\n" + "".join(map(textwrap.dedent, parts)))
    return str(path)


def plan_of(path, target="v6e", *arguments, **options):
    work = pickle.dumps(Script(path, arguments))
    return planning.make_plans(work, [target], **{"compile": False, **options})[0]


@pytest.mark.parametrize("job", ["perceptron", "convolutions", "llama"])
def test_a_plan_for_the_cpu_foretells_the_real_run(job, tmp_path):
    plan = plan_of(planned.__file__, "cpu", job, compile=True, save_cache=tmp_path / "cache")

    # With this threshold, glibc returns each buffer's pages as soon as it is freed.
    settings = {"TORUS_CACHE_DIR": tmp_path / "cache", "TORUS_DUMP": tmp_path / "dump"}
    command = python("", MALLOC_MMAP_THRESHOLD_=65536, **settings)
    real = subprocess.run(**command | {"args": [sys.executable, planned.__file__, job]}, check=True)
    peak, compiles = map(int, real.stdout.split())

    assert plan.fits and plan.peak_bytes == pytest.approx(peak, rel=0.1)
    assert {each.id for each in plan.programs} == {x.stem for x in (tmp_path / "dump").iterdir()}
    assert compiles == 0
    assert plan.new_programs_in_last_step == 0
    if job == "llama":
        layers, width, mlp, words, batch, length = planned.LLAMA.values()
        weights = layers * (4 * width**2 + 3 * width * mlp) + width * words
        textbook = batch * length * (6 * weights + 12 * layers * width * length)
        assert plan.step_flops == pytest.approx(textbook, rel=0.05)


def test_a_model_larger_than_the_machine_is_found_not_to_fit_one_chip(tmp_path):
    measured = "import resource, sys; from torch_torus._cli import main; status = main(); "
    measured += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
    command = python(measured)
    command["args"] += ["plan", "--target", "v5e,v6e-64", "--no-compile"]
    command["args"] += ["--json", tmp_path / "plan.json", "--html", tmp_path / "plan.html"]
    result = subprocess.run(
        **command | {"args": [*command["args"], LLAMA, "--size", "8b"]}, check=False
    )

    assert result.returncode == 1, result.stderr
    assert int(result.stdout.split()[-1]) * 1024 < 2 * GIB
    assert re.search(r"v5e +1 +no .*\nv6e-64 +64 +likely", result.stdout)
    alone, sharded = json.loads((tmp_path / "plan.json").read_text())
    weights = 8_030_261_248 * 4
    assert (alone["version"], alone["fits"], alone["compiled"]) == (1, False, False)
    assert "optimizer state" in alone["cause"]
    assert alone["memory"]["parameters"] == weights
    assert alone["memory"]["optimizer_state"] == 2 * weights
    assert sum(alone["memory"].values()) == alone["peak_bytes"]
    assert sharded["memory"]["optimizer_state"] == pytest.approx(2 * weights / 64, rel=0.01)
    assert sharded["step_flops"] == alone["step_flops"]
    # Two gathers and a scatter of the weights in bfloat16, over two links.
    assert sharded["collective_seconds"] == pytest.approx(1.5 * weights / 1.8e11, rel=0.3)
    assert (tmp_path / "plan.html").read_text().count("<svg") == 2


def test_pretrained_and_converted_weights_take_no_memory(tmp_path):
    # A sparse file: 16 GiB of weights that take no disk.
    import transformers

    config = transformers.LlamaConfig(num_hidden_layers=20, vocab_size=1000, dtype="float32")
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    header, size = {}, 0
    for name, x in shapes.items():
        header[name] = {"dtype": "F32", "shape": x.shape, "data_offsets": [size, size + x.nbytes]}
        size += x.nbytes
    text = json.dumps(header).encode().ljust(1 << 16)
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)

    path = script(
        tmp_path,
        f"""
        import transformers
        model = transformers.LlamaForCausalLM.from_pretrained({str(tmp_path)!r}, dtype="bfloat16")
        extra = torch.nn.init.trunc_normal_(torch.empty(1 << 15, 1 << 15)) * 0.02
        model.to("tpu")(torch.ones(1, 8, dtype=torch.long).to("tpu")).logits.cpu()
        # `ru_maxrss` would start at the size of the process that forked this one.
        assert int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) < 2 << 20
        """,
    )
    plan = plan_of(path)
    assert plan.memory["parameters"] == size // 2
    assert "never ended a step" in plan.notes[0]


def test_ddp_dtensor_and_lockstep_plan_for_many_ranks_and_compile(tmp_path):
    path = script(
        tmp_path,
        """
        import os, torch.distributed as dist
        from torch.distributed.tensor import parallel

        dist.init_process_group()
        assert (dist.get_world_size(), os.environ["LOCAL_RANK"]) == (8, "0")
        names = [None] * 8
        dist.all_gather_object(names, "same", group=dist.new_group(backend="gloo"))
        assert names == ["same"] * 8
        mesh = dist.device_mesh.init_device_mesh("tpu", (2, 4), mesh_dim_names=("data", "tensor"))
        split = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Linear(64, 16)).to("tpu")
        styles = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(split, mesh["tensor"], styles)
        whole = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16).to("tpu"))
        optimizers = [torch.optim.Adam(each.parameters()) for each in (split, whole)]
        while True:
            with torch.tpu.distributed.spmd_safe():
                hidden = split(torch.randn(8, 16).to("tpu")) + 1
            whole(hidden).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        """,
    )
    plan = plan_of(path, "cpu-8", compile=True)
    assert plan.fits and plan.steps == 4 and plan.collective_seconds > 0
    assert any("all_reduce" in program.name for program in plan.programs)
    assert plan.timeline["parameters"][-1] == 4 * (2 * 16 * 16 + 16 + 16 + 16 * 17)
    assert plan.notes == ()


def test_reads_are_true_where_they_can_be_and_placeholders_are_listed():
    def step(model, mask):
        assert int((mask.cumsum(1) > 1).sum()) == 6
        loss = model(torch.ones(2, 4, device="tpu")).sum()
        assert torch.isfinite(loss) and not loss.isnan() and loss.item() == 1
        assert torch.linalg.eig(torch.eye(2, device="tpu"))[0].shape == (2,)

    mask = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]], device="tpu")
    plan = torch.tpu.plan(step, nn.Linear(4, 4).to("tpu"), mask, target="v5e-4", compile=False)
    first = step.__code__.co_firstlineno
    assert [(line.line - first, line.count) for line in plan.placeholder_reads] == [(3, 12)]
    assert {line.line - first for line in plan.host_reads} == {1, 3, 4}
    assert [(line.line - first, line.details) for line in plan.fallbacks] == [
        (4, ("aten::linalg_eig",))
    ]
    assert "no process group" in plan.notes[0]


def test_planning_a_function_leaves_its_arguments_alone_and_gives_advice():
    attention = nn.MultiheadAttention(1024, 16, batch_first=True)
    model = nn.ModuleList([attention, nn.Linear(1024, 1030), nn.Linear(1030, 4096)]).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    before = copy.deepcopy(model.state_dict())

    def step(model, optimizer):
        x = torch.randn(8, 2048, 1024, device="tpu")
        x = model[0](x, x, x, need_weights=False)[0]
        model[2](model[1](x)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    slow, fast = torch.tpu.plan(step, model, optimizer, target=["v5e", "v6e"], compile=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    # Tiles make 1,032 rows of each weight's 1,030, and 1,152 elements of the bias's.
    padding = 4 * (2 * 1024 + 2 * 4096 + 122)
    assert fast.memory["parameters"] == sum(each.nbytes for each in model.parameters()) + padding
    assert fast.step_seconds < slow.step_seconds and 0 < fast.flop_utilization < 1
    advice = {each.kind: each for each in fast.advice}
    assert advice.keys() == {"head_size", "tiles", "precision", "bfloat16"}
    assert "size 64" in advice["head_size"].text and "1030" in advice["tiles"].text
    assert advice["tiles"].line == step.__code__.co_firstlineno + 3
    assert all(0 < each.gain_seconds < fast.step_seconds for each in fast.advice)


def test_the_advice_on_precision_gains_what_it_says():
    def step(weight):
        (torch.randn(4096, 4096, device="tpu") @ weight).sum().item()

    weight = torch.empty(4096, 4096, device="tpu")
    exact = torch.tpu.plan(step, weight, target="v6e", compile=False)
    with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
        coarse = torch.tpu.plan(step, weight, target="v6e", compile=False)
    (advice,) = (each for each in exact.advice if each.kind == "precision")
    assert "6 passes" in advice.text and 'set_float32_matmul_precision("medium")' in advice.text
    assert advice.gain_seconds == pytest.approx(exact.step_seconds - coarse.step_seconds, rel=0.2)
    assert "precision" not in {each.kind for each in coarse.advice}


def test_a_rehearsal_never_replaces_a_checkpoint(tmp_path):
    files = [tmp_path / name for name in ("model.pt", "model.safetensors", "model.pickle")]
    for file in files:
        file.write_text("trained")
    path = script(
        tmp_path,
        f"""
        import pickle, safetensors.torch
        files = {list(map(str, files))}
        model = torch.nn.Linear(16, 2).to("tpu")
        torch.save(model.state_dict(), files[0])
        safetensors.torch.save_file(model.state_dict(), files[1])
        with open(files[2], "wb") as file:
            pickle.dump(1, file)
        """,
        LOOP,
    )
    assert len(plan_of(path).notes) == 3
    assert [file.read_text() for file in files] == ["trained"] * 3


def test_a_script_for_torchrun_plans_for_one_chip(tmp_path):
    start = """
    import os
    model = torch.nn.Linear(16, 2).to(f"tpu:{os.environ['LOCAL_RANK']}")
    torch.distributed.init_process_group("tpu_dist")
    assert torch.tpu.get_device_name() == "TPU v5p"
    """
    assert plan_of(script(tmp_path, start, LOOP), "v5p").fits


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "x = torch.ones(9, 9, device='tpu'); 1 / ((x @ x).sum().item() - 1)",
            r"failed before it ended a step: ZeroDivisionError.*\n.*placeholder.*train.py:2",
        ),
        ("print('only the CPU')", "never ended a step: it ran nothing"),
        ("import os; os.abort()", "ended by SIGABRT"),
    ],
)
def test_a_script_that_gives_no_plan_is_explained(code, message, tmp_path):
    with pytest.raises(PlanError, match=message):
        plan_of(script(tmp_path, code))


def test_a_script_that_hangs_is_stopped(tmp_path):
    with pytest.raises(PlanError, match=r"did not end step 1 within 2 seconds.*train.py:2"):
        plan_of(script(tmp_path, "import time; time.sleep(99)"), timeout=2)


def test_a_loop_with_no_step_is_stopped(tmp_path):
    code = "x = torch.ones(9).to('tpu'); torch.tpu.eager_mode = 'strict'\nwhile True: x = x + 1"
    with pytest.raises(PlanError, match=r"within 50,000 launches. It was at .*train.py:3"):
        plan_of(script(tmp_path, code))


def test_an_unknown_target_is_refused_before_the_script_runs(tmp_path):
    result = torus("plan", "--target", "cpu,v9-8", script(tmp_path, "print('ran')"))
    assert result.returncode == 2
    assert (
        result.stderr.startswith("torus: There is no target 'v9-8'") and "ran" not in result.stderr
    )


@pytest.mark.parametrize(
    ("name", "shape", "devices", "hosts"),
    [
        ("v5e", (1, 1), 1, 1),
        ("V5litepod-16", (4, 4), 16, 4),
        ("v6e-8", (2, 4), 8, 1),
        ("v6e-256", (16, 16), 256, 64),
        ("v4-32", (2, 2, 4), 16, 4),
        ("v5p-1024", (8, 8, 8), 512, 128),
        ("v5p-17920", (16, 20, 28), 8960, 2240),
        ("tpu7x-256", (4, 4, 8), 256, 32),
    ],
)
def test_a_name_gives_the_slice(name, shape, devices, hosts):
    target = _targets.parse(name)
    assert (target.shape, target.devices, target.hosts) == (shape, devices, hosts)


@pytest.mark.parametrize(
    "name", ["", "v6e-0", "v6e-12", "v6e-512", "v5p-7", "v4-0", "v4-8320", "cpu-65"]
)
def test_a_slice_that_does_not_exist_is_refused(name):
    with pytest.raises(ValueError, match="There is no target"):
        _targets.parse(name)


def test_the_compilers_verdicts_decide_the_plan_and_text_stays_text(tmp_path):
    folder = tmp_path / '<b x="1">'
    folder.mkdir()
    path = script(folder, "model = torch.nn.Linear(16, 2).to('tpu')", LOOP)
    target = _targets.parse("v5e")
    record = planning._rehearse(Request(pickle.dumps(Script(path)), target, 4, 60, []))

    def plan_with(verdict):
        return analysis.analyse(record, [verdict] * len(record.programs), target)

    launches = sum(record.events[at].program is not None for at in record.last_step)
    assert plan_with(Verdict(cycles=1_503_000)).step_seconds == pytest.approx(launches * 1e-3, 0.01)
    assert "activations" in plan_with(Verdict(temporary_bytes=16 * GIB)).cause
    assert "alone does not fit" in plan_with(Verdict("CompileTimeHbmOom: 20G of 15.75G")).cause
    refused = plan_with(Verdict("<script>"))
    assert not refused.fits and "refuses" in report.as_text([refused])
    html = page.as_html([refused], path)
    assert "<b x" not in html and "<script" not in html and "http" not in html


def test_run_prints_the_report_and_passes_arguments_and_status(tmp_path):
    code = (
        "import sys; print(sys.argv[1:], __name__)\n"
        + "(torch.ones(3).to('tpu') * 2).cpu(); sys.exit(3)"
    )
    result = torus("run", script(tmp_path, code), "--", "a b", "--help")
    assert (result.returncode, result.stdout) == (3, "['--', 'a b', '--help'] __main__\n")
    assert re.search(r"Compiles: 1\n.*train.py:3\nHost reads: 1\n", result.stderr)


@pytest.mark.tpu_compiler
def test_the_tpu_compiler_plans_a_sharded_model():
    plan = plan_of(LLAMA, "v6e-8", "--length", "256", compile=True)
    assert plan.fits and all(program.compile_seconds > 0 for program in plan.programs)
    assert 0 < plan.flop_utilization < 1
