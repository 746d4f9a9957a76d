"""Errors are PyTorch's, name the user's line, and leave the process usable."""

import re
import signal
import subprocess
import time

import pytest
import torch
import torch.nn.functional as F
from faults import memory_limited_to
from support import next_line, python, run_python

INVALID = {
    "shapes": lambda x: x + x.t(),
    "matmul shapes": lambda x: x @ x,
    "matmul dtypes": lambda x: x @ x.t().bfloat16(),
    "dimension": lambda x: x.sum(4),
    "float index": lambda x: x[x],
    "cast in place": lambda x: x.long().add_(0.5),
    "broadcast in place": lambda x: x[0].add_(x.clone()),
    "boolean subtraction": lambda x: x.bool() - x.bool(),
    "integer softmax": lambda x: x.long().softmax(0),
    "overflow": lambda x: x.half().masked_fill(x > 0, 1e9),
    "cat": lambda x: torch.cat([x, x.t()]),
    "k": lambda x: x.topk(9),
    "channels": lambda x: F.conv1d(x[None], x.new_ones(1, 5, 1)),
    "empty max": lambda x: x[:0].max(),
}


@pytest.mark.parametrize("call", INVALID.values(), ids=INVALID)
def test_a_bad_call_raises_the_cpus_error_at_once(call):
    with pytest.raises(Exception) as expected:
        call(torch.ones(2, 3))
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        call(torch.ones(2, 3, device="tpu"))
    assert torch.tpu.stats()["host_reads"] == 0


def test_mixing_devices_is_an_error():
    x = torch.ones(2, device="tpu")
    for call in lambda: x + torch.ones(2), lambda: torch.tensor(1.0).add_(x[0]):
        with pytest.raises(RuntimeError, match=r"same device.*tpu:0 and cpu"):
            call()


BAD_INDEX = {
    "embedding": lambda x, i: F.embedding(i, x),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i),
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(1, i[None], 1),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "amax"),
    "index_copy": lambda x, i: x.index_copy(0, i, x),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x, "prod"),
    "take": lambda x, i: x.take(i),
    "put": lambda x, i: x.put(i, x[0]),
    "take_along_dim": lambda x, i: x.take_along_dim(i),
    "one_hot": lambda x, i: F.one_hot(i, 2),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "max_norm": lambda x, i: F.embedding(i, x.clone(), max_norm=1),
    "pixel labels": lambda x, i: F.nll_loss(x[None], i[None]),
    "label smoothing": lambda x, i: F.cross_entropy(x, i, label_smoothing=0.1),
    "multi_margin": lambda x, i: F.multi_margin_loss(x, i),
    "multilabel_margin": lambda x, i: F.multilabel_margin_loss(x[0], i),
    "ctc": lambda x, i: F.ctc_loss(x[:, None], i[None], [2], [2]),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1], i[None], 2),
    "sorter": lambda x, i: torch.searchsorted(x[0], x, sorter=i),
}


@pytest.mark.parametrize("call", BAD_INDEX.values(), ids=BAD_INDEX)
def test_an_index_out_of_range_is_told_by_reading_the_result(mode, call):
    x = torch.ones(2, 2, device="tpu")
    with pytest.raises(IndexError, match=rf"{2**32}.*aten::\w+ at {re.escape(__file__)}"):
        call(x, torch.tensor([0, 2**32], device="tpu")).cpu()
    assert (x + 1).sum().item() == 8


def test_the_gradient_of_a_bad_label_is_never_given(mode):
    x, labels = torch.ones(2, 2, device="tpu"), torch.tensor([0, 2], device="tpu")
    with pytest.raises(IndexError, match="Target 2"):
        F.nll_loss(x.requires_grad_(), labels).backward()
    assert x.grad is None
    x = x.detach()
    with pytest.raises(IndexError, match="Target 2"):
        torch.ops.aten.nll_loss_backward(x[0, 0], x, labels, None, 1, -100, x[0, 0]).cpu()


