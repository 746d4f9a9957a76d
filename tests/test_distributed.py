"""Jobs of several ranks: processes under torchrun, which exchange through Gloo, and threads on the
devices of one plugin, which run StableHLO collectives as a TPU does."""

import functools
import re
import socket
import subprocess

import jobs
import pytest
import torch
from ranks import collectives
from ranks import model as models
from support import python

COLLECTIVES = [f"collectives.{program.__name__}" for program in collectives.ALL]
FAILURES = [
    "failures.mismatches",
    "failures.a_mismatch_in_backward",
    "failures.one_rank_runs_out_of_memory",
]
ON_A_LINE = ["ddp", "fsdp", "fsdp_in_bfloat16", "tensor", "pipeline", "synchronized_norm"]
ON_A_PLANE = ["hybrid", "fsdp_and_tensor"]
IN_LOCKSTEP = ["ddp", "ddp+lockstep", "fsdp_and_tensor+lockstep"]


def training(*kinds):
    return [f"training.{kind}" for kind in kinds]


QUICK = {
    "2 processes": [
        *COLLECTIVES,
        *(f"{name}+cpu" for name in COLLECTIVES),
        "collectives.random_dtensors",
        "collectives.graphed_in_lockstep",
        "collectives.ddp_with_sparse_gradients",
        "collectives.a_gloo_group_beside_a_world_that_is_bound_to_its_device",
        *("attention.on_a_line", "attention.refusals", "attention.over_a_ring"),
        "kernels.on_dtensors",
        "loading.shards",
        "kernels.sharded_table",
        "failures.in_debug_mode_a_mismatch_raises_at_its_call",
        *FAILURES,
        "failures.one_rank_stays_away",
        "failures.one_rank_misses_a_monitored_barrier",
        *training("ranks_that_differ", "fsdp_in_bfloat16", "pipeline", "synchronized_norm"),
        *training("fsdp_buffers", "first_half"),
    ],
    "2 hosts": ["slices.variables", *training("hybrid", "fsdp_and_tensor+compiled", "second_half")],
    "4 threads": [
        *COLLECTIVES,
        *FAILURES,
        "failures.ranks_break_their_lockstep",
        "collectives.graphed_in_lockstep",
        *training(*IN_LOCKSTEP),
    ],
}
SWEEP = {
    "4 processes": [
        *COLLECTIVES,
        *FAILURES,
        "failures.one_rank_stays_away",
        *("attention.on_a_line", "attention.on_a_plane", "attention.over_a_ring"),
    ],
    "8 threads": [*COLLECTIVES, *FAILURES],
}
# Each is a job of its own. Models that share their lines would look like sizes that change.
ALONE = {
    "2 processes": [*ON_A_LINE, *(f"{kind}+compiled" for kind in ON_A_LINE), "ddp_with_options"],
    "4 processes": [
        *(kind + form for kind in ON_A_LINE + ON_A_PLANE for form in ("", "+compiled")),
        *("ranks_that_differ", "fsdp_buffers"),
    ],
    "4 threads": [
        *("tensor", "fsdp", "fsdp+lockstep", "pipeline"),
        *("ranks_that_differ", "lockstep_after_ranks_differed"),
    ],
    "8 threads": [*IN_LOCKSTEP, *ON_A_PLANE, "hybrid+lockstep"],
}


def plan(config):
    if not config.getoption("--full-size"):
        return QUICK
    alone = {f"{job} for {kind}": training(kind) for job, kinds in ALONE.items() for kind in kinds}
    return QUICK | SWEEP | alone


def pytest_generate_tests(metafunc):
    cases = [(job, name) for job, names in plan(metafunc.config).items() for name in names]
    for fixture, pattern in (
        ("checked", r"collectives|failures|attention"),
        ("trained", r"training\.(?!fsdp_buffers|\w+_half)"),
        ("buffered", r"training\.fsdp_buffers"),
    ):
        if fixture in metafunc.fixturenames:
            chosen = [case for case in cases if re.match(pattern, case[1])]
            metafunc.parametrize(fixture, chosen, ids=": ".join)


