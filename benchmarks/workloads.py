"""What is timed, as plain PyTorch on the CPU. A front end turns each into a step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

GPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-5
NEW_TOKENS = 32


@dataclass
class Chain:
    """`link` is applied `links` times, and the first element of the result is read."""

    link: Callable[[Tensor, Tensor], Tensor]
    links: int
    start: Tensor

    def run(self, start: Tensor) -> Tensor:
        x = start
        for _ in range(self.links):
            x = self.link(x, start)
        return x


@dataclass
class Training:
    """An AdamW step, whose loss is read. `architecture` names the model for JAX."""

    architecture: str
    model: nn.Module
    batch: tuple[Tensor, ...]
    loss: Callable[..., Tensor]
    autocasts: bool = False


@dataclass
class Call:
    """`function` of `tensors`, which gives one number to read."""

    function: Callable[..., Tensor]
    tensors: list[Tensor]


@dataclass
class Decoding:
    """Greedy `generate` of `NEW_TOKENS` tokens."""

    model: nn.Module
    prompt: Tensor


def dispatch(ops: int = 300) -> Chain:
    return Chain(lambda x, start: x * start + start, ops // 2, torch.full((2, 2), 0.5))


def elementwise() -> Chain:
    return Chain(lambda x, start: abs(x * 0.9 - start), 10, torch.rand(2048, 2048))


def mlp() -> Training:
    layers = [module for _ in range(4) for module in (nn.Linear(128, 128), nn.ReLU())]
    batch = torch.randn(64, 128), torch.randn(64, 128)
    return Training(
        "mlp",
        nn.Sequential(*layers[:-1]),
        batch,
        lambda model, x, y: functional.mse_loss(model(x), y),
    )


def _pretrained(repository: str) -> nn.Module:
    from transformers import AutoModelForCausalLM

    # Eval mode leaves out dropout, so that all front ends agree.
    model: nn.Module = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    return model.eval()


def _next_tokens(architecture: str, model: nn.Module, shape: tuple[int, int]) -> Training:
    tokens = torch.randint(model.get_input_embeddings().num_embeddings, shape)
    return Training(architecture, model, (tokens,), lambda model, x: model(x, labels=x).loss)


def distilgpt2() -> Training:
    return _next_tokens("gpt2", _pretrained(GPT2), (4, 128))


def smollm2() -> Training:
    return _next_tokens("llama", _pretrained(SMOLLM2), (4, 128))


def _llama(shape: tuple[int, int], **sizes: int) -> Training:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(tie_word_embeddings=True, **sizes)
    return _next_tokens("llama", LlamaForCausalLM(config), shape)


def tiny_llama(layers: int = 32) -> Training:
    return _llama(
        (2, 4),
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )


def llama_1b(layers: int = 16) -> Training:
    """The sizes of Llama 3.2 1B."""
    return _llama(
        (2, 1024),
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )


def _images(model: nn.Module, count: int, channels_last: bool) -> Training:
    order = torch.channels_last if channels_last else torch.contiguous_format
    images = torch.randn(count, 3, 224, 224).contiguous(memory_format=order)
    batch = images, torch.randint(1000, (count,))
    model.to(memory_format=order)  # type: ignore[call-overload]
    return Training(
        "resnet", model, batch, lambda model, x, y: functional.cross_entropy(model(x), y)
    )


def resnet18(channels_last: bool = False) -> Training:
    import torchvision

    return _images(torchvision.models.resnet18(), 16, channels_last)


def resnet50(channels_last: bool = False) -> Training:
    import torchvision

    return _images(torchvision.models.resnet50(), 128, channels_last)


def under_autocast(name: str) -> Training:
    work = {"distilgpt2": distilgpt2, "smollm2": smollm2, "resnet18": resnet18}[name]()
    return replace(work, autocasts=True)


def in_bfloat16(name: str, **sizes: Any) -> Training:
    work = llama_1b(**sizes) if name == "llama_1b" else resnet50(**sizes)
    work.model.to(torch.bfloat16)
    return replace(
        work, batch=tuple(x.bfloat16() if x.is_floating_point() else x for x in work.batch)
    )


def shapes_of(name: str, **sizes: Any) -> Training:
    with torch.device("meta"):
        return in_bfloat16(name, **sizes)


def generate(batch: int = 1) -> Decoding:
    from transformers import AutoTokenizer

    text = "The keeper of the lighthouse trimmed the lamp and"
    prompt = AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids
    return Decoding(_pretrained(SMOLLM2), prompt.repeat(batch, 1))


def linear(rows: int) -> Call:
    """Each of SmolLM2's linear layers, once."""
    layers = [module for module in _pretrained(SMOLLM2).modules() if isinstance(module, nn.Linear)]
    widths = sorted({layer.in_features for layer in layers})
    results: list[Tensor] = []  # What nothing holds would not be computed.

    def apply(narrow: Tensor, wide: Tensor, *weights: Tensor) -> Tensor:
        inputs = dict(zip(widths, (narrow, wide), strict=True))
        results[:] = [functional.linear(inputs[weight.shape[1]], weight) for weight in weights]
        return results[-1].abs().mean()

    inputs = [torch.randn(rows, width) for width in widths]
    return Call(apply, inputs + [layer.weight.detach() for layer in layers])


def row_update(rows: int) -> Call:
    def update(table: Tensor, places: Tensor, new: Tensor) -> Tensor:
        table[places] = new
        table[5:9] = new
        return table[5, 0]

    table = torch.zeros(rows, 256, dtype=torch.bfloat16)
    return Call(update, [table, torch.tensor([3, 900, 17, 64]), torch.rand(4, 256).bfloat16()])


def rnn(steps: int = 1000) -> Call:
    """A loop written in Python, forward and backward."""

    def loop(inputs: Tensor, of_input: Tensor, of_state: Tensor, state: Tensor) -> Tensor:
        of_input, of_state = (w.detach().requires_grad_() for w in (of_input, of_state))
        for step in range(steps):
            state = torch.tanh(inputs[step] @ of_input + state @ of_state)
        return sum(map(torch.norm, torch.autograd.grad(state.square().sum(), (of_input, of_state))))

    weights = [torch.randn(64, 64) / 8 for _ in range(2)]
    return Call(loop, [torch.randn(steps, 16, 64), *weights, torch.zeros(16, 64)])
