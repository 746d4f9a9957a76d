"""Keeps secrets, names and addresses out of a report."""

import os
import re
import socket
from pathlib import Path

_SHOWN = re.compile(
    r"TORUS_(PLATFORM|EAGER_MODE|FALLBACK|DYNAMIC_SHAPES|EMULATE_PRECISION|CPU_DEVICES)|XLA_FLAGS"
    r"|LIBTPU_INIT_ARGS|TPU_(ACCELERATOR_TYPE|TOPOLOGY|VISIBLE_CHIPS|VISIBLE_DEVICES|\w*BOUNDS)"
)
_SECRET_NAME = re.compile(r"TOKEN|SECRET|KEY|PASS|CREDENTIAL|AUTH|USER|LOGNAME", re.IGNORECASE)
_SHORTEST_SECRET, _SHORTEST_VALUE = 4, 8
_PATTERNS = {
    r"\b\w+://\S+": "<url>",
    r"\b\d{1,3}(\.\d{1,3}){3}\b": "<address>",
    r"\[[0-9a-fA-F:]*:[0-9a-fA-F]*:[0-9a-fA-F:]+\]": "<address>",
    r"[\w.+-]+@[\w-]+(\.[\w-]+)+": "<email>",
    r"(?i)(\w*(?:token|secret|key|password)\w*=)\S+": r"\1<secret>",
    r"/home/[^/\s]+": "~",
}


def settings() -> dict[str, str]:
    """The variables that bear on a result."""
    return {
        name: scrub(text) for name, text in sorted(os.environ.items()) if _SHOWN.fullmatch(name)
    }


def scrub(text: str) -> str:
    """Any other variable's value might be a secret, and gives way to its name."""
    hidden = {
        value: f"${name}"
        for name, value in os.environ.items()
        if not _SHOWN.fullmatch(name)
        and len(value) >= (_SHORTEST_SECRET if _SECRET_NAME.search(name) else _SHORTEST_VALUE)
    }
    names = {os.path.expanduser("~"): "~", str(Path.cwd()): ".", socket.gethostname(): "<host>"}
    hidden |= {name: mark for name, mark in names.items() if len(name) >= _SHORTEST_SECRET}
    for value in sorted(hidden, key=len, reverse=True):
        text = text.replace(value, hidden[value])
    for pattern, mark in _PATTERNS.items():
        text = re.sub(pattern, mark, text)
    return text
