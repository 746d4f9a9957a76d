"""`torus launch`."""

import argparse
import dataclasses
import os
import pickle
import re
import shlex
from typing import Any
from urllib.parse import quote, unquote

from torch_torus import _platforms, _targets
from torch_torus._cli import run, train
from torch_torus._launch import gke, local, tpu_vm, vertex
from torch_torus._launch.job import SERVER_PORT, Job, Shell
from torch_torus._planner import planning, report, serving
from torch_torus._script import Script

_SECRET = re.compile("(^|_)(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)
_ONLY_ON = {
    "ranks": ["local", "worker"],
    "serve": ["gke", "vertex"],
    "image": ["gke", "vertex"],
    "queue": ["gke"],
    "create_queue": ["gke"],
    "placement_policy": ["gke"],
    "install": ["tpu-vm"],
    "bucket": ["tpu-vm", "gke", "vertex"],
}


def _environ(arguments: argparse.Namespace) -> dict[str, str]:
    environ = {name: value for name, _, value in (each.partition("=") for each in arguments.env)}
    for name in [*environ, *arguments.secret]:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError("--env takes NAME=VALUE, and --secret takes a NAME alone.")
        if name in environ and _SECRET.search(name):
            raise ValueError(f"--env would show the value of {name}. Use --secret {name}.")
    return environ | {"TORUS_CUDA": "1"} if arguments.cuda else environ


def _fits(script: Script, target: str) -> bool:
    plans = planning.make_plans(pickle.dumps(script), [target])
    print(report.as_text(plans), flush=True)
    return plans[0].fits


def _launch_here(arguments: argparse.Namespace) -> int:
    if arguments.action != "run":
        raise ValueError(f"--{arguments.action} needs --on tpu-vm, gke or vertex.")
    if arguments.ranks is not None and arguments.ranks < 1:
        raise ValueError("--ranks must be at least 1.")
    if arguments.percent_encoded:
        arguments.command = list(map(unquote, arguments.command))
    environ, is_worker = _environ(arguments), arguments.on == "worker"
    ranks = arguments.ranks or _platforms.devices_on_host()
    script = train.as_script(run.script_in(arguments), [] if is_worker else [ranks])
    if arguments.plan and not _fits(script, arguments.target or f"cpu-{ranks}"):
        return 1
    command = local.torchrun(script, ranks, joins_hosts=is_worker)
    if arguments.dry_run:
        print(shlex.join(command))
    else:
        local.become(command, environ)
    return 0


def _check_output_lasts(script: Script, job: Job, place: str) -> None:
    config = train.config_of(script)
    keeps_disk = place == "tpu-vm" and job.target.hosts == 1 and job.capacity == "on-demand"
    if config is not None and not keeps_disk and not os.path.isabs(config.output):
        raise ValueError(
            f"output is {config.output!r}, on a host's own disk, where checkpoints would be lost. "
            "Give --bucket NAME, and output=/gcs/NAME/RUN."
        )


def _on_each_host(script: Script, place: str) -> list[str]:
    launch = ["torus", "launch", "--on", "worker", *["-m"] * script.is_module]
    words = [script.name, *script.arguments]
    # Whether a custom job expands `$(NAME)` in its command is not documented, so it gets no `$`.
    if place == "vertex" and any("$" in word for word in words):
        return [*launch, "--percent-encoded", *(quote(word, safe="/=") for word in words)]
    return [*launch, *words]


def _job(arguments: argparse.Namespace) -> Job:
    if not arguments.target:
        raise ValueError("A job in the cloud needs --target, such as v6e-64.")
    return Job(
        name=arguments.name,
        target=_targets.parse(arguments.target),
        command=[],
        serves=arguments.serve,
        environ=_environ(arguments),
        secrets=arguments.secret,
        capacity=arguments.capacity,
        project=arguments.project,
        location=arguments.location,
        image=arguments.image,
        queue=arguments.queue,
        creates_queue=arguments.create_queue,
        bucket=arguments.bucket,
        service_account=arguments.service_account,
        max_hours=arguments.max_hours,
        own_placement_policy=arguments.placement_policy,
    )


def _served(job: Job, words: list[str]) -> list[str]:
    """The model and vLLM's options. The user's come last, and so overrule ours."""
    if not words:
        raise ValueError("--serve needs the name of a model.")
    address = ["--host", "0.0.0.0", "--port", str(SERVER_PORT)]
    return [words[0], *address, "--tensor-parallel-size", str(job.target.devices), *words[1:]]


def _can_serve(served: list[str], target: str) -> bool:
    (plan,) = serving.make_plans(served, [target])
    print(plan, flush=True)
    return plan.fits


def _launch_in_cloud(arguments: argparse.Namespace) -> int:
    job, script = _job(arguments), None
    if arguments.action == "run" and job.serves:
        served = _served(job, arguments.command)
        if arguments.plan and not _can_serve(served, job.target.name):
            return 1
        job = dataclasses.replace(job, command=["vllm", "serve", *served])
    elif arguments.action == "run":
        given = run.script_in(arguments)
        if not given.is_module and os.path.normpath(given.name).startswith(("/", "../")):
            raise ValueError(f"The hosts get only this folder. Name {given.name} from within it.")
        script = train.as_script(given, [job.target.devices])
        _check_output_lasts(given, job, arguments.on)
        job = dataclasses.replace(job, command=_on_each_host(given, arguments.on))

    shell = Shell(arguments.dry_run, arguments.yes)
    place = (
        tpu_vm.TpuVm(job, shell, arguments.install)
        if arguments.on == "tpu-vm"
        else {"gke": gke.Gke, "vertex": vertex.Vertex}[arguments.on](job, shell)
    )
    if arguments.plan and script and not _fits(script, job.target.name):
        return 1
    return int(getattr(place, arguments.action)())


def _launch(arguments: argparse.Namespace) -> int:
    for option, places in _ONLY_ON.items():
        if getattr(arguments, option) and arguments.on not in places:
            raise ValueError(f"--{option.replace('_', '-')} needs --on {' or '.join(places)}.")
    is_here = arguments.on in ("local", "worker")
    return _launch_here(arguments) if is_here else _launch_in_cloud(arguments)


def add_to(commands: Any) -> None:
    parser = commands.add_parser("launch", help="run a script or a config, here or in the cloud")
    add = parser.add_argument
    places = ["local", "tpu-vm", "gke", "vertex", "worker"]
    add("--on", choices=places, default="local", help="worker is one host of a slice")
    add("--ranks", type=int, help="on this machine (one for each device)")
    add("--target", help="the slice, such as v6e-64")
    add("--name", default="torus", help="of the job in the cloud (%(default)s)")
    add("--project")
    add("--zone", "--region", dest="location")
    add("--capacity", choices=["on-demand", "spot", "flex-start"], default="on-demand")
    add("--max-hours", type=int, default=168, help="for flex-start and Vertex AI (%(default)s)")
    add("--bucket", metavar="NAME", help="of Cloud Storage, to mount at /gcs/NAME")
    add("--service-account", metavar="NAME")
    add("--image", help="for GKE and Vertex AI; see docker/Dockerfile")
    add("--queue", help="Kueue's local queue, for GKE")
    add("--create-queue", action="store_true", help="also make it, with room for this slice")
    add("--placement-policy", metavar="NAME", help="that of your node pool, for GKE")
    add("--install", metavar="COMMAND", help="what each TPU VM runs in place of our installation")
    add("--env", action="append", default=[], metavar="NAME=VALUE")
    add("--secret", action="append", default=[], metavar="NAME", help="a variable to keep unseen")
    add("--serve", action="store_true", help="serve the model in the script's place, with vLLM")
    add("--plan", action="store_true", help="first check that it fits")
    add("--dry-run", action="store_true", help="only print the commands and manifests")
    add("--yes", action="store_true", help="do not ask before renting or deleting")
    add("--percent-encoded", action="store_true", help=argparse.SUPPRESS)
    actions = parser.add_mutually_exclusive_group()
    for action in "status", "logs", "stop", "delete":
        actions.add_argument(f"--{action}", dest="action", action="store_const", const=action)
    run.add_script_arguments(parser)
    parser.set_defaults(run=_launch, action="run")
