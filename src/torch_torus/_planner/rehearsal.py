"""The child process that plays a script for a few steps, with shapes and no data."""

import contextlib
import functools
import os
import pickle
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_torus import _C, _activation, _platforms, _runtime, _script
from torch_torus._planner import record, roles, stand_ins
from torch_torus._planner.record import Failure, Record, Request
from torch_torus.tpu._report import lines_by_event
from torch_torus.tpu._rules import findings

MOST_LAUNCHES_IN_A_STEP = 50_000
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")


class Rehearsal:
    def __init__(self, request: Request, answer: Path) -> None:
        self.request = request
        self.answer = answer
        self.step_ends: list[int] = []
        self.step_began = time.monotonic()
        self.notes: dict[str, None] = {}
        self.pacer: Callable[[], object] = lambda: None
        """Of several optimizers, the one whose steps count."""
        self.has_optimizer = False
        self.has_used_ranks = False
        self.is_ending = threading.Lock()

    def note(self, text: str) -> None:
        self.notes[text] = None

    def end(self, outcome: Callable[[], Record | Failure]) -> NoReturn:
        """The script is not unwound, since its `finally` may save what has no data."""
        self.is_ending.acquire()
        self.answer.write_bytes(pickle.dumps(outcome()))
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(0)

    def end_step(self) -> None:
        _C.flush(0)
        roles.assign_all()
        self.has_used_ranks |= dist.is_initialized()
        self.step_ends.append(_C.rehearsed_events())
        self.step_began = time.monotonic()
        if len(self.step_ends) == self.request.steps:
            self.end(self.take_record)

    def after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.has_optimizer = True
        if self.pacer() is None:
            self.pacer = weakref.ref(optimizer)
        # A subclass that calls its parent's `step` has the hooks run twice.
        if self.pacer() is optimizer and self.has_new_work():
            self.end_step()

    def after_backward(self) -> None:
        self.has_optimizer = self.has_optimizer or roles.assign_all()
        if not self.has_optimizer and self.has_new_work():
            self.note("There is no optimizer, so each backward pass is taken to end a step.")
            self.end_step()

    def has_new_work(self) -> bool:
        _C.flush(0)
        return _C.rehearsed_events() > [0, *self.step_ends][-1]

    def watch_for_steps(self) -> None:
        register_optimizer_step_post_hook(_untraced(self.after_optimizer_step))
        backward, after = torch.autograd.backward, _untraced(self.after_backward)

        @functools.wraps(backward)
        def watched(*args: Any, **kwargs: Any) -> None:
            backward(*args, **kwargs)
            if not self.has_optimizer and torch._C._current_graph_task_id() < 0:
                after()

        torch.autograd.backward = watched

    def phase(self) -> str:
        return f"in step {len(self.step_ends) + 1}" if self.step_ends else "before it ended a step"

    def give_up_when_stuck(self) -> None:
        while True:
            time.sleep(0.1)
            if _C.rehearsed_events() - [0, *self.step_ends][-1] > MOST_LAUNCHES_IN_A_STEP:
                limit = f"{MOST_LAUNCHES_IN_A_STEP:,} launches"
            elif time.monotonic() - self.step_began > self.request.timeout:
                limit = f"{self.request.timeout:g} seconds, which --timeout can raise"
            else:
                continue
            message = (
                f"The script did not end step {len(self.step_ends) + 1} within {limit}. It was at "
                f"{_current_line()}. A step ends with an optimizer's step().{_placeholders()}"
            )
            self.end(functools.partial(Failure, message))

    def play(self) -> None:
        work = pickle.loads(self.request.work)
        if isinstance(work, _script.Script):
            try:
                return work()
            except SystemExit as exit:
                if exit.code:
                    raise
                return None
        # A function is one step, or else a whole job with a loop of its own.
        while True:
            before = len(self.step_ends)
            result = work()
            if isinstance(result, Generator):  # It yields at the end of each step.
                for _ in result:
                    self.end_step()
                return None
            if len(self.step_ends) == before and self.has_new_work():
                self.end_step()
            del result
            if len(self.step_ends) != before + 1 or dist.is_initialized():
                return None

    def run(self) -> NoReturn:
        self.watch_for_steps()
        threading.Thread(target=self.give_up_when_stuck, daemon=True).start()
        try:
            self.play()
        except BaseException as error:
            self.end(functools.partial(self.explain, error))
        if not self.step_ends:
            if not self.has_new_work():
                nothing = 'The script never ended a step: it ran nothing on the device "tpu".'
                self.end(lambda: Failure(nothing))
            self.note(
                "The script never ended a step with an optimizer's step(), so all that it ran is "
                "taken as one."
            )
            self.end_step()
        elif len(self.step_ends) < 3:
            self.note(f"It ended after step {len(self.step_ends)}, and later ones may differ.")
        _C.flush(0)
        self.end(self.take_record)

    def explain(self, error: BaseException) -> Failure:
        missing = error.args[0] if isinstance(error, KeyError) and error.args else None
        if missing in _LAUNCHER_VARIABLES and "RANK" not in os.environ:
            return Failure(f"The script needs {missing}.", needs_launcher=True)
        if isinstance(error, SystemExit):
            cause = f"it exited with {error.code!r}"
        else:
            _script.print_failure(error)
            cause = f"{type(error).__name__}: {str(error).strip()[:500]}"
        notes = "".join(f"\n{note}" for note in self.notes)
        return Failure(f"The script failed {self.phase()}: {cause}{_placeholders()}{notes}")

    def take_record(self) -> Record:
        target = self.request.target
        if target.devices > 1 and not self.has_used_ranks:
            self.note(
                f"The script made no process group, so each of the {target.devices} devices would "
                "run it alone."
            )
        taken = _C.take_rehearsal(is_for_cpu=target.generation == "cpu")
        events = [record.Event(*event) for event in taken["events"]]
        return Record(
            [_program(**fields) for fields in taken["programs"]],
            [record.Place(*place) for place in taken["places"]],
            events,
            [
                record.Buffer(
                    size, record.Role(role), place, first, end if end >= 0 else len(events)
                )
                for size, role, place, first, end in taken["buffers"]
            ],
            self.step_ends,
            lines_by_event(),
            findings() if target.is_tpu else (),
            list(self.notes),
        )


