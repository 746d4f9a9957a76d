"""Which PJRT plugin runs our programs, and with which options."""

import hashlib
import mmap
import os
import platform as host
import sys
from dataclasses import dataclass, field
from pathlib import Path

from _torus_startup import hardware
from torch_torus import _installation, _settings

Options = dict[str, bool | int | str | list[int]]

# XLA would otherwise skip roundings to bfloat16 inside a fusion, and cuts would change results.
XLA_FLAGS: Options = {"xla_allow_excess_precision": False}
_CPU_FLAGS: Options = {
    # It drops NaN from `maximum` and `minimum`.
    "xla_cpu_enable_fast_min_max": False,
    # It remembers a product's weights by their address, and so goes on using the old ones after
    # an update in place, or another tensor's after the memory is reused.
    "xla_cpu_use_xnnpack": False,
    # It keeps some bfloat16 products for a library that then declines them, and they fail to run.
    "xla_cpu_experimental_ynn_fusion_type": "",
}
# Not compile options, since the first can be given only in XLA_FLAGS.
_CUDA_FLAGS = [
    # A float32 quotient would be off by up to two units, and the mean of ones would not be one.
    "--xla_backend_extra_options=-nvptx-prec-divf32=2",
    # It hands divisions to Triton, which takes no notice of that.
    "--xla_disable_hlo_passes=triton-softmax-rewriter",
    # Tuning a kernel for each product takes minutes on a first step. cuBLAS has them ready.
    "--xla_gpu_enable_triton_gemm=false",
]
_CPU_PLUGIN = "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"
_CUDA_PLUGINS = ("xla_plugins/xla_cuda*_pjrt/*.so", "jax_plugins/xla_cuda*/xla_cuda_plugin.so")

rehearsed_generation: str | None = None
"""In a rehearsal for a TPU, the kind that the script is shown."""


@dataclass(frozen=True)
class Platform:
    name: str
    """"tpu", "cpu", "cuda", or "plugin" for one given by its path."""
    plugin: Path
    client_options: Options = field(default_factory=dict)
    xla_flags: Options = field(default_factory=lambda: dict(XLA_FLAGS))


def _installed(*patterns: str) -> Path | None:
    """Searches by name, since importing a plugin's package can have side effects."""
    found = (path for folder in sys.path for p in patterns for path in sorted(Path(folder).glob(p)))
    return next(found, None)


def _required(plugin: Path | None, requirement: str) -> Path:
    if plugin is None:
        raise RuntimeError(
            f"The PJRT plugin from {requirement} is not installed. To mend that, run: "
            f"{_installation.pip_install(requirement)}"
        )
    return plugin


def find_libtpu() -> Path:
    if override := os.environ.get("TPU_LIBRARY_PATH"):
        if not Path(override).is_file():
            raise ValueError(f"TPU_LIBRARY_PATH is {override!r}, which is not a file.")
        return Path(override)
    return _required(_installed("libtpu/libtpu.so"), "libtpu")


def _tpu(plugin: Path | None = None) -> Platform:
    # Away from a TPU, libtpu would hang polling the cloud's metadata server.
    if not hardware.find_chips():
        raise RuntimeError(
            f"TORUS_PLATFORM is {_settings.platform()!r}, but the PCI bus shows no TPU. "
            "Unset it to run on XLA's CPU plugin."
        )
    return Platform("tpu", plugin or find_libtpu())


def cpu(count: int) -> Platform:
    # It would make four, with a thread each, and on fewer cores those crowd out the caller.
    options: Options = {"cpu_device_count": count}
    plugin = _required(_installed(_CPU_PLUGIN), "xla-cpu-pjrt")
    return Platform("cpu", plugin, options, XLA_FLAGS | _CPU_FLAGS)


def cuda(requirement: str = "xla-cuda13-pjrt") -> Platform:
    plugin = _required(_installed(*_CUDA_PLUGINS), requirement)
    return Platform("cuda", plugin, {"preallocate": False})


def startup_variables(platform: Platform) -> dict[str, str]:
    """What a plugin other than libtpu must find in the environment as it starts."""
    without_notices = {"TF_CPP_MIN_LOG_LEVEL": os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1")}
    if platform.name != "cuda":
        return without_notices if platform.name == "cpu" else {}
    given = os.environ.get("XLA_FLAGS", "").strip()
    if given and not given.startswith("--"):  # XLA takes that for the name of a file.
        given = Path(given).read_text()
    return without_notices | {"XLA_FLAGS": " ".join([*_CUDA_FLAGS, given])}


def name() -> str:
    """The platform that `choose` will try. Never raises."""
    return _settings.platform() or ("tpu" if hardware.find_chips() else "cpu")


def _is_libtpu(path: Path) -> bool:
    return "libtpu" in path.name or "libtpu" in path.resolve().name


def is_tpu() -> bool:
    """Whether `choose` will try libtpu. Never raises."""
    return name().lower() == "tpu" or _is_libtpu(Path(name()).expanduser())


def devices_on_host() -> int:
    """How many ranks a launcher should start here. Opens nothing."""
    if given := os.environ.get("LOCAL_WORLD_SIZE"):
        return int(given)
    if not is_tpu():
        return 1
    return len(hardware.visible_devices(hardware.find_chips(), os.environ))


def generation() -> str | None:
    """That of the TPU in use, such as "v6e"."""
    return rehearsed_generation or (hardware.find_chips()[0].generation if is_tpu() else None)


def choose() -> Platform:
    wanted = name()
    if wanted.lower() == "cpu":
        return cpu(_settings.device_count())
    if wanted.lower() == "tpu":
        return _tpu()
    if wanted.lower() == "cuda":
        return cuda()

    path = Path(wanted).expanduser().absolute()
    if not path.is_file() or path.stat().st_size == 0:
        raise ValueError(
            f"TORUS_PLATFORM must be tpu, cpu, cuda or the path of a PJRT plugin, but is {wanted!r}"
        )
    if _is_libtpu(path):
        return _tpu(path)
    return Platform("plugin", path, xla_flags=_known_flags(path))


def _known_flags(plugin: Path) -> Options:
    """Any plugin may turn out to be for the CPU, and a flag that it does not know is an error."""
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        flags = XLA_FLAGS | _CPU_FLAGS
        return {flag: value for flag, value in flags.items() if library.find(flag.encode()) >= 0}


def _processor() -> str:
    """Code for the CPU is compiled for this host's own instructions."""
    with open("/proc/cpuinfo") as info:
        features = next((line for line in info if line.startswith(("flags", "Features"))), "")
    return f"{host.machine()} {hashlib.sha256(features.encode()).hexdigest()}"


def identity(platform: Platform) -> str:
    """All that decides an executable besides its program, wherever the plugin is installed."""
    # Both ends of the library: the build's id is at its start, its section table at its end.
    sample = 1 << 20
    size = platform.plugin.stat().st_size
    with platform.plugin.open("rb") as library:
        digest = hashlib.sha256(library.read(sample))
        library.seek(max(size - sample, 0))
        digest.update(library.read())
    parts = [str(size), digest.hexdigest(), os.environ.get("XLA_FLAGS", "")]
    parts.append(os.environ.get("LIBTPU_INIT_ARGS", "") if platform.name == "tpu" else _processor())
    return "\n".join(parts)
