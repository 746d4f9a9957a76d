"""The generator and the distributions. Seeds are fixed, so the statistical bounds never flake."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

SIZE = 20_000


def draws():
    return torch.cat([torch.rand(5, device="tpu"), torch.randn(2, 3, device="tpu").flatten()]).cpu()


def test_a_seed_gives_the_same_draws_in_every_mode(mode):
    first, second = draws(), draws()
    with torch.tpu.set_eager_mode("fused"):
        torch.manual_seed(0)
        torch.testing.assert_close(draws(), first)
    assert not torch.isin(first, second).any()


def test_state_is_a_seed_and_an_offset_and_can_be_restored():
    torch.tpu.manual_seed(7)
    torch.rand(5, device="tpu")
    state = torch.tpu.get_rng_state()
    assert state.view(torch.int64).tolist() == [7, 8] and torch.tpu.initial_seed() == 7
    expected = draws()
    torch.tpu.set_rng_state(state)
    assert torch.equal(draws(), expected)
    with pytest.raises(RuntimeError, match="16 bytes"):
        torch.tpu.set_rng_state(torch.get_rng_state())


def test_a_generator_of_ones_own_leaves_the_default_alone():
    state = torch.tpu.default_generators[0].get_state()
    one, two = (
        torch.rand(4, device="tpu", generator=torch.Generator("tpu").manual_seed(1)) for _ in "12"
    )
    assert torch.equal(one, two) and torch.equal(torch.tpu.get_rng_state(), state)
    with pytest.raises(RuntimeError, match="Expected a 'tpu' device type for generator"):
        torch.rand(4, device="tpu", generator=torch.Generator())


def test_consecutive_calls_share_no_bits():
    parts = [
        torch.rand(*shape, dtype=torch.float64, device="tpu")
        for shape in [(7,), (3, 5), (64, 33), (1,)] * 2
    ]
    values = torch.cat([part.flatten() for part in parts]).cpu()
    assert values.unique().numel() == values.numel()


DISTRIBUTIONS = {
    "uniform": lambda x: x.uniform_(-2, 3),
    "uniform bfloat16": lambda x: x.bfloat16().uniform_(),
    "normal": lambda x: x.normal_(1, 2),
    "normal float64": lambda x: x.double().normal_(),
    "exponential": lambda x: x.exponential_(3),
    "bernoulli": lambda x: x.bernoulli_(0.2),
    "bernoulli of a tensor": lambda x: torch.bernoulli(x * 0.7),
    "integers": lambda x: x.long().random_(-3, 8),
    "bytes": lambda x: x.to(torch.int8).random_(),
    "large integers": lambda x: x.long().random_(),
    "dropout": lambda x: F.dropout(x, 0.3),
    "multinomial": lambda x: torch.multinomial(x[:4].cumsum(0) - 1, SIZE, replacement=True),
    "one sample": lambda x: torch.multinomial(x[:, None] * (x[:4].cumsum(0) - 1), 1),
    "second sample": lambda x: torch.multinomial(x[:, None] * x[:4].cumsum(0), 2)[:, 1],
}


@pytest.mark.parametrize("draw", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_distributions_are_the_cpus(draw):
    ours, theirs = (draw(torch.ones(SIZE, device=d)).cpu().flatten() for d in ("tpu", "cpu"))
    assert ours.dtype == theirs.dtype
    ours, theirs = (values.double().float().sort().values for values in (ours, theirs))
    points = torch.cat([ours, theirs]) + 1e-5
    # The Kolmogorov-Smirnov distance, against its critical value at 0.1%.
    distance = (torch.searchsorted(ours, points) - torch.searchsorted(theirs, points)).abs().max()
    assert distance / SIZE < 1.95 * (2 / SIZE) ** 0.5


def test_randperm_is_a_permutation():
    order = torch.randperm(100, device="tpu").tolist()
    assert sorted(order) == list(range(100)) != order


def test_bad_parameters_are_refused_even_for_a_known_signature():
    x = torch.ones(3, device="tpu").bernoulli_(0.5).normal_(0, 1.0)
    with pytest.raises(RuntimeError, match=r"between 0 and 1, but got 1\.5"):
        x.bernoulli_(1.5)
    with pytest.raises(RuntimeError, match="std >= 0"):
        x.normal_(0, -1.0)
    with pytest.raises(RuntimeError, match="element < 0"):
        torch.multinomial(-x.abs(), 1).item()


def test_checkpointing_replays_dropout(mode):
    x = torch.ones(64, device="tpu", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)