@pytest.fixture(scope="module")
def job(request, tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("checkpoint")

    @functools.cache
    def started(name):
        count, kind = int(name.split()[0]), name.split()[1]
        if kind == "hosts":
            started("2 processes")  # It writes the checkpoint.
        how = {
            "threads": {"threads": count},
            "processes": {"launcher": jobs.processes(count)},
            "hosts": {"launcher": jobs.two_hosts(2)},
        }[kind]
        programs = plan(request.config)[name]
        return jobs.Job(tmp_path_factory.mktemp(kind), programs, CHECKPOINT=checkpoint, **how)

    return started


def test_collectives_and_their_errors(job, checked):
    name, program = checked
    assert len(job(name).results(program)) == int(name.split()[0])  # Each rank checks its own.


def test_training_gives_the_losses_of_one_cpu_process(job, trained):
    name, program = trained
    model, data, dtype, tolerance = models.transformer(), models.words, None, 1e-5
    if "bfloat16" in program:
        dtype, tolerance = torch.bfloat16, 1e-2
    if "synchronized_norm" in program:
        model, data = models.convolutional(), models.images
    expected = models.on_one_cpu(model, data, dtype)
    for result in job(name).results(program):
        assert result["losses"] == pytest.approx(expected, rel=tolerance)
        assert result["late_programs"] == 0
        if "running" in result:
            running = torch.cat([model[1].running_mean, model[1].running_var])
            assert result["running"] == pytest.approx(running.tolist(), rel=1e-4)


def test_kernels_take_dtensors_and_a_table_is_split_by_rows(job):
    assert job("2 processes").results("kernels.on_dtensors") == [[True, True, False]] * 2
    assert job("2 processes").results("kernels.sharded_table") == [16, 15]


def test_a_loader_gives_each_row_to_one_rank(job):
    first, second = job("2 processes").results("loading.shards")
    assert (len(first), sorted(first + second)) == (5, list(range(13)))


def test_a_checkpoint_resumes_on_twice_the_ranks(job):
    first = job("2 processes").results("training.first_half")[0]["losses"]
    second = job("2 hosts").results("training.second_half")[0]["losses"]
    expected = models.on_one_cpu(models.transformer(), models.words)
    assert first + second == pytest.approx(expected, rel=1e-5)


def test_jobs_end_cleanly(job, request):
    for name in plan(request.config):
        job(name).assert_ended_well()


def test_connected_devices_run_stablehlo_collectives_and_agree_with_gloo(job):
    def collectives_in(name):
        texts = [path.read_text() for path in (job(name).folder / "programs").glob("*.mlir")]
        pattern = r"stablehlo\.(all_\w+|reduce_scatter|collective_permute)"
        return [(set(re.findall(pattern, text)), "dot_general" in text) for text in texts]

    programs = collectives_in("4 threads")
    assert set().union(*(found for found, _ in programs)) == {
        *("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_permute")
    }
    assert any({"all_gather", "reduce_scatter"} <= found and dots for found, dots in programs)
    assert not any(found for found, _ in collectives_in("2 processes"))

    through_gloo = job("2 hosts").results("training.hybrid")[0]["losses"]
    apart, fused = (job("4 threads").results(name)[0] for name in training(*IN_LOCKSTEP[:2]))
    assert apart["losses"] == pytest.approx(through_gloo, rel=1e-5)
    assert fused["launches"] < apart["launches"]


def test_fsdp_packs_its_buffers_whole_and_keeps_only_its_shards(job, buffered):
    name, program = buffered
    parameters_and_moments = 3 * 4 * (72 * 72 + 72) * 4
    for result in job(name).results(program):
        assert result["joins"] > 0 and result["slice_writes"] == 0
        assert result["bytes"] == parameters_and_moments / int(name.split()[0])


def test_ranks_on_two_hosts_describe_one_slice_to_libtpu(job):
    ranks = job("2 hosts").results("slices.variables")
    assert [each["CLOUD_TPU_TASK_ID"] for each in ranks] == ["2", "3", "0", "1"]
    assert [each["TPU_VISIBLE_CHIPS"] for each in ranks] == ["0", "1", "0", "1"]
    addresses = [f"10.0.0.{1 + i // 2}:{ranks[i]['TPU_PROCESS_PORT']}" for i in (2, 3, 0, 1)]
    for each in ranks:
        assert each["TPU_PROCESS_ADDRESSES"] == ",".join(addresses)
        assert (each["TPU_PROCESS_BOUNDS"], each["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == (
            "2,2,1",
            "1,1,1",
        )


def test_the_survivors_name_a_rank_that_was_killed(tmp_path):
    output = jobs.run(jobs.processes(3), tmp_path, "failures.one_rank_dies").stdout
    for rank in 0, 2:
        assert (
            f"{rank} saw 'A collective lost a rank or timed out:\\n"
            "  ranks 0, 2: all_reduce (SUM) of 2 x f32 at this line\\n  rank 1: did not take part"
        ) in output


def run_on_two_ranks(code):
    """Returns what each printed. Both must end well, long before a collective times out."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        job = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": listener.getsockname()[1],
            "WORLD_SIZE": 2,
        }
    ranks = [subprocess.Popen(**python(code, RANK=i, LOCAL_RANK=i, **job)) for i in range(2)]
    try:
        outputs = [each.communicate(timeout=300) for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0, 0], outputs
    assert not any("Traceback" in errors for _, errors in outputs), outputs
    return [printed for printed, _ in outputs]


def test_a_rank_that_ends_still_does_its_part():
    code = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("cpu:gloo,tpu:tpu")
        rank = dist.get_rank()
        x = torch.full((2,), rank + 1.0, device=f"tpu:{rank}")
        assert x.device == torch.ones(1, device="tpu:0").device == torch.device("tpu", rank)
        time.sleep(rank)
        dist.all_reduce(x)
        if rank == 1:
            print(x.tolist())
    """
    assert run_on_two_ranks(code)[1].endswith("[3.0, 3.0]\n")


def test_a_receive_from_a_rank_that_has_ended_raises_when_it_is_used():
    code = """
        import time, pytest, torch, torch.distributed as dist
        dist.init_process_group()
        if dist.get_rank() == 0:
            x = torch.ones(2, device="tpu")
            work = dist.irecv(x, 1)
        dist.barrier()
        if dist.get_rank() == 0:
            torch.tpu.synchronize()
            for use in x.tolist, work.wait:
                with pytest.raises(dist.DistBackendError, match="a message"):
                    use()
            print(x.fill_(1).tolist())
    """
    assert run_on_two_ranks(code)[0].endswith("[1.0, 1.0]\n")


@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", "time.sleep(4 * rank)"])
def test_a_rank_that_ends_drops_only_the_receives_that_nothing_waited_for(ending):
    code = f"""
        import time, torch, torch.distributed as dist
        dist.init_process_group()
        rank = dist.get_rank()
        for tag, source in enumerate([1 - rank, None], 1):
            dist.irecv(torch.empty(2, device="tpu"), source, tag=tag)
            dist.irecv(torch.empty(2), source, tag=tag + 2)
        time.sleep(rank)
        x = torch.ones(2, device="tpu")
        (dist.send if rank else dist.recv)(x, 1 - rank)
        {ending}
        print("ended")
    """
    assert all(printed.endswith("ended\n") for printed in run_on_two_ranks(code))
