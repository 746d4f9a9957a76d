"""Runs the steps that vLLM's scheduler asks for."""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from torch_torus import tpu
from torch_torus.vllm import batches
from torch_torus.vllm.attention import Places
from torch_torus.vllm.batches import Batch, Sizes, Span, chunks
from torch_torus.vllm.lora import Adapters
from torch_torus.vllm.outputs import Output
from torch_torus.vllm.requests import Request
from torch_torus.vllm.sampler import Sampler, upload

_Graphed = Callable[..., list[Tensor]]


def _tensors_in(module: nn.Module, with_layers: bool) -> Iterator[Tensor]:
    """Each is looked at in every call, so this leaves out what is never read."""
    if isinstance(module, AttentionLayerBase):
        yield module.kv_cache
    elif with_layers or not isinstance(module, nn.ModuleList):
        own = *module.parameters(False), *module.buffers(False), *vars(module).values()
        yield from (each for each in own if isinstance(each, Tensor) and each.device.type == "tpu")
        for child in module.children():
            yield from _tensors_in(child, with_layers)


class Runner:
    def __init__(
        self, config: Any, model: Any, adapters: Adapters, sizes: Sizes, pools: list[Tensor]
    ) -> None:
        self._config, self._model, self._adapters, self._sizes = config, model, adapters, sizes
        self._pools = pools
        self._block_size: int = pools[0].shape[1]
        self._table_width = -(-config.model_config.max_model_len // self._block_size)
        self._sampler = Sampler(config.model_config)
        self._seeds = random.Random(config.model_config.seed)  # The same on every rank.
        self._requests: dict[str, Request] = {}
        self._scheduled: list[Request] = []
        self._rows_to_sample: dict[Request, int] = {}
        self._last_output = Output([], [])
        self.batches_in_python = 0

        # Hidden states wait here for the sampler, and its tokens for the next step, so that no
        # program depends on two sizes. There is a row for each token of a batch, and then one for
        # each request that is sampled.
        rows, settings = sizes.tokens[-1] + sizes.sequences, config.model_config
        self._states = torch.zeros(rows, settings.get_hidden_size(), dtype=settings.dtype).to("tpu")
        self._tokens = upload(np.zeros(rows, np.int32))

        self._forward = self._graphed(self._forward_on_device, with_layers=True)
        # One program takes longer to compile, and a lone client gains the most from it.
        self._smallest = self._graphed(self._forward_on_device, with_layers=True, whole=True)
        self._head = self._graphed(self._head_on_device, with_layers=False)
        self._keep = tpu.graphed(self._keep_on_device, [self._tokens])
        self._copy_block = tpu.graphed(self._copy_block_on_device, pools)

    def warm_up_steps(self) -> Iterator[tuple[str, Callable[[], object]]]:
        """Between them, these use every program. The first also fills the pool."""
        yield "the cache", lambda: self._copy_block(upload(np.zeros(2, np.int32)))
        for room in self._sizes.tokens:
            yield f"a batch of {room}", functools.partial(self._run, Batch([], room))
        for room in self._sizes.rows:
            yield f"sampling {room}", functools.partial(self._warm_up_sampler, room)

    def start_step(self, step: Any) -> None:
        self._follow(step)
        counts = step.num_scheduled_tokens
        self._scheduled = [self._requests[name] for name in counts]
        self._adapters.activate({each.adapter for each in self._scheduled if each.adapter})
        spans = [
            Span(each, range(each.computed, each.computed + counts[each.id]))
            for each in self._scheduled
        ]
        ending = (request for request, positions in spans if positions.stop == len(request.tokens))
        self._rows_to_sample = {
            each: row for row, each in enumerate(ending, self._sizes.tokens[-1])
        }
        for batch in batches.split(spans, self._sizes):
            self._run(batch)
            self._score_prompts(batch)

    def finish_step(self, grammar: Any) -> Output:
        self._last_output.get_output()  # Penalties need its tokens, and the device has work now.
        grammars = {}
        if grammar is not None:
            names = grammar.structured_output_request_ids
            grammars = dict(zip(names, grammar.grammar_bitmask, strict=False))
        sampled = []
        for is_seeded in False, True:
            alike = [
                each for each in self._rows_to_sample.items() if each[0].is_seeded == is_seeded
            ]
            for chunk, table in self._tables(alike, is_seeded):
                requests = [request for request, _ in chunk]
                sampled.append(self._sampler.sample(self._head(table)[0], requests, grammars))
                self._keep(table, sampled[-1].tokens)
                for request, row in chunk:
                    request.tokens.append(~row)
        self._last_output = Output(self._scheduled, sampled)
        return self._last_output

    def _follow(self, step: Any) -> None:
        """New blocks need no zeroing, since attention masks what has not been written."""
        for name in *step.finished_req_ids, *(step.preempted_req_ids or ()):
            self._requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            self._requests[new.req_id] = Request(new, self._seeds)
        old = step.scheduled_cached_reqs
        for name, computed, blocks in zip(
            old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True
        ):
            self._requests[name].computed = computed
            self._requests[name].blocks += blocks[0] if blocks else []
        for source_and_target in step.kv_cache_block_copies or ():
            self._copy_block(upload(np.array(source_and_target, np.int32)))

    def _run(self, batch: Batch) -> None:
        tokens, sequences = batches.pack(batch, self._sizes, self._block_size, self._table_width)
        rows, slots = np.arange(batch.room), np.full(batch.room, -1)
        for start, (request, positions) in zip(sequences[:, 0], batch.spans, strict=False):
            slots[start : start + len(positions)] = self._adapters.slot_of(request.adapter)
            if positions.stop == len(request.tokens):
                rows[start + len(positions) - 1] = self._rows_to_sample[request]
        forward = self._smallest if batch.room == self._sizes.tokens[0] else self._forward
        forward(upload(np.vstack([tokens, rows, slots], dtype=np.int32)), upload(sequences))

    def _score_prompts(self, batch: Batch) -> None:
        tokens = ((request, at) for request, positions in batch.spans for at in positions)
        wanted = [
            (request, row, request.tokens[position + 1])
            for row, (request, position) in enumerate(tokens)
            if position in request.positions_to_score()
        ]
        for chunk, table in self._tables(wanted, batch.is_seeded):
            requests, _, following = zip(*chunk, strict=True)
            chosen = upload(np.resize(np.array(following, np.int32), table.shape[1]))
            counts = [request.options.prompt_logprobs for request in requests]
            read = self._sampler.score(self._head(table)[0], chosen, counts, [None] * len(chunk))
            for request, scores in zip(requests, read(), strict=True):
                request.prompt_scores.append(scores)

    def _tables(self, items: Sequence[Any], is_seeded: bool) -> Iterator[tuple[Any, Tensor]]:
        """The sampler's batches, of items that start with a request and a row of the states."""
        for chunk in chunks(items, self._sizes.seeded if is_seeded else self._sizes.rows[-1]):
            room = self._sizes.room(self._sizes.rows, len(chunk), is_seeded)
            table = np.zeros((2, room), np.int32)
            for index, (request, row, *_) in enumerate(chunk):
                table[:, index] = row, self._adapters.slot_of(request.adapter)
            yield chunk, upload(table)

    def _warm_up_sampler(self, room: int) -> None:
        table = upload(np.zeros((2, room), np.int32))
        for tokens in self._sampler.warm_up(self._head(table)[0]):
            self._keep(table, tokens)

    def _graphed(self, function: _Graphed, with_layers: bool, whole: bool = False) -> _Graphed:
        weights = dict.fromkeys(_tensors_in(self._model, with_layers))
        state = [self._states, self._tokens, *weights, *self._adapters.tensors]
        # A compiled helper of vLLM's would keep the call around it from being recorded.
        uncompiled = torch.compiler.set_stance("force_eager")(function)
        graphed = tpu.graphed(uncompiled, state, whole=whole)
        is_sharded = self._config.parallel_config.tensor_parallel_size > 1
        return tpu.distributed.spmd_safe(graphed) if is_sharded else graphed

    def _forward_on_device(self, tokens: Tensor, sequences: Tensor) -> list[Tensor]:
        self.batches_in_python += 1
        ids, positions, blocks, rows, slots = (each.clone() for each in tokens)
        ids = torch.where(ids < 0, self._tokens[(~ids).clamp(min=0)], ids)
        tables = sequences[:-1, 2:], sequences[:-1, 1], sequences[:, 0]
        places = Places(blocks, positions % self._block_size, *(each.clone() for each in tables))
        with set_forward_context(places, self._config), self._adapters.chosen(slots):
            self._states[rows] = self._model(input_ids=ids, positions=positions)
        return []

    def _head_on_device(self, table: Tensor) -> list[Tensor]:
        rows, slots = table
        with self._adapters.chosen(slots):
            logits = self._model.compute_logits(self._states[rows])
        return [logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)]

    def _keep_on_device(self, table: Tensor, tokens: Tensor) -> list[Tensor]:
        self._tokens[table[0]] = tokens
        return []

    def _copy_block_on_device(self, blocks: Tensor) -> list[Tensor]:
        for pool in self._pools:
            pool[blocks[1:]] = pool[blocks[:1]]
        return []
