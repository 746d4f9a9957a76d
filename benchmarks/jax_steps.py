"""Steps written by hand in JAX: one donating program each."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax._src import xla_bridge

from benchmarks import jax_models, workloads
from benchmarks.worker import Timed
from benchmarks.workloads import Chain, Decoding, Training

OPTIMIZER = optax.adamw(workloads.LEARNING_RATE, weight_decay=0.01)


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    weights = {}
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        transposed = isinstance(owner, torch.nn.Linear) and weight.dim() == 2
        weights[name] = weight.t() if transposed else weight
        if weight.dim() == 4:
            weights[name] = weight.permute(2, 3, 1, 0)
    return weights


def _array(tensor: torch.Tensor) -> jax.Array:
    if tensor.dtype == torch.bfloat16:  # NumPy has none.
        return _array(tensor.view(torch.int16)).view(jnp.bfloat16)
    return jnp.array(tensor.detach().contiguous().numpy())


def _arguments(work: Training, convert: Callable[[torch.Tensor], Any]) -> Any:
    statistics = {name: x for name, x in work.model.named_buffers() if ".running_" in name}
    batch = [x.permute(0, 2, 3, 1) if x.dim() == 4 else x for x in work.batch]
    return jax.tree.map(convert, (_weights(work.model), statistics, batch))


def _update(work: Training, jit: Any) -> Any:
    model, config = getattr(jax_models, work.architecture), getattr(work.model, "config", None)

    def update(weights: Any, statistics: Any, moments: Any, batch: Any) -> Any:
        (loss, statistics), gradients = jax.value_and_grad(
            lambda weights: model(weights | statistics, config, *batch), has_aux=True
        )(weights)
        changes, moments = OPTIMIZER.update(gradients, moments, weights)
        return loss, optax.apply_updates(weights, changes), statistics, moments

    return jit(update, donate_argnums=(0, 1, 2))


def _training(work: Training, jit: Any) -> Timed:
    weights, statistics, batch = _arguments(work, _array)
    state, update = [weights, statistics, OPTIMIZER.init(weights)], _update(work, jit)

    def step() -> float:
        loss, *state[:] = update(*state, batch)
        return float(loss)

    return Timed(step, lambda: jax.block_until_ready(state))


def _chain(work: Chain, jit: Any) -> Timed:
    start, run = _array(work.start), jit(work.run)
    return Timed(lambda: float(np.asarray(run(start))[0, 0]))


def _decoding(work: Decoding, jit: Any) -> Timed:
    weights, config = jax.tree.map(_array, _weights(work.model)), work.model.config
    prompt, count = _array(work.prompt), workloads.NEW_TOKENS
    shape = 1, prompt.shape[1] + count, config.num_key_value_heads, config.head_dim
    times: list[float] = []

    @functools.partial(jit, donate_argnums=1)
    def advance(weights: Any, cache: Any, tokens: jax.Array, start: int) -> Any:
        logits = jax_models.llama_logits(weights, config, tokens, cache, start)
        return logits[:, -1:].argmax(-1), cache

    def step() -> list[int]:
        cache = [[jnp.zeros(shape) for _ in "kv"] for _ in range(config.num_hidden_layers)]
        tokens, start, generated = prompt, 0, []
        times.clear()
        for _ in range(count):
            length = tokens.shape[1]
            tokens, cache = advance(weights, cache, tokens, start)
            start += length
            generated.append(tokens.item())
            times.append(time.perf_counter())
        return generated

    return Timed(step, seconds=lambda: (times[-1] - times[0]) / (count - 1))


def step(
    work: Any,
    plugin: str | None = None,
    client_options: dict[str, Any] | None = None,
    xla_flags: dict[str, Any] | None = None,
) -> Timed:
    """With `plugin`, JAX's programs run on that XLA build instead of its own."""
    if plugin is not None:
        xla_bridge.register_plugin(
            "torus", priority=500, library_path=plugin, options=client_options
        )
        jax.config.update("jax_platforms", "torus")
    jax.config.update("jax_default_matmul_precision", "highest")
    jit = functools.partial(jax.jit, compiler_options=xla_flags)
    if isinstance(work, Chain):
        return _chain(work, jit)
    return _training(work, jit) if isinstance(work, Training) else _decoding(work, jit)


def launches(work: Training) -> Timed:
    """A bfloat16 step for a TPU, as its one program and the bytes of that program's arguments."""

    def abstract(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
        dtype = jnp.bfloat16 if tensor.is_floating_point() else jnp.int32
        return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)

    weights, statistics, batch = _arguments(work, abstract)
    arguments = weights, statistics, jax.eval_shape(OPTIMIZER.init, weights), batch
    text = _update(work, jax.jit).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arguments))
    return Timed(lambda: [(text, size)])
