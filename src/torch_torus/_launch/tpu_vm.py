"""Cloud TPU VMs, as queued resources."""

import os
import shlex
import sys
import tempfile
import time
from pathlib import Path

from torch_torus._launch import packing
from torch_torus._launch.job import SECONDS_TO_SAVE, Job, Shell

_POLL_SECONDS = 20
_GONE = (None, "FAILED", "SUSPENDING", "SUSPENDED")
_MOST_TRIES = 20
_CONNECTION_LOST = 255
_TPUS = ["compute", "tpus"]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class TpuVm:
    def __init__(self, job: Job, shell: Shell, install: str | None) -> None:
        if job.names.runtime is None:
            raise ValueError("7x is offered only through GKE. Use --on gke.")
        self.job, self.shell = job, shell
        self.install = install or packing.install_command()
        self.place = job.gcloud_options("zone")
        self.folder = f"torus/{job.name}"

    def _resource(self, verb: str, *options: str, is_alpha: bool = False) -> list[str]:
        group = ["gcloud", *["alpha"] * is_alpha, *_TPUS, "queued-resources"]
        return [*group, verb, self.job.name, *self.place, *options]

    def _ssh(self, script: str, worker: str = "all", check: bool = True) -> int:
        command = ["gcloud", *_TPUS, "tpu-vm", "ssh", self.job.name, *self.place]
        return self.shell.run([*command, f"--worker={worker}", f"--command={script}"], check=check)

    def _state(self, in_dry_run: str | None) -> str | None:
        return self.shell.ask(self._resource("describe", "--format=value(state.state)"), in_dry_run)

    def _create(self) -> None:
        job, target = self.job, self.job.target
        size = target.chips * (2 if len(target.shape) == 3 else 1)
        options = [
            f"--node-id={job.name}",
            f"--accelerator-type={job.names.accelerator}-{size}",
            f"--runtime-version={job.names.runtime}",
        ]
        if job.service_account:
            options.append(f"--service-account={job.service_account}")
        if job.capacity == "spot":
            options.append("--spot")
        if is_flexible := job.capacity == "flex-start":
            options += ["--provisioning-model=flex-start", f"--max-run-duration={job.max_hours}h"]
        self.shell.run(self._resource("create", *options, is_alpha=is_flexible))

    def _remove(self) -> int:
        return self.shell.run(self._resource("delete", "--force", "--quiet"))

    def _await_active(self) -> None:
        while (state := self._state("ACTIVE")) != "ACTIVE":
            if state in _GONE:
                raise RuntimeError(f"The request is {state or 'gone'}. --delete removes it.")
            _say(f"{self.job.name} is {state}")
            time.sleep(_POLL_SECONDS)

    def _set_up(self) -> None:
        job = self.job
        with tempfile.TemporaryDirectory() as scratch:
            code, secrets = Path(scratch, "code.tar.gz"), Path(scratch, "secrets")
            if not self.shell.is_dry:
                packing.pack_code(code)
                packing.pack_secrets(secrets, job.secrets)
            self._ssh(f"mkdir -p {self.folder}/code && chmod 700 {self.folder}")
            copy = ["gcloud", *_TPUS, "tpu-vm", "scp", str(code), str(secrets)]
            self.shell.run([*copy, f"{job.name}:{self.folder}/", *self.place, "--worker=all"])
        self._ssh(f"cd {self.folder} && tar -xzf code.tar.gz && sh -c {shlex.quote(self.install)}")
        if job.bucket:
            self._ssh(
                f'mountpoint -q {job.mount} || {{ sudo install -d -o "$(id -u)" {job.mount} && '
                f"gcsfuse --implicit-dirs {job.bucket} {job.mount}; }}"
            )

    def _start(self) -> None:
        """In the background, so that the job outlives the connection."""
        settings = [f"{name}={value}" for name, value in self.job.environ.items()]
        command = shlex.join(["env", f"TORUS_JOB={self.job.name}", *settings, *self.job.command])
        job = f'. ./secrets; PATH="$PWD/venv/bin:$PATH"; (cd code && {command}); echo $? > status'
        detached = f"setsid nohup sh -c {shlex.quote(job)} > log 2>&1 < /dev/null & echo $! > pid"
        self._ssh(f"cd {self.folder} && rm -f status && : > log && {{ {detached}; }}")

    def _await_end(self, worker: str, wait: str, wait_again: str) -> int:
        """The job's status, over as many connections as it takes."""
        for attempt in range(_MOST_TRIES):
            script = f"cd {self.folder} && {wait_again if attempt else wait}"
            status = self._ssh(f'{script}; exit "$(cat status || echo 1)"', worker, check=False)
            if status != _CONNECTION_LOST or self._state(None) in _GONE:
                return status
            time.sleep(_POLL_SECONDS)
        raise RuntimeError("The connection is lost, and the job may go on. --logs follows it.")

    def logs(self) -> int:
        """Follows the first worker, and then waits for the others, which may still be saving."""
        follow = 'tail -f --pid="$(cat pid)"'
        if status := self._await_end("0", f"{follow} -n +1 log", f"{follow} -n 0 log"):
            return status
        failure = '{ echo "The job failed on $(hostname):"; tail -n 50 log; }'
        wait = f"{follow} /dev/null && grep -qsx 0 status || {failure}"
        return self._await_end("all", wait, wait)

    def stop(self) -> int:
        """SIGTERM, time to save, and SIGKILL. A variable marks all of the job's processes."""
        marked = f"grep -lszx TORUS_JOB={self.job.name} /proc/[0-9]*/environ | cut -d/ -f3"
        # A process that is ending has lost its variables, but still holds its chips and ports.
        is_alive = 'grep -qs "^State:.[^ZX]" /proc/$pid/task/*/status'
        ending = f"for pid in $pids; do {is_alive} && echo $pid; done"
        is_left = f'pids=$({{ {marked}; {ending}; }} | sort -u); [ -n "$pids" ]'
        wait = f"for i in $(seq {SECONDS_TO_SAVE}); do is_left || exit 0; sleep 1; done"
        return self._ssh(
            f"pids=; is_left() {{ {is_left}; }}; "
            f"for signal in TERM KILL; do is_left && kill -$signal $pids; {wait}; done; "
            "echo These processes outlived SIGKILL: $pids >&2; exit 1"
        )

    def status(self) -> int:
        state = self._state("ACTIVE")
        print(f"{self.job.name}: {state or 'not found'}", flush=True)
        if state == "ACTIVE":
            report = '[ -f status ] && echo "ended with $(cat status)" || echo running'
            self._ssh(f"cd {self.folder} && {{ {report}; }}", check=False)
        return 0

    def delete(self) -> int:
        self.shell.confirm(f"Delete {self.job.name}, with all that is on its disks?")
        return self._remove()

    def _was_preempted(self) -> bool:
        """The job is told some time before the state changes."""
        for _ in range(3 if self.job.capacity == "spot" else 0):
            if self._state(None) in _GONE:
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def _run_once(self) -> int | None:
        """None if it was preempted."""
        state = self._state(None)
        if state in _GONE:
            if state is not None:
                self._remove()
            self._create()
        self._await_active()
        try:
            self.stop()
            self._set_up()
            self._start()
        except RuntimeError:
            if self._was_preempted():
                return None
            raise
        status = self.logs()
        return None if status and self._was_preempted() else status

    def run(self) -> int:
        job = self.job
        if unset := [name for name in job.secrets if name not in os.environ]:
            raise ValueError(f"--secret {unset[0]} is not set here.")
        again = ", and again whenever it is preempted" if job.capacity == "spot" else ""
        self.shell.confirm(
            f"Rent a {job.target.name} ({job.capacity}) as {job.name}{again}? It is billed until "
            "you delete it. If it exists, its job is stopped and replaced."
        )
        for _ in range(_MOST_TRIES):
            if (status := self._run_once()) is not None:
                if not self.shell.is_dry:
                    _say(f"The job ended with {status}. {job.name} is billed until --delete.")
                return status
            _say(f"{job.name} was preempted, and is asked for again.")
        raise RuntimeError(f"{job.name} was preempted {_MOST_TRIES} times.")
