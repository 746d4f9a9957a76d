"""Tells the user of what has no meaning here: at once if it matters, and otherwise at exit."""

import atexit
import multiprocessing
import os
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from types import TracebackType

from torch_torus import _activation

_noted: dict[str, str] = {}

speaks_for_the_job = False
"""True in the first worker of `torch.multiprocessing.spawn`."""


def _user_line() -> str:
    """The innermost outside all installed packages, or else outside PyTorch."""
    ours = *_activation.library_folders(), "<frozen"
    installed = sysconfig.get_path("stdlib"), *(x for x in sys.path if x.endswith("-packages"))
    places = [f"{x.f_code.co_filename}:{line}" for x, line in traceback.walk_stack(sys._getframe())]
    others = [place for place in places if not place.startswith(ours)] or places
    return next((place for place in others if not place.startswith(installed)), others[0])


def note(text: str) -> None:
    if text not in _noted:
        _noted[text] = _user_line()


def refusal(what: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(
        f'{what} at {_user_line()} needs a GPU, and "cuda" is a TPU. {remedy}'
    )


def _list_at_exit() -> None:
    is_first = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"
    is_main = speaks_for_the_job or multiprocessing.parent_process() is None
    if _noted and is_first and is_main:
        lines = "".join(f"\n  {line}: {text}" for text, line in _noted.items())
        print(f'Torus ran "cuda" as "tpu", where:{lines}', file=sys.stderr)


def _explain_imports(absent: Mapping[str, str]) -> None:
    # A finder that raised its own error would also break `find_spec`, with which libraries ask.
    show = sys.excepthook

    def explained(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        name = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
        if name in absent:
            error.add_note(f'{name} needs a GPU, and "cuda" is a TPU. {absent[name]}')
        show(kind, error, frames)

    sys.excepthook = explained


def install(absent: Mapping[str, str]) -> None:
    atexit.register(_list_at_exit)
    _explain_imports(absent)
