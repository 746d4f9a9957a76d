"""What changes from step to step is data, and what repeats compiles once."""

import random

import pytest
import sweep
import torch
from support import count, run_python
from torch import nn


@pytest.mark.parametrize("reads_every", [1, 4, 100])
def test_training_compiles_nothing_after_its_third_step(mode, reads_every):
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True), 3
    ).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    # It passes through 0, and through Adam's epsilon.
    rates = [0.5, 1, 0.9, 0, 1e-6, 0.7, 1, 0.3, 0.2, 0.1, 0]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rates.__getitem__)
    for step in range(10):
        loss = model(torch.randn(2, 5, 16).to("tpu")).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1 / (step + 1))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if (step + 1) % reads_every == 0:
            assert loss.item() > 0
        if step == 2:
            torch.tpu.reset_stats()
    assert count("compiles") == count("disk_cache_hits") == 0


@pytest.mark.parametrize("length", [1, 7, 129, 600])
def test_a_loop_with_no_read_compiles_at_most_25_programs(length):
    # The C++ tests try every length, without compiling.
    ops = [torch.sin, torch.tanh, torch.neg, lambda x: x * 0.9, lambda x: x + 0.1]
    body = random.Random(length).choices(ops, k=length)
    x = torch.randn(length % 5 + 2).to("tpu")
    for _ in range(max(8, 2000 // length)):
        for op in body:
            x = op(x)
    assert count("compiles") <= 25


@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i] * 2,
        lambda x, i: x[:, i] * 2,
        lambda x, i: x[i : i + 3].sum(),
        lambda x, i: x[i].add_(i),
    ],
    ids=["row", "column", "window", "write"],
)
def test_indexing_in_a_loop_compiles_at_most_twice(mode, use):
    expected = torch.randn(23, 21)
    x = expected.to("tpu")
    for i in range(20):
        torch.testing.assert_close(use(x, i).cpu(), use(expected, i))
    assert count("compiles") <= 2


def test_numbers_are_never_part_of_a_program():
    x = torch.randn(19).to("tpu")
    for a, b in (2.0, 3.0), (1.0, 1.0), (0.0, 1e-8):
        y = torch.add(x * a, torch.full((19,), b, device="tpu"), alpha=b).clamp(
            -a, a
        ) / torch.tensor(b)
        torch.testing.assert_close(y.cpu(), (x.cpu() * a + b * b).clamp(-a, a) / b)
    assert count("compiles") == 1


def test_a_python_number_never_brings_float64(tmp_path):
    code = """
        import torch
        x = torch.rand(4, device="tpu")
        y = torch.where(x > 0.5, x**2.5, 0.1).lerp(x, 0.3) / 3
        (y + torch.arange(0, 1, 0.25, device="tpu")).cpu()
    """
    run_python(code, TORUS_DUMP=tmp_path)
    (program,) = tmp_path.iterdir()
    assert "stablehlo.power" in program.read_text() and "f64" not in program.read_text()


@pytest.mark.parametrize("eager_mode", ["fused", "strict"])
def test_24_layers_compile_little_more_than_6(eager_mode):
    def operations(layers):
        code = f"""
            import torch, transformers
            config = transformers.LlamaConfig(
                vocab_size=64, hidden_size=16, intermediate_size=24, num_hidden_layers={layers},
                num_attention_heads=4, num_key_value_heads=2)
            model = transformers.LlamaForCausalLM(config).to("tpu")
            optimizer = torch.optim.AdamW(model.parameters())
            tokens = torch.randint(64, (2, 8)).to("tpu")
            for _ in range(3):
                model(tokens, labels=tokens).loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            torch.tpu.synchronize()
            print(torch.tpu.stats()["compiled_ops"])
        """
        settings = {"TORUS_EAGER_MODE": eager_mode, "XLA_FLAGS": sweep.QUICK_COMPILES}
        return int(run_python(code, TORUS_CACHE_SIZE=0, **settings).stdout)

    assert 0 < operations(24) <= 1.5 * operations(6)


def test_old_programs_are_unloaded_before_the_process_runs_out_of_mappings():
    # Filler takes all but 1,000 of the mappings at which unloading starts. Shared ones never merge.
    code = """
        import mmap, torch
        def mappings():
            return len(open("/proc/self/maps").readlines())
        x = torch.ones(700, device="tpu")
        (x + 1).cpu()
        threshold = int(0.6 * int(open("/proc/sys/vm/max_map_count").read()))
        filler = [mmap.mmap(-1, 4096) for _ in range(threshold - mappings() - 1000)]
        for size in range(2, 700):
            assert x[:size].sum().item() == size
        print(mappings() - threshold)
    """
    settings = {"TORUS_PLATFORM": "cpu", "XLA_FLAGS": sweep.QUICK_COMPILES, "TORUS_CACHE_SIZE": 0}
    assert int(run_python(code, **settings).stdout) < 400
