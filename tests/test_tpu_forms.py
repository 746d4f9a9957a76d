"""Ops take the forms that suit a TPU, on every platform, and the rules report what is left."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu, count, exact_sizes, next_line

from torch_torus.tpu import ops

ROWS = torch.randn(4, 300, 256)
PICKS = torch.randint(300, (4, 100, 1))
ROUTES = torch.randint(64, (1 << 15, 2))


def rules():
    torch.tpu.synchronize()
    return {finding.rule for finding in torch.tpu.report().findings} - {"approximate-function"}


def expanded(device):
    return PICKS.to(device).expand(-1, -1, 256)


def write_through_windows(device):
    x = ROWS.to(device, copy=True).view(-1, 256)
    x.as_strided([100, 4, 256], [11 * 256, 3 * 256, 1], 512).add_(1)
    return x


FORMS = {
    "a cumsum of int64": lambda d: (torch.arange(5000).to(d) << 20).cumsum(0),
    "a cumprod of int64": lambda d: torch.arange(1, 41).view(2, 20).to(d).cumprod(1),
    "a cumsum of a mask": lambda d: (ROWS.to(d)[0, :100] > 0).cumsum(0),
    "dilated max pooling": lambda d: F.max_pool2d(ROWS.to(d), 3, 2, 1, 2, True, True),
    "pooling of int64": lambda d: F.avg_pool2d((ROWS * 99).long().to(d), 3, 2, 1),
    "topk": lambda d: ROWS.to(d).topk(7, 1),
    "topk of integers": lambda d: torch.randperm(500).int().to(d).topk(3, largest=False),
    "gather of rows": lambda d: ROWS.to(d).gather(1, expanded(d)),
    "scatter of rows": lambda d: ROWS.to(d).scatter_add(1, expanded(d), ROWS.to(d)),
    "masked_scatter of rows": lambda d: ROWS.to(d).masked_scatter(
        (ROWS.to(d)[..., :1] > 0).expand_as(ROWS), ROWS.to(d) * 2
    ),
    "a router's gather": lambda d: torch.randn(1 << 15, 64).to(d).gather(1, ROUTES.to(d)),
    "a router's scatter": lambda d: torch.zeros(1 << 15, 64, device=d).scatter(1, ROUTES.to(d), 1),
    "windows of rows": lambda d: ROWS.to(d).unfold(1, 5, 2).sum(3),
    "a write through an irregular view": write_through_windows,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_has_the_cpus_result_and_breaks_no_rule_on_indices_or_windows(form):
    assert_matches_cpu(FORMS[form])
    assert rules() <= {"long-scan"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("largest", [True, False])
def test_topk_orders_every_kind_of_number_and_keeps_the_order_of_ties(dtype, largest):
    limits = torch.finfo(dtype)
    edges = [math.nan, math.inf, limits.max, limits.max * (1 - limits.eps), limits.tiny, 0.0, 1.0]
    x = torch.tensor([*edges, *(-each for each in edges)] * 2).to(dtype)[torch.randperm(28)]
    expected = x.sort(descending=largest, stable=True)
    found = x.to("tpu").topk(27, largest=largest)
    assert found.indices.tolist() == expected.indices[:27].tolist()
    assert found.values.signbit().tolist() == expected.values[:27].signbit().tolist()
    torch.testing.assert_close(found.values.cpu(), expected.values[:27], equal_nan=True)


@pytest.mark.usefixtures("poison")
def test_padding_does_not_show_in_these_forms():
    def forms(x):
        top = x.topk(3, 0, largest=False)
        images = x.t().unsqueeze(0)
        pooled = F.max_pool1d(images, 2, 1, dilation=3, return_indices=True)
        return top, x.topk(2).values, (x > 0).long().cumsum(0), pooled, x.gather(0, top.indices)

    for length in range(20, 32):
        x = torch.randn(length, 6)
        x[3:, 0] = math.inf
        expected = forms(x)
        found = forms(x.to("tpu"))
        torch.testing.assert_close(found, expected, check_device=False)
        most = (-x).to("tpu").topk(length - 1, 0)
        assert most.indices.cpu().equal(x.argsort(dim=0, stable=True)[:-1])


def test_a_gather_by_mask_moves_every_bit():
    x = torch.tensor([[-0.0, 1e-42, math.nan, math.inf]] * 2)
    index = torch.tensor([[0, 1], [2, 1]])
    found = x.to("tpu").gather(1, index.to("tpu")).cpu()
    assert found.view(torch.int32).equal(x.gather(1, index).view(torch.int32))


def test_masked_scatter_by_rows_counts_whole_rows():
    x, mask = torch.zeros(3, 4, device="tpu"), torch.tensor([[True], [False], [True]], device="tpu")
    source = torch.arange(9.0, device="tpu")
    assert x.masked_scatter(mask, source).tolist() == [[0, 1, 2, 3], [0] * 4, [4, 5, 6, 7]]
    with pytest.raises(RuntimeError, match="Number of elements of source"):
        x.masked_scatter(mask, source[:7]).cpu()


def test_a_program_with_thousands_of_inputs_is_split():
    parts = torch.arange(4200.0).view(-1, 2)
    tensors = [part.to("tpu") for part in parts]
    with torch.tpu.set_eager_mode("lazy"), exact_sizes():
        total = torch.stack([torch.stack(tensors[at : at + 100]) for at in range(0, 2100, 100)])
        assert total.view(-1, 2).cpu().equal(parts)
    assert count("launches") == 2 and rules() == set()


def test_findings_name_the_users_line_and_their_source():
    x = torch.randn(1 << 16, device="tpu", requires_grad=True)
    place = next_line()
    x[torch.randperm(1 << 16).to("tpu")].sum().backward()
    report = torch.tpu.report()
    found = {each.rule: each for each in report.findings}
    gather, scatter = found["gather-by-element"], found["scatter-by-element"]
    assert (f"{gather.file}:{gather.line}", gather.op) == (place, "aten::index")
    assert (scatter.line, scatter.backward, scatter.effect) == (gather.line, True, "slow")
    assert "pytorch/xla" in gather.source and not gather.is_error
    assert f"Index whole rows if you can.\n           aten::index at {place}\n" in str(report)
    torch.tpu.reset_stats()
    assert torch.tpu.report().findings == ()


def test_a_program_that_a_tpu_would_refuse_warns_at_its_line():
    x = torch.arange(4, device="tpu").view(2, 2)
    array = ops.type_of(x)
    square = ops.stablehlo_op(f"""func.func @main(%x: {array}) -> {array} {{
      %y = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0]
          : ({array}, {array}) -> {array}
      return %y : {array}
    }}""")
    with pytest.warns(UserWarning, match="A TPU would refuse .* no matrix product") as caught:
        place = next_line()
        assert square(x).tolist() == [[2, 3], [6, 11]]
    assert place in str(caught[0].message)
    assert [each.rule for each in torch.tpu.report().findings if each.is_error] == ["int64-product"]
