"""A fixed sample of PyTorch's databases. `make conformance` runs all of them."""

import zlib

import pytest
from conformance import cases, expectations

ALWAYS = {"float32", "errors", "foreach", "fused"}
# Only its last samples show its exception, and those before them take minutes.
LEFT_TO_THE_SWEEP = "op/linalg.pinv.singular/"


def fixed_sample():
    """Each entry in float32, its errors, and a twentieth of its other variants, chosen by name.

    Then one in 32 of the padded and compiled cases.
    """
    for case in cases.every_case():
        if case.startswith(LEFT_TO_THE_SWEEP):
            continue
        if case.rpartition("/")[2] in ALWAYS or zlib.crc32(case.encode()) % 20 == 0:
            yield case
    yield from (
        case for case in cases.every_case(["rewritten"]) if zlib.crc32(case.encode()) % 32 == 0
    )


@pytest.mark.parametrize("case", list(fixed_sample()))
def test_it_matches_the_cpu_or_is_a_known_exception(case):
    exception = expectations.exception_for(case)
    outcome = cases.run(case, limit=1)
    if exception and expectations.surprise(outcome):
        outcome = cases.run(case)  # Only some samples show it.
    assert expectations.surprise(outcome) is None
    if exception:
        pytest.xfail(exception["reason"])


def test_every_exception_names_a_case():
    assert expectations.unused(cases.every_case()) == []