def test_lines_that_have_run_before_keep_their_own_names():
    # More lines than a thread remembers, all through the same library code.
    lines = [f"layer(bad if failing == {line} else good)" for line in range(1, 3001)]
    code = compile("\n".join(lines), "many.py", "exec")
    good, bad = torch.tensor([0], device="tpu"), torch.tensor([9], device="tpu")
    names = {"layer": torch.nn.Embedding(2, 2).to("tpu"), "good": good, "bad": bad}
    for failing in (1, 1, 1500, 2999):
        with pytest.raises(IndexError, match=rf"at many\.py:{failing}\)"):
            exec(code, names | {"failing": failing})
            torch.tpu.synchronize()


@pytest.fixture
def little_memory():
    with memory_limited_to(10 << 20):
        yield


def test_running_out_of_memory_names_the_op_and_loses_nothing_else(mode, little_memory):
    x = torch.ones(1024, device="tpu")
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 4\.00 MiB") as caught:
        first, second = x[:, None] * x, x[:, None] + x
        line = next_line()
        third = x[:, None] - x
        torch.tpu.synchronize()
    if mode == "debug":
        assert f"{__file__}:{caught.tb.tb_lineno}" == line
    else:
        assert f"aten::sub at {line}" in str(caught.value)
        with pytest.raises(torch.OutOfMemoryError, match="aten::sub"):
            third.sum().item()
    assert (first[5, 5].item(), second[5, 5].item()) == (1, 2)


def test_running_out_of_memory_lists_the_largest_buffers_and_freeing_them_helps(
    mode, little_memory
):
    hogs = [torch.rand(1024, 1536).to("tpu"), torch.arange(300_000).to("tpu")]
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.rand(1 << 20, device="tpu").cpu()
    listed = r"6\.00 MiB  f32\[1024, 1536\] on tpu:0\n.*2\.29 MiB  i64\[300000\]"
    assert re.search("largest live buffers:\n  " + listed, str(caught.value), re.DOTALL)
    del hogs, caught
    assert torch.rand(1 << 20, device="tpu").cpu().mean() == pytest.approx(0.5, abs=0.01)


LINEAR_ALGEBRA = {
    "inv": torch.linalg.inv,
    "cholesky": torch.linalg.cholesky,
    "solve": lambda x: torch.linalg.solve(x, x),
    "svd": lambda x: torch.linalg.svd(x / 0).S,
    "unchecked": lambda x: torch.linalg.inv_ex(x, check_errors=True).inverse,
}


@pytest.mark.parametrize("call", LINEAR_ALGEBRA.values(), ids=LINEAR_ALGEBRA)
def test_a_failed_decomposition_raises(call):
    with pytest.raises(torch.linalg.LinAlgError):
        call(torch.ones(3, 3, device="tpu")).cpu()


def test_a_sparse_op_that_is_missing_is_refused_with_the_remedy():
    sparse = torch.eye(3).to_sparse().to("tpu")
    with pytest.raises(NotImplementedError, match=r"no aten::mm for sparse.*make it dense"):
        sparse.mm(torch.eye(3, device="tpu"))


def test_a_tensor_larger_than_the_device_is_refused_at_once():
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 4096\.00 GiB"):
        torch.zeros(2**40, device="tpu")


def test_an_error_on_the_device_names_the_op_and_its_line(mode):
    # The result is small, and the sort needs terabytes of scratch space.
    x = torch.randn(1).to("tpu").expand(2**40)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        line = next_line()
        largest = x.topk(1)
        largest.indices.cpu()
    assert f"aten::topk at {line}" in str(caught.value)
    assert torch.ones(2, device="tpu").sum().item() == 2


