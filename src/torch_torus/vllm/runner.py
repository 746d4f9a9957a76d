"""Runs the steps that vLLM's scheduler asks for."""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from torch_torus import tpu
from torch_torus.vllm import batches
from torch_torus.vllm.attention import Places
from torch_torus.vllm.batches import Batch, Sizes, Span, chunks
from torch_torus.vllm.lora import Adapters
from torch_torus.vllm.requests import Request
from torch_torus.vllm.sampler import Sampler, Scores, upload


def _tensors_in(model: nn.Module) -> list[Tensor]:
    attributes = (each for module in model.modules() for each in vars(module).values())
    found = {id(each): each for each in (*model.parameters(), *model.buffers(), *attributes)}
    return [each for each in found.values() if isinstance(each, Tensor) and each.is_tpu]


def _table(scores: Sequence[Scores | None]) -> LogprobsLists:
    width = max(len(each.tokens) for each in scores if each)
    tokens = np.zeros((len(scores), width), np.int32)
    logprobs = np.full(tokens.shape, -np.inf, np.float32)
    ranks = np.zeros(len(scores), np.int32)
    for row, each in enumerate(scores):
        if each:
            tokens[row, : len(each.tokens)], logprobs[row, : len(each.tokens)], ranks[row] = each
    return LogprobsLists(tokens, logprobs, ranks)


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

        # Hidden states wait here for the sampler, which so has no need of a program for each size
        # of batch. Its rows: one for the tokens of a batch each, and then those to be sampled.
        self._states = torch.zeros(
            sizes.tokens[-1] + sizes.sequences,
            config.model_config.get_hidden_size(),
            dtype=config.model_config.dtype,
        ).to("tpu")
        state = [self._states, *_tensors_in(model), *adapters.tensors]
        self._forward = self._on_every_rank(tpu.graphed(self._forward_on_device, state))
        # One program takes longer to compile, and a lone client gains the most from it.
        self._smallest = self._on_every_rank(tpu.graphed(self._forward_on_device, state, whole=True))
        self._head = self._on_every_rank(tpu.graphed(self._head_on_device, state))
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
        self._rows_to_sample = {each: row for row, each in enumerate(ending, self._sizes.tokens[-1])}
        for batch in batches.split(spans, self._sizes):
            self._run(batch)
            self._score_prompts(batch)

    def finish_step(self, grammar: Any) -> ModelRunnerOutput:
        grammars = {}
        if grammar is not None:
            names = grammar.structured_output_request_ids
            grammars = dict(zip(names, grammar.grammar_bitmask, strict=False))
        sampled: dict[Request, list[int]] = {}
        scores: dict[str, Scores] = {}
        for is_seeded in False, True:
            alike = [each for each in self._rows_to_sample.items() if each[0].is_seeded == is_seeded]
            for chunk, logits in self._logits(alike, is_seeded):
                requests = [request for request, _ in chunk]
                tokens, their_scores = self._sampler.sample(logits, requests, grammars)
                scores |= their_scores
                for request, token in zip(requests, tokens, strict=True):
                    request.tokens.append(token)
                    sampled[request] = [token]

        output = ModelRunnerOutput(
            req_ids=[each.id for each in self._scheduled],
            sampled_token_ids=[sampled.get(each, []) for each in self._scheduled],
            logprobs=_table([scores.get(each.id) for each in self._scheduled]) if scores else None,
        )
        for request in sampled:
            if request.prompt_scores:
                table = map(torch.from_numpy, _table(request.prompt_scores)[:3])
                output.prompt_logprobs_dict[request.id] = LogprobsTensors(*table)
                request.prompt_scores = []
        return output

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
        for chunk, logits in self._logits(wanted, batch.is_seeded):
            requests, _, following = map(list, zip(*chunk, strict=True))
            counts = [request.options.prompt_logprobs for request in requests]
            scores = self._sampler.score(logits, following, counts, [None] * len(chunk))
            for request, each in zip(requests, scores, strict=True):
                request.prompt_scores.append(each)

    def _logits(self, items: Sequence[Any], is_seeded: bool) -> Iterator[tuple[Any, Tensor]]:
        """Each item starts with a request and a row of the hidden states."""
        for chunk in chunks(items, self._sizes.seeded if is_seeded else self._sizes.rows[-1]):
            table = np.zeros((2, self._sizes.room(self._sizes.rows, len(chunk), is_seeded)), np.int32)
            for index, (request, row, *_) in enumerate(chunk):
                table[:, index] = row, self._adapters.slot_of(request.adapter)
            yield chunk, self._head(upload(table))[0]

    def _warm_up_sampler(self, room: int) -> None:
        self._sampler.warm_up(self._head(upload(np.zeros((2, room), np.int32)))[0])

    def _on_every_rank(self, function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        is_sharded = self._config.parallel_config.tensor_parallel_size > 1
        return tpu.distributed.spmd_safe(function) if is_sharded else function

    def _forward_on_device(self, tokens: Tensor, sequences: Tensor) -> list[Tensor]:
        ids, positions, blocks, rows, slots = (each.clone() for each in tokens)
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

    def _copy_block_on_device(self, blocks: Tensor) -> list[Tensor]:
        for pool in self._pools:
            pool[blocks[1:]] = pool[blocks[:1]]
        return []
