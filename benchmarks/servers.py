"""Starts servers that speak OpenAI's API, where there is no network but the loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import openai

VLLM = Path(__file__).parents[1] / "build/vllm/bin"
# vLLM reports its usage, and finds its own address by a socket to an outside one.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "*",
}


def isolated(command):
    """The command, in a network of its own."""
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    variables = [f"{name}={value}" for name, value in OFFLINE.items()]
    script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec env "$@"'
    return [*unshare, "sh", "-c", script, "sh", *variables, *map(str, command)]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _is_ready(client):
    try:
        client.get(str(client.base_url.join("/health")), cast_to=object)
    except openai.APIError:
        return False
    return True


@contextlib.contextmanager
def serving(command, log, **environ):
    """Gives a client, once the server is ready. What it prints goes to the file `log`."""
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        raise RuntimeError("Start this process through `isolated`.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with log.open("w") as output:
        server = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {name: str(value) for name, value in environ.items()},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 900
        while not (_is_listening(port) and _is_ready(client)):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{log.read_text()[-5000:]}")
            time.sleep(0.2)
        yield client
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