def test_a_program_that_does_not_compile_is_retried_with_a_warning():
    text = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
        %y = "stablehlo.nonsense"(%x) : (tensor<2xf32>) -> tensor<2xf32>
        return %y : tensor<2xf32>
    }"""
    good = torch.ones(2, device="tpu").exp()
    bad = torch.tpu.ops.stablehlo_op(text)(good)
    with pytest.warns(UserWarning, match="one op at a time"):
        good.cpu()
    assert torch.tpu.stats()["retries"] == 1
    with pytest.raises(RuntimeError, match="nonsense"):
        bad.cpu()


def test_a_late_error_prints_a_short_traceback():
    code = """
        import torch
        y = torch.ones(2, 2, device="tpu")[torch.tensor([5], device="tpu")]
        y.cpu()
    """
    result = subprocess.run(**python(code), check=False)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].endswith("with size 2 (aten::index at <string>:3)")
    assert len(result.stderr.splitlines()) <= 5


# Many sorts of different sizes take XLA a long time to compile.
SLOW_TO_COMPILE = """
    import torch
    def slow(x):
        return sum(torch.nn.functional.dropout(x[: i + 2]).sort().values[0] for i in range(900))
    x = torch.ones(1000, device="tpu", requires_grad=True)
"""


@pytest.mark.parametrize(
    "work",
    ["slow(x).item()", "x.register_hook(lambda g: g + slow(g).item()); x.sum().backward()"],
    ids=["forward", "backward"],
)
def test_ctrl_c_ends_the_wait_for_a_compile(work):
    code = f"""{SLOW_TO_COMPILE}
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        print("waiting", flush=True)
        {work}
    except KeyboardInterrupt:
        print("interrupted")
    """
    process = subprocess.Popen(**python(code, TORUS_CACHE_SIZE=0))
    assert process.stdout.readline() == "waiting\n"
    time.sleep(3)
    process.send_signal(signal.SIGINT)
    # Left alone, it compiles for several minutes.
    assert process.communicate(timeout=60) == ("interrupted\n", "")
    assert process.returncode == 0


@pytest.mark.parametrize("products", [60, 400], ids=["in a read", "running ahead"])
def test_after_ctrl_c_an_unrelated_read_overtakes_the_abandoned_work(products):
    run_python(
        f"""
        import signal, torch
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        shift = torch.eye(1536).roll(1, 1).to("tpu")
        unrelated = lambda: (torch.arange(4, device="tpu") * 2).tolist()
        x, done = shift @ shift, 2
        unrelated()
        torch.tpu.synchronize()
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            for _ in range({products}):
                x, done = x @ shift, done + 1
            x[0, 0].item()
        except KeyboardInterrupt:
            abandoned = torch.tpu.current_stream().record_event()
            assert unrelated() == [0, 2, 4, 6] and not abandoned.query()
        else:
            raise AssertionError("not interrupted")
        assert x[0].argmax().item() == done
        """,
        TORUS_PLATFORM="cpu",  # An accelerator would be done before the signal.
        TORUS_EAGER_MODE="strict",
    )


def test_the_process_exits_cleanly_when_its_first_compile_starts_while_it_ends():
    code = f"""
    import atexit, time
    atexit.register(lambda: (slow(x), time.sleep(3)))  # Registered first, so it runs after ours.
    {SLOW_TO_COMPILE}
    """
    result = subprocess.run(**python(code, TORUS_CACHE_SIZE=0), timeout=300, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_process_exits_cleanly_with_work_pending():
    code = f"""{SLOW_TO_COMPILE}
    y = sum(x[: i + 2].sort().values[0] for i in range(200))
    print("done")
    raise SystemExit(3)
    """
    result = subprocess.run(**python(code, TORUS_CACHE_SIZE=0), timeout=300, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (3, "done\n", "")


def test_a_forked_child_is_told_why_it_cannot_use_the_device():
    result = run_python("""
        import os, sys, torch
        x = torch.ones(2, device="tpu") * 2
        x.cpu()
        if os.fork() == 0:
            torch.manual_seed(0)
            try:
                x.cpu()
            except RuntimeError as error:
                print(error)
            del x
            sys.exit()
        assert os.wait()[1] == 0 and x.sum().item() == 4
    """)
    assert "'spawn' start method" in result.stdout
