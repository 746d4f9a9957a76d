"""The engine notices which sizes keep changing, and leaves the others exact."""

import random
import warnings

import pytest
import sweep
import torch
from support import count, exact_sizes, next_line, programs_loaded, run_python
from torch import nn


def is_padded_anywhere():
    return any("bound" in detail for line in torch.tpu.report().compiles for detail in line.details)


TABLE = torch.randn(700, 3)
SOURCES = {
    "upload": lambda table, size: TABLE[:size].to(table.device),
    "slice": lambda table, size: table[:size],
    "tail": lambda table, size: table[-size:],
    "fill": lambda table, size: table.new_ones(size, 3),
    "range": lambda table, size: torch.arange(size, device=table.device)[:, None] / table[0],
    "expanded": lambda table, size: table[0].expand(size, 3),
    "selected": lambda table, size: table[torch.arange(700, device=table.device) < size],
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_compiles_grow_with_the_logarithm_of_the_size(source):
    on_device = TABLE.to("tpu")
    for size in range(9, 700, 5):
        actual, expected = (
            source(table, size).tanh().softmax(0).cumsum(0) for table in (on_device, TABLE)
        )
        torch.testing.assert_close(actual.cpu(), expected)
    # Three exact sizes and seven bounds, in at most two programs each.
    assert programs_loaded() <= (20 if source is SOURCES["selected"] else 11)


DATA_DEPENDENT = {
    "unique": lambda x: torch.unique(x, return_inverse=True, return_counts=True),
    "unique rows": lambda x: torch.unique(x.view(-1, 2), dim=0),
    "unique_consecutive": lambda x: torch.unique_consecutive(x // 8, return_counts=True),
    "nonzero": lambda x: (x % 3).nonzero(),
    "masked_select": lambda x: x.masked_select(x > 4),
    "bincount": torch.bincount,
    "repeat_interleave": lambda x: x.repeat_interleave(x // 32),
}


@pytest.mark.parametrize("function", DATA_DEPENDENT.values(), ids=DATA_DEPENDENT)
def test_sizes_that_depend_on_data_share_their_programs(function):
    generator = torch.Generator().manual_seed(0)
    for step in range(60):
        x = torch.randint(5 + step, (60,), generator=generator)
        torch.testing.assert_close(function(x.to("tpu")), function(x), check_device=False)
    assert programs_loaded() <= 12


def test_a_tensor_that_grows_by_cat(mode):
    x, rows = torch.zeros(0, 5, device="tpu"), torch.randn(130, 1, 5)
    for i, row in enumerate(rows):
        x = torch.cat([x, row.to("tpu")])
        torch.testing.assert_close(x.amax(0).cpu(), rows[: i + 1, 0].amax(0))
    assert programs_loaded() <= 25


def test_a_dataset_that_is_on_the_device_already():
    dataset = [torch.randn(size, 4) for size in range(40, 64)]
    for x, on_device in zip(dataset, [x.to("tpu") for x in dataset], strict=True):
        torch.testing.assert_close(on_device.erf().mean(0).cpu(), x.erf().mean(0))
    assert programs_loaded() <= 3


def test_a_loop_with_no_read():
    x = torch.arange(300.0).to("tpu")
    total = sum(x[:size].sum() for size in range(2, 300))
    assert total.item() == sum(sum(range(size)) for size in range(2, 300))
    assert programs_loaded() <= 15


def test_the_start_of_a_range_stops_being_part_of_the_program():
    for start in range(100, 130):
        assert torch.arange(start, start + 2, device="tpu").tolist() == [start, start + 1]
    assert programs_loaded() <= 3


def test_layers_of_many_sizes_and_a_short_last_batch_stay_exact():
    code = """
        import torch
        from torch import nn
        widths = range(20, 40)
        model = nn.Sequential(*(nn.Linear(w, w + 1, device="tpu") for w in widths))
        optimizer = torch.optim.Adam(model.parameters())
        for batch in [24] * 20 + [7] + [24] * 3:
            model(torch.randn(batch, 20).to("tpu")).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        print(torch.tpu.report())
    """
    report = run_python(code, XLA_FLAGS=sweep.QUICK_COMPILES).stdout
    assert "went from 24 to 7" in report and "bound" not in report


def test_a_size_that_stops_changing_is_exact_again():
    def step(size):
        return torch.randn(size, 11).to("tpu").sinh().sum().item()

    for size in 33, 34, 35, 36:
        step(size)
    assert is_padded_anywhere()
    for _ in range(80):
        step(37)
    torch.tpu.reset_stats()
    step(38)
    assert programs_loaded() == 1 and not is_padded_anywhere()


def test_sizes_that_were_learned_before_the_switch_pad_nothing_after_it():
    for size in range(40, 46):
        torch.randn(size, 17).to("tpu").sinh().cpu()
    assert is_padded_anywhere()
    torch.tpu.reset_stats()
    with exact_sizes():
        for size in 45, 44, 43, 42:
            torch.arange(size, device="tpu").float().atan().cpu()
    assert programs_loaded() == 4 and not is_padded_anywhere()


@exact_sizes()
def test_the_switch_keeps_every_size_exact_but_those_marked():
    for size in range(20, 28):
        torch.randn(size, 13).to("tpu").cosh().cpu()
    assert programs_loaded() == 8
    for size in range(30, 38):
        torch.tpu.mark_dynamic(torch.randn(size, 13).to("tpu"), 0, max=50).cosh().cpu()
    assert programs_loaded() == 9


def test_the_variable_sets_the_switch():
    code = "import torch; print(torch.tpu.dynamic_shapes)"
    assert run_python(code, TORUS_DYNAMIC_SHAPES=0).stdout == "False\n"


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((2,), IndexError, "out of range"),
        ((0, 5), ValueError, "size 4, which is outside min=5"),
        ((0, 1, 3), ValueError, "max=3"),
        ((0.5,), TypeError, "float"),
    ],
)
def test_a_bad_mark(arguments, error, text):
    with pytest.raises(error, match=text):
        torch.tpu.mark_dynamic(torch.ones(4, 2, device="tpu"), *arguments)


def test_only_a_tensor_on_the_device_can_be_marked():
    with pytest.raises(TypeError, match="but got a tensor on cpu"):
        torch.tpu.mark_dynamic(torch.ones(3), 0)


@pytest.mark.parametrize(("dynamic", "exact"), [(True, 0), (None, 1)], ids=["dynamic", "automatic"])
def test_a_compiled_model_has_two_programs_for_each_bound(fresh_compiler, dynamic, exact):
    model = nn.TransformerEncoderLayer(12, 2, 20 + exact, dropout=0.1, batch_first=True).to("tpu")
    compiled = torch.compile(lambda x: model(x).square().mean(), dynamic=dynamic)
    for length in random.Random(0).sample(range(5, 64), 20):
        compiled(torch.randn(3, length, 12).to("tpu")).backward()
        model.zero_grad()
    bounds = 4 if dynamic else 1  # With every size symbolic, they start at 8 and not at 64.
    assert programs_loaded() <= 2 * (bounds + exact), torch.tpu.report()


def test_a_compiled_size_that_depends_on_data(fresh_compiler):
    compiled = torch.compile(lambda x: x[x > 0].log().mean(), fullgraph=True)
    for positive in range(70, 100):
        x = torch.arange(positive, positive - 200, -1.0)
        torch.testing.assert_close(compiled(x.to("tpu")).cpu(), x[:positive].log().mean())
    assert programs_loaded() <= 4


def test_our_mark_reaches_a_compiled_function(fresh_compiler):
    compiled = torch.compile(lambda x: x.asinh().mean(0))
    for size in 3, 200, 50:
        x = torch.randn(size, 2)
        y = compiled(torch.tpu.mark_dynamic(x.to("tpu"), 0, max=200))
        torch.testing.assert_close(y.cpu(), x.asinh().mean(0))
    assert programs_loaded() == 1


def by_line(lines):
    return {f"{each.file}:{each.line}": each for each in lines}


@exact_sizes()
def test_the_report_says_what_changed():
    for size, dtype, dim in (
        (37, torch.float32, 0),
        (38, torch.float32, 0),
        (38, torch.int32, 0),
        (38, torch.int32, 1),
    ):
        x = torch.ones(2, size, dtype=dtype).to("tpu")
        compiled_at = next_line()
        y = x.cumsum(dim)
        read_at = next_line()
        y.cpu()
    report = torch.tpu.report()
    assert (
        by_line(report.compiles)[compiled_at].count
        == by_line(report.host_reads)[read_at].count
        == 4
    )
    assert by_line(report.compiles)[compiled_at].details == (
        "aten::cumsum: dimension 1 went from 37 to 38 in input 0",
        "aten::cumsum: the dtype went from f32 to i32 in input 0",
        "aten::cumsum: the arguments went from (0) to (1)",
    )
    assert f"4  {compiled_at}\n" in str(report)
    torch.tpu.reset_stats()
    assert str(torch.tpu.report()) == (
        "Compiles: 0\nHost reads: 0\nCPU fallbacks: 0\nFindings of the TPU's known rules: 0"
    )


@pytest.mark.filterwarnings("ignore:.*has no TPU lowering")
def test_the_report_lists_fallbacks():
    line = next_line()
    torch.special.airy_ai(torch.ones(2, device="tpu"))
    assert by_line(torch.tpu.report().fallbacks)[line].details == ("aten::special_airy_ai",)
    assert count("fallbacks") == {"aten::special_airy_ai": 1}


@exact_sizes()
def test_a_loop_that_keeps_compiling_gets_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(70, 110):
            line = next_line()
            x = torch.ones(size, 17).to("tpu").neg()
            x.cpu()
            x.abs().cpu()
    (warning,) = caught
    assert f"{warning.filename}:{warning.lineno}" == line
    for part in line, "dimension 0 went from 85 to 86", "torch.tpu.mark_dynamic":
        assert part in str(warning.message)
