"""Training jobs whose step times on TPUs are published. docs/planning.md has the sources."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Model:
    width: int
    mlp: int
    layers: int
    heads: int
    key_heads: int
    words: int
    head_size: int = 128
    gated: bool = True
    tied: bool = False
    experts: tuple[int, int, int, int] | None = None
    """Routed, chosen and shared ones, and the size of each, in all layers but the first."""


LLAMA_8B = Model(4096, 14336, 32, 32, 8, 128256)
LLAMA_70B = Model(8192, 28672, 80, 64, 8, 128256)
LLAMA_405B = Model(16384, 53248, 126, 128, 8, 128256)
QWEN_8B = Model(4096, 12288, 36, 32, 8, 151936)
# Its latent attention is taken as an ordinary one with about as many weights.
DEEPSEEK_16B = Model(2048, 10944, 27, 16, 8, 102400, experts=(64, 6, 2, 1408))
DENSE_32B = Model(8192, 32768, 40, 32, 32, 32768, 256, gated=False, tied=True)
DENSE_22B = Model(6144, 24576, 48, 24, 24, 32768, 256, gated=False, tied=True)


@dataclass(frozen=True)
class Job:
    model: Model
    target: str
    length: int
    batch: int
    seconds: float | None = None
    kept: tuple[str, ...] = ()
    """The stages of a layer whose results are kept. All else but its input is worked out again."""
    offloaded: tuple[str, ...] = ()
    """Of those and "input", the ones that wait on the host."""
    framework: str = "MaxText"
    plain_attention: bool = False
    bfloat16_weights: bool = False
    optimizer: str = "AdamW"
    stays_gathered: bool = False
    fits: bool = True


LINEAR = ("qkv", "out", "up")
QWEN_ON_V6E = Job(QWEN_8B, "v6e-8", 2048, 48, 2.14, framework="torch_tpu")
TORCHPRIME = Job(
    LLAMA_8B,
    "v6e-4",
    8192,
    8,
    2.407,
    framework="torch_xla",
    bfloat16_weights=True,
    optimizer="Adafactor",
)

TIMED = {
    "Llama 3 70B, torch_tpu": Job(LLAMA_70B, "7x-128", 8192, 256, 13.27, framework="torch_tpu"),
    "Llama 3.1 70B on 7x, MaxText": Job(LLAMA_70B, "7x-128", 8192, 256, 12.2, ("qkv", "attend")),
    "Qwen3 8B on v6e, torch_tpu": QWEN_ON_V6E,
    "Qwen3 8B on 7x, torch_tpu": Job(
        QWEN_8B, "7x-16", 2048, 96, 0.98, LINEAR, framework="torch_tpu", stays_gathered=True
    ),
    "Llama 3.1 8B, MaxText": Job(
        LLAMA_8B, "v6e-8", 8192, 24, 3.443, ("qkv", "out"), ("input", "qkv", "out")
    ),
    "Llama 3.1 70B on v6e, MaxText": Job(
        LLAMA_70B, "v6e-32", 8192, 64, 17.79, ("qkv",), ("input", "qkv"), bfloat16_weights=True
    ),
    "Llama 3.1 8B, torch_xla": TORCHPRIME,
    "Llama 3.1 405B, MaxText": Job(LLAMA_405B, "v5p-1024", 8192, 1024, 131.5, ("out",), ("out",)),
    "DeepSeek V2 16B, MaxText": Job(DEEPSEEK_16B, "v5p-8", 2048, 96, 5.667),
    "Dense 32B, MaxText": Job(DENSE_32B, "v5e-256", 2048, 1024, 12.6, plain_attention=True),
    "Dense 22B, MaxText": Job(DENSE_22B, "v4-128", 1024, 1024, 13.8, plain_attention=True),
}

# No constant was fitted to these.
OTHERS = {
    "Llama 3 70B on 16 chips": Job(LLAMA_70B, "7x-32", 8192, 128, 28.8, framework="torch_tpu"),
    "Qwen3 8B on 256 chips": replace(QWEN_ON_V6E, target="v6e-256", batch=1536, seconds=1.93),
    "Qwen3 8B, keeping linear results": replace(QWEN_ON_V6E, kept=LINEAR, seconds=None, fits=False),
    "The same on 256 chips": replace(
        QWEN_ON_V6E, target="v6e-256", batch=1536, kept=LINEAR, seconds=None, fits=False
    ),
    "Llama 3 8B, batch 4, on v6e": replace(TORCHPRIME, batch=4, seconds=None),
    "The same on v5e": replace(TORCHPRIME, target="v5e-4", batch=4, seconds=None, fits=False),
    "The same at 1,024 tokens": replace(
        TORCHPRIME, target="v5e-4", batch=4, length=1024, seconds=None
    ),
}
JOBS = TIMED | OTHERS
