"""Runs a user's script in this process, as `python` would."""

import runpy
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Script:
    name: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def check(self) -> None:
        if not self.is_module and not Path(self.name).is_file():
            raise FileNotFoundError(f"There is no script {self.name!r}.")

    def __call__(self) -> None:
        sys.argv = [self.name, *self.arguments]
        if self.is_module:
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(self.name).resolve().parent))
            runpy.run_path(self.name, run_name="__main__")


def print_failure(error: BaseException) -> None:
    """The traceback, from the script's own first frame."""
    frames = error.__traceback__
    ours = str(Path(__file__).parent), "<frozen runpy>"
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
