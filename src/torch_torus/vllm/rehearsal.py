"""A server's start and three of its steps, for `torus plan --serve`."""

import json
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from torch_torus import tpu
from torch_torus.vllm.worker import Worker

_CONTEXT = 1024


def _config(model: str, options: list[str], devices: int) -> Any:
    """The model is split over all the devices if its heads allow, unless the options say."""
    parser = make_arg_parser(FlexibleArgumentParser(prog="torus plan --serve MODEL"))
    parser.set_defaults(tensor_parallel_size=None)
    arguments = parser.parse_args(["--model", model, *options, "--load-format", "dummy"])
    asked, arguments.tensor_parallel_size = arguments.tensor_parallel_size, 1
    engine = EngineArgs.from_cli_args(arguments)
    heads = engine.create_model_config().hf_text_config.num_attention_heads
    engine.tensor_parallel_size = asked or (1 if heads % devices else devices)
    if engine.tensor_parallel_size > devices:
        raise ValueError(f"--tensor-parallel-size is {asked}, but there are {devices} devices.")
    return engine.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _step(worker: Worker, requests: int, tokens: int) -> None:
    step = SchedulerOutput.make_empty()
    for name in map(str, range(requests)):
        prompt, blocks = [0] * tokens, ([0] * tokens,)
        new = NewRequestData(name, prompt, [], SamplingParams(), None, blocks, 0, None, prompt)
        step.scheduled_new_reqs.append(new)
        step.num_scheduled_tokens[name] = tokens
    worker.execute_model(step)
    worker.sample_tokens(None)


def play(model: str, options: list[str], devices: int, answer: Path) -> Iterator[None]:
    """Yields after the warm-up, a prompt, a token for one client and a token for many."""
    config = _config(model, options, devices)
    # The other ranks are not there to be asked.
    parallel_state.in_the_same_node_as = lambda group, _=0: [True] * group.size()
    MessageQueue.create_from_process_group = lambda *_, **__: None
    worker = Worker(config, 0, 0, "tcp://localhost:0")
    with set_current_vllm_config(config):
        worker.init_device()
        worker.load_model()
        layers, weight_bytes = worker.get_kv_cache_layer_configs(), tpu.memory_allocated()
        block_size, block_bytes = config.cache_config.block_size, worker.block_bytes()
        blocks = config.cache_config.num_gpu_blocks_override
        blocks = blocks or worker.determine_available_memory() // block_bytes
        group = SimpleNamespace(layer_names=list(layers), block_size=block_size)
        worker.initialize_from_config(
            SimpleNamespace(kv_cache_groups=[group], num_blocks=max(blocks, 1))
        )

    longest, cache_tokens = config.model_config.max_model_len, max(blocks - 1, 0) * block_size
    context, prompt = min(_CONTEXT, longest), min(worker.sizes.tokens[-1], longest)
    clients = max(min(config.scheduler_config.max_num_seqs, cache_tokens // context), 1)
    facts = {
        "ranks": config.parallel_config.tensor_parallel_size,
        "weight_bytes": weight_bytes,
        "cache_bytes": blocks * block_bytes,
        "cache_tokens": cache_tokens,
        "token_bytes": block_bytes // block_size,
        "max_model_len": longest,
        "context": context,
        "prompt_tokens": prompt,
        "clients": clients,
    }
    answer.write_text(json.dumps(facts))
    worker.compile_or_warm_up_model()
    yield
    for requests, tokens in (1, prompt), (1, 1), (clients, 1):
        with torch.no_grad():
            _step(worker, requests, tokens)
        yield
