"""A late error belongs to what depends on it, and once caught leaves things as on the CPU."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from faults import memory_limited_to, on_threads
from support import assert_matches_cpu, python
from torch import nn


def bad_row(x):
    return x[torch.tensor([len(x)], device=x.device)]


class ByHand:
    """Momentum and decay, with no `Optimizer`."""

    def __init__(self, parameters):
        self.state = {p: {"velocity": torch.zeros_like(p)} for p in parameters}

    def zero_grad(self):
        for p in self.state:
            p.grad = None

    @torch.no_grad()
    def step(self):
        for p, state in self.state.items():
            p.mul_(0.9).sub_(state["velocity"].mul_(0.5).add_(p.grad), alpha=0.1)


OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
    "adamw": lambda p: torch.optim.AdamW(p, 0.1, eps=1e-3),
    "fused adamw": lambda p: torch.optim.AdamW(p, 0.1, eps=1e-3, fused=True),
    "by hand": ByHand,
}


def classifier(device):
    layers = nn.Embedding(10, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)
    return nn.Sequential(*layers).to(device)


def batch(device, flaw=None):
    tokens, labels = torch.randint(10, (6,)), torch.randint(3, (6,))
    if flaw:
        {"token": tokens, "label": labels}[flaw][2] = 11
    return tokens.to(device), labels.to(device)


def all_state(model, optimizer):
    gradients = [p.grad for p in model.parameters()]
    return model.state_dict(), list(optimizer.state.values()), gradients


@pytest.mark.parametrize("flaw", ["token", "label"])
@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_loop_that_skips_a_bad_batch_ends_where_the_cpu_does(make_optimizer, flaw):
    def train(device):
        model = classifier(device)
        optimizer = make_optimizer(list(model.parameters()))
        skipped = []
        for step in range(6):
            tokens, labels = batch(device, flaw if step in (0, 3) else None)
            try:
                F.cross_entropy(model(tokens), labels).backward()
                optimizer.step()
                optimizer.zero_grad()
            except IndexError:
                skipped.append(step)
        return skipped, all_state(model, optimizer)

    assert_matches_cpu(train, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_bad_batch_adds_nothing_to_accumulated_gradients(mode, compiled):
    def accumulate(device):
        model = classifier(device)
        forward = torch.compile(model) if compiled and device == "tpu" else model
        unrelated = torch.ones(2, device=device, requires_grad=True)
        for flaw in None, None, "token", None, "token":
            tokens, labels = batch(device, flaw)
            try:
                (F.cross_entropy(forward(tokens), labels) + unrelated.sum()).backward()
            except IndexError:
                assert flaw
        return unrelated.grad, [p.grad for p in model.parameters()], model.state_dict()

    assert_matches_cpu(accumulate, rtol=1e-4, atol=1e-4)


def test_a_whole_step_in_one_program_leaves_the_weights_alone():
    def train(device):
        model = classifier(device)
        optimizer = OPTIMIZERS["sgd"](model.parameters())
        for flaw in None, "token", "label", None:
            tokens, labels = batch(device, flaw)
            try:
                optimizer.zero_grad()
                loss = F.cross_entropy(model(tokens), labels)
                loss.backward()
                optimizer.step()
                loss.item()
            except IndexError:
                assert flaw
        return all_state(model, optimizer)

    with torch.tpu.set_eager_mode("lazy"):
        assert_matches_cpu(train, rtol=1e-4, atol=1e-4)


def test_an_error_that_a_hook_reads_does_not_spoil_later_gradients():
    def train(device):
        model = classifier(device)
        model[0].weight.register_hook(lambda grad: grad * bool(grad.sum().item() < 1e9))
        for flaw in "label", None:
            tokens, labels = batch(device, flaw)
            try:
                F.cross_entropy(model(tokens), labels).backward()
            except IndexError:
                assert flaw
        return [p.grad for p in model.parameters()]

    assert_matches_cpu(train, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["adamw", "by hand"])
def test_a_smaller_batch_can_follow_one_that_ran_out_of_memory(name):
    def train(device):
        layers = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.Tanh())]
        model = nn.Sequential(*layers).to(device)
        optimizer = OPTIMIZERS[name](list(model.parameters()))
        data = torch.randn(100_000, 64)

        def step(rows):
            optimizer.zero_grad()
            loss = model(data[:rows].to(device)).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        losses = [step(100)]
        if device == "tpu":
            with memory_limited_to(64 << 20), pytest.raises(torch.OutOfMemoryError):
                step(100_000)
        return losses, step(100), all_state(model, optimizer)

    assert_matches_cpu(train, rtol=1e-4, atol=1e-4)


def test_state_that_has_taken_no_memory_yet_outlasts_a_write_that_finds_none():
    ones = torch.ones(1 << 20).to("tpu")
    with memory_limited_to(5 << 20):
        state = torch.full((1 << 20,), 2.0, device="tpu")
        hog = ones.sin()
        torch.tpu.synchronize()
        state.add_(ones)
        with pytest.raises(torch.OutOfMemoryError):
            state.cpu()
        assert state.cpu().unique().tolist() == [2]
        del hog
        assert state.add_(ones).cpu().unique().tolist() == [3]


def test_a_program_whose_temporaries_do_not_fit_keeps_what_it_would_overwrite():
    state, huge = torch.ones(1).to("tpu"), torch.randn(1).to("tpu").expand(2**40)
    state.add_(huge.topk(1).indices)
    with pytest.raises(torch.OutOfMemoryError, match="aten::topk"):
        state.item()
    assert state.item() == 1


WRITES = {
    "add_": lambda x, bad, i: x.add_(bad()),
    "copy_": lambda x, bad, i: x.copy_(bad().expand(4, 3) * 1),
    "copy_ of a double": lambda x, bad, i: x.copy_(bad().double()),
    "out=": lambda x, bad, i: torch.mul(x, bad(), out=x),
    "a row": lambda x, bad, i: x[1:2].copy_(bad()),
    "a column": lambda x, bad, i: x[:3, 1].add_(bad()[0]),
    "rows by index": lambda x, bad, i: x.index_put_((i[:1],), bad()),
    "own index": lambda x, bad, i: x.index_add_(0, i.flip(0), x[:2] + 1),
    "own index in a view": lambda x, bad, i: x.t()[1:].index_fill_(1, i.flip(0), 7),
    "a chain": lambda x, bad, i: x.add_(bad()).mul_(2),
    "foreach": lambda x, bad, i: torch._foreach_add_([x], [bad().expand(4, 3)]),
    "running mean": lambda x, bad, i: F.batch_norm(bad().repeat(2, 1), x[0], x[1], training=True),
}


@pytest.mark.parametrize("start", ["upload", "fill", "queued", "shared"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_that_depends_on_a_failure_raises_once_and_leaves_what_was_there(write, start):
    def program(device, cut):
        table = torch.arange(12.0).view(4, 3).to(device)
        x = {
            "upload": lambda: torch.randn(4, 3).to(device),
            "fill": lambda: torch.ones(4, 3, device=device),
            "queued": lambda: table.sin(),
            "shared": table.clone,
        }[start]()
        indices = torch.tensor([1, 9]).to(device)

        def bad():
            row = bad_row(table)
            cut()
            return row

        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            write(x, bad, indices)
            x.cpu()
        return x.cpu(), x + 1, table

    for cut in lambda: None, lambda: torch.tpu.Event(enable_timing=True).record():
        assert_matches_cpu(lambda device, cut=cut: program(device, cut))


def test_nothing_is_written_from_a_tensor_whose_own_write_failed():
    def program(device):
        x, y = torch.randn(4, 3).to(device), torch.randn(4, 3).to(device)
        with pytest.raises(IndexError):
            x[torch.tensor([9], device=device)] = 1.0
            y.add_(x).cpu()
        return x, y

    assert_matches_cpu(program)


def test_an_error_belongs_to_the_values_that_depend_on_it():
    x = torch.arange(4.0).to("tpu")
    bad, good = bad_row(x) + 1, x + 1
    assert good.add_(1).tolist() == [2, 3, 4, 5]
    for read in bad.cpu, bad.item, lambda: (bad * good).cpu():
        with pytest.raises(IndexError, match="aten::index"):
            read()


def test_synchronize_raises_once_for_what_nobody_read():
    x = torch.arange(4.0).to("tpu")
    bad_row(x)
    assert x.sum().item() == 6
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    torch.tpu.synchronize()


def test_an_earlier_error_is_named_with_the_one_that_is_read():
    x = torch.arange(4).to("tpu")
    bad_row(x)
    with pytest.raises(
        RuntimeError, match=r"ZeroDivision(.|\n)*earlier op had failed.*aten::index"
    ):
        (x // x).cpu()


def test_another_thread_does_not_take_an_error_from_its_owner():
    x = torch.arange(4.0).to("tpu")
    bad, written = bad_row(x), x + 1
    written[torch.tensor([9], device="tpu")] = 0.0

    def bystander():
        total = x.sum().item()
        torch.tpu.synchronize()
        with pytest.raises(IndexError):
            written.cpu()
        return total

    assert on_threads(bystander) == [6]
    for tensor in written, bad:
        with pytest.raises(IndexError):
            tensor.cpu()


def test_the_main_thread_hears_of_what_another_left_unread():
    thread = threading.Thread(target=bad_row, args=[torch.ones(2, device="tpu")])
    thread.start()
    thread.join()
    with pytest.raises(IndexError):
        torch.tpu.synchronize()


def test_a_worker_whose_result_was_read_elsewhere_goes_on():
    cache, x = torch.zeros(1).to("tpu"), torch.arange(4.0).to("tpu")

    def serve(index):
        return cache.add_(x[torch.tensor([index], device="tpu")]) * 1

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(IndexError):
            pool.submit(serve, 9).result().cpu()
        assert pool.submit(serve, 2).result().item() == 2


@pytest.mark.parametrize("mode_name", ["fused", "lazy"])
def test_saving_raises_before_it_touches_the_file(tmp_path, mode_name):
    path, weight = tmp_path / "weight.pt", torch.ones(2).to("tpu")
    torch.save(weight, path)
    with torch.tpu.set_eager_mode(mode_name):
        weight += bad_row(weight)
        with pytest.raises(IndexError):
            torch.save(weight, path)
    assert torch.load(path).tolist() == [1, 1]


def test_an_error_that_nothing_read_is_printed_at_exit_and_fails_the_process():
    code = """
        import torch
        scores, labels = torch.ones(2, 3, device="tpu"), torch.tensor([0, 7], device="tpu")
        for _ in range(50):
            loss = torch.nn.functional.cross_entropy(scores, labels)
        print("done")
    """
    result = subprocess.run(**python(code), timeout=300, check=False)
    assert (result.returncode, result.stdout) == (1, "done\n")
    (line,) = result.stderr.splitlines()
    assert "nothing read its result" in line and line.endswith("at <string>:5)")
