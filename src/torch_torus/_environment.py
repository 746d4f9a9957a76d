"""Variables that a plugin or a child reads as it starts, and that nothing later should see."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def temporarily(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
