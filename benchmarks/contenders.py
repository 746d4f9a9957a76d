"""Who is timed, with which interpreter and which settings."""

import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch_torus import _platforms

PEERS_PYTHON = Path("build/peers/bin/python")
# Libraries act differently once they see our device.
WITHOUT_TORUS = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


@dataclass(frozen=True)
class Contender:
    front_end: str
    keywords: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable
    environment: dict[str, str] = field(default_factory=dict)


def everyone() -> dict[str, Contender]:
    platform = _platforms.choose()
    ours = {"TORUS_PLATFORM": _platforms.name()}
    # JAX and torch-xla stay on the CPU with their own builds of XLA, and never load libtpu.
    peers = WITHOUT_TORUS | {
        "JAX_PLATFORMS": "cpu",
        "PJRT_DEVICE": "CPU",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }

    def peer(front_end: str, **keywords: Any) -> Contender:
        return Contender(front_end, keywords, str(PEERS_PYTHON), peers)

    def pytorch(**keywords: Any) -> Contender:
        return Contender("torch_steps.pytorch", keywords, environment=WITHOUT_TORUS)

    def torus(**keywords: Any) -> Contender:
        return Contender("torch_steps.torus", keywords, environment=ours)

    # Without the flag against excess precision, which JAX's users do not set.
    flags = {flag: on for flag, on in platform.xla_flags.items() if flag.startswith("xla_cpu")}
    contenders = {
        "Torus": torus(),
        "strict": torus(mode="strict"),
        "compiled": torus(compiles=True),
        "as CUDA": Contender("torch_steps.torus", environment=ours | {"TORUS_CUDA": "1"}),
        "recording": Contender("torch_steps.torus_recording", environment=ours),
        "PyTorch": pytorch(),
        "Inductor": pytorch(compiles=True),
        "one pass": Contender("torch_steps.one_pass", environment=WITHOUT_TORUS),
        "XLA lazy": peer("torch_steps.torch_xla", eager=False),
        "XLA eager": peer("torch_steps.torch_xla", eager=True),
        "torchax": peer("torchax_steps.step"),
        "JAX": peer("jax_steps.step"),
        "JAX, same XLA": Contender(
            "jax_steps.step",
            {
                "plugin": str(platform.plugin),
                "client_options": platform.client_options,
                "xla_flags": flags,
            },
            str(PEERS_PYTHON),
            peers | _platforms.startup_variables(platform),
        ),
        "Torus's programs": Contender("torch_steps.torus_launches", environment=ours),
        "compiled programs": Contender(
            "torch_steps.torus_launches", {"compiles": True}, environment=ours
        ),
        "JAX's program": peer("jax_steps.launches"),
    }
    if platform.name == "cuda":
        contenders["PyTorch CUDA"] = pytorch(device="cuda")
        contenders["Inductor CUDA"] = pytorch(device="cuda", compiles=True)
    return contenders
