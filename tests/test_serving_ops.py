"""What a server is made of: paged attention, top-k and top-p, and graphed functions."""

import itertools
import math

import pytest
import torch
import transformers
from support import count, programs_loaded
from torch.tpu import ops


def on_device(*tensors):
    return [each.to("tpu") for each in tensors]


def paged(sequences, rows, page_size=16, dtype=torch.float32):
    """`sequences` has the queries and the length of each. All that is not theirs is NaN."""
    pages = torch.full((400, page_size, 4, 8), math.nan, dtype=dtype)
    table = torch.randperm(400)[: 4 * 20].view(4, 20).int()
    queries, lengths = map(list, zip(*sequences, *[(0, 0)] * (4 - len(sequences)), strict=True))
    for own, length in zip(table, lengths, strict=True):
        at = torch.arange(length)
        pages[own[at // page_size], at % page_size] = torch.randn(length, 4, 8).to(dtype)
    starts = torch.tensor([0, *itertools.accumulate(queries)]).int()
    return torch.randn(rows, 6, 8).to(dtype), pages, table, torch.tensor(lengths).int(), starts


def plain_attention(query, pages, table, lengths, starts, window=math.inf, soft_cap=None):
    output = torch.zeros_like(query)
    for own, length, start, end in zip(table, lengths, starts, starts[1:], strict=False):
        both = pages[own].flatten(0, 1)[:length].double()
        key, value = (both[:, which::2].repeat_interleave(3, 1) for which in (0, 1))
        scores = torch.einsum("qhd,khd->hqk", query[start:end].double(), key) / math.sqrt(8)
        scores = (scores / soft_cap).tanh() * soft_cap if soft_cap else scores
        behind = torch.arange(length - end + start, length)[:, None] - torch.arange(length)
        weights = scores.masked_fill((behind < 0) | (behind >= window), -math.inf).softmax(2)
        output[start:end] = torch.einsum("hqk,khd->qhd", weights, value)
    return output


BATCHES = [
    [(1, 320), (70, 70), (3, 129), (20, 290)],
    [(1, 1)],
    [(9, 64), (0, 5), (87, 200)],
    [],
]


@pytest.mark.parametrize(
    ("page_size", "options"), [(16, {}), (96, {"window": 30}), (17, {"soft_cap": 1.5, "window": 1})]
)
def test_paged_attention_is_one_program_for_any_lengths(page_size, options):
    loaded = set()
    for sequences in BATCHES:
        arguments = paged(sequences or [(0, 0)], 96, page_size)
        result = ops.paged_attention(*on_device(*arguments), **options)
        torch.testing.assert_close(result.cpu(), plain_attention(*arguments, **options))
        loaded.add(programs_loaded())
    assert len(loaded) == 1


def test_paged_attention_in_bfloat16_with_the_heads_in_one_row():
    query, pages, *others = paged([(1, 100), (5, 7)], 8, dtype=torch.bfloat16)
    result = ops.paged_attention(*on_device(query, pages.flatten(2), *others))
    expected = plain_attention(query, pages, *others)
    torch.testing.assert_close(result.cpu(), expected, atol=2**-7, rtol=2**-7)


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [(2, 400, "page 400 is out of range"), (3, 321, "a length of 321"), (4, 9, "end at row")],
)
def test_paged_attention_checks_its_tables(argument, value, message):
    arguments = paged([(2, 40)], 8)
    arguments[argument].view(-1)[1] = value
    with pytest.raises(IndexError, match=message):
        ops.paged_attention(*on_device(*arguments)).cpu()


def test_paged_attention_names_shapes_that_do_not_suit():
    query, pages, *others = on_device(*paged([(2, 40)], 8))
    with pytest.raises(RuntimeError, match="do not suit queries"):
        ops.paged_attention(query[:, :5], pages, *others)


def test_top_k_and_top_p_keep_what_transformers_does():
    options = list(itertools.product([0, 1, 7, 3000, 10**6], [1e-9, 0.3, 0.9, 1.0]))
    logits = 3 * torch.randn(len(options), 3000)
    logits[:, 5] = -math.inf
    k, p = map(torch.tensor, zip(*options, strict=True))
    results = ops.top_k_top_p(*on_device(logits, k, p)).cpu()
    for row, result, (k, p) in zip(logits[:, None], results, options, strict=True):
        row = transformers.TopKLogitsWarper(k or 3000)(None, row)
        assert torch.equal(result, transformers.TopPLogitsWarper(p)(None, row)[0]), (k, p)


def test_equal_logits_stay_together():
    logits = torch.tensor([[-0.0, 0.0, -1.0, 2.0]])
    kept = ops.top_k_top_p(*on_device(logits, torch.tensor([2]), torch.ones(1)))
    assert kept.isfinite().tolist() == [[True, True, False, True]]


def test_ragged_dot_takes_int8_matrices():
    rows, matrices = torch.randn(20, 8), torch.randint(-127, 128, (2, 8, 4), dtype=torch.int8)
    result = ops.ragged_dot(*on_device(rows, matrices), torch.tensor([13, 7]))
    expected = torch.cat([rows[:13] @ matrices[0].float(), rows[13:] @ matrices[1].float()])
    torch.testing.assert_close(result.cpu(), expected, atol=1e-3, rtol=1e-5)


def layered(layers, device):
    torch.manual_seed(0)
    weights = [(torch.randn(8, 8) / 3).to(device) for _ in range(layers)]
    cache, calls = torch.randn(5, 8).to(device), []

    def step(x, row):
        calls.append(None)
        for weight in weights:
            x = torch.nn.functional.layer_norm((x @ weight).tanh() + x, (8,)) * 0.5
        cache[row] = x
        return [x, cache.sum(0)]

    return step, [*weights, cache], calls


@pytest.mark.parametrize("whole", [False, True])
@torch.no_grad()
def test_a_graphed_function_runs_its_python_twice_for_each_shape(whole):
    (step, state, calls), (plain, on_cpu, _) = layered(4, "tpu"), layered(4, "cpu")
    graphed = torch.tpu.graphed(step, state, whole=whole)
    for turn in range(10):
        x, row = torch.randn(1 + turn % 2, 8), torch.randperm(5)[: 1 + turn % 2]
        for weights in state, on_cpu:
            weights[0].neg_()
        torch.tpu.synchronize()
        torch.testing.assert_close(graphed(*on_device(x, row)), plain(x, row), check_device=False)
    assert len(calls) == 4
    torch.testing.assert_close(state, on_cpu, check_device=False)
    with pytest.raises(IndexError, match="out of"):
        graphed(*on_device(x, row + 5))[1].cpu()
    torch.testing.assert_close(state[-1].cpu(), on_cpu[-1])


@torch.no_grad()
def test_graphed_layers_share_programs_unless_it_is_whole():
    def compiles_and_launches(layers, whole):
        step, state, _ = layered(layers, "tpu")
        arguments = on_device(torch.randn(3, 8), torch.arange(3))
        graphed = torch.tpu.graphed(step, state, whole=whole)
        torch.tpu.reset_stats()
        for _ in range(3):
            graphed(*arguments)[0].cpu()
        return count("compiles"), count("launches") // 3

    assert compiles_and_launches(10, whole=True) == (1, 1)
    compiles, launches = compiles_and_launches(80, whole=False)
    assert compiles <= 3 < launches


@torch.no_grad()
def test_a_function_that_needs_the_host_or_an_unnamed_tensor_keeps_running_its_python():
    unnamed = torch.arange(2.0).to("tpu")
    reads = torch.tpu.graphed(lambda x: [x * x.sum().item()])
    adds = torch.tpu.graphed(lambda x: [x + unnamed])
    for turn in range(4):
        x = torch.tensor([turn, 1.0]).to("tpu")
        unnamed += 1
        assert reads(x)[0][1].item() == turn + 1 and adds(x)[0][1].item() == turn + 3


@torch.no_grad()
def test_an_unnamed_tensor_is_followed_though_it_is_a_fill_or_is_only_written():
    bias, copied, computed, cleared = (torch.zeros(2, device="tpu") for _ in range(4))
    functions = [
        torch.tpu.graphed(lambda x: [x + bias]),
        torch.tpu.graphed(lambda x: [x + copied.copy_(x)]),
        torch.tpu.graphed(lambda x: [x + torch.neg(x, out=computed)]),
        torch.tpu.graphed(lambda x: [x + cleared.zero_()]),
    ]
    for turn in range(4):
        x = torch.tensor([turn, 1.0]).to("tpu")
        bias.fill_(turn)
        cleared.fill_(7)
        firsts = [function(x)[0][0].item() for function in functions]
        assert firsts == [2 * turn, 2 * turn, 0, turn]
        assert [each[0].item() for each in (copied, computed, cleared)] == [turn, -turn, 0]