def _untraced(method: Callable[..., None]) -> Callable[..., None]:
    return torch._compile._disable_dynamo(lambda *args: method(*args))


def _program(ops: list[dict[str, Any]], **fields: Any) -> record.Program:
    for op in ops:
        op["products"] = [record.Product(*product) for product in op["products"]]
    return record.Program(ops=[record.Op(**op) for op in ops], **fields)


def _current_line() -> str:
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    ours = (*_activation.library_folders(), "<frozen")
    own = [frame for frame in frames if not frame.filename.startswith(ours)] or frames
    return f"{own[-1].filename}:{own[-1].lineno}"


def _placeholders() -> str:
    places = ", ".join(f"{line.file}:{line.line}" for line in lines_by_event()[3][:3])
    return places and f"\nIt had read placeholder values, which may be the cause, at {places}."


def main(folder: Path) -> NoReturn:
    request: Request = pickle.loads((folder / "request").read_bytes())
    sys.path[:0] = request.search_path
    if request.target.is_tpu:
        _platforms.rehearsed_generation = request.target.generation
    _C.keep_graphs()
    _runtime.open_runtime(dry_run=True)
    _C.set_memory_limit(0, 1 << 62)  # What does not fit is reported, and not raised.
    _C.set_check_nans(False)
    _C.set_precision_if_unset(request.precision)
    _C.hollow_large_host_tensors()

    rehearsal = Rehearsal(request, folder / "answer")
    stand_ins.play_first_of(request.target.devices)
    stand_ins.map_checkpoints()
    stand_ins.skip_saves(rehearsal.note)
    rehearsal.run()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
