"""Sampling on the device. Each stage is a program whose options are data, and is skipped when no
request needs it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

from torch_torus import tpu
from torch_torus.tpu import ops
from torch_torus.vllm.batches import Integers, chunks
from torch_torus.vllm.requests import Edit, Request

_EDITS_FOR_A_ROW = 256
_GREEDY_BELOW = 1e-5


def upload(array: npt.NDArray[Any]) -> Tensor:
    return torch.from_numpy(array).to("tpu")


class Scores(NamedTuple):
    """Of one position. The token that was chosen comes first."""

    tokens: Integers
    logprobs: npt.NDArray[np.float32]
    rank: int


class Sampled(NamedTuple):
    requests: Sequence[Request]
    tokens: Tensor
    read_scores: Callable[[], list[Scores]]


def _edit(logits: Tensor, places: Tensor, changes: Tensor) -> list[Tensor]:
    (rows, tokens), (factor, shift) = places, changes
    old = logits[rows, tokens]
    return [
        logits.index_put((rows, tokens), torch.where(old > 0, old / factor, old * factor) + shift)
    ]


def _mask(logits: Tensor, words: Tensor) -> list[Tensor]:
    bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device="tpu") & 1
    return [logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)]


def _likeliest(logits: Tensor) -> list[Tensor]:
    return [logits.argmax(1).int()]


def _draw(logits: Tensor, options: Tensor) -> list[Tensor]:
    temperature, min_p, top_k, top_p, uniform = options
    is_greedy = temperature < _GREEDY_BELOW
    logits = logits / torch.where(is_greedy, 1, temperature)[:, None]
    largest, likeliest = logits.max(1)
    logits = logits.masked_fill(logits < (largest + min_p.log())[:, None], -math.inf)
    logits = ops.top_k_top_p(logits, top_k.int(), top_p)
    weights = (logits - largest[:, None]).exp()
    totals = weights.cumsum(1)
    # Rounding can make the totals rise at a token with no weight, or never pass the draw.
    is_past = (totals > (uniform * totals[:, -1])[:, None]) & (weights > 0)
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device="tpu")
    first = torch.where(is_past, tokens, logits.shape[1]).amin(1)
    return [torch.where(is_greedy | (first == logits.shape[1]), likeliest.int(), first), logits]


class Sampler:
    def __init__(self, model_config: Any) -> None:
        self._vocabulary: int = model_config.get_vocab_size()
        most = model_config.max_logprobs
        self._most_logprobs = self._vocabulary if most == -1 else min(most, self._vocabulary)
        self._mode: str = model_config.logprobs_mode
        self._never = set(model_config.masked_token_ids or ())
        self._edit, self._mask = tpu.graphed(_edit), tpu.graphed(_mask)
        self._likeliest, self._draw = tpu.graphed(_likeliest), tpu.graphed(_draw)
        self._score = tpu.graphed(self._score_on_device)

    def warm_up(self, raw: Tensor) -> Iterator[Tensor]:
        """Yields tokens. A program can depend on what made its operands, so each stage is fed by
        each that can come before it."""
        rows = len(raw)
        edited = self._edited(self._edited(raw, [[Edit(0, 1, 0)]]), [[Edit(0, 1, 0)]])
        masked = [self._mask(each, upload(self._all_allowed(rows)))[0] for each in (raw, edited)]
        for logits in raw, edited, masked[0]:
            drawn, truncated = self._draw(logits, upload(self._options(rows, [])))
            for chosen, scored in (drawn, truncated), (self._likeliest(logits)[0], logits):
                self.score(scored if self._mode.startswith("processed") else raw, chosen, [], [])
                yield chosen
        self.score(raw, upload(np.zeros(rows, np.int32)), [], [])

    def sample(
        self, raw: Tensor, requests: Sequence[Request], grammars: dict[str, Integers]
    ) -> Sampled:
        """`raw` has a row for each request, and then padding."""
        logits = self._edited(raw, [request.biases() for request in requests])
        logits = self._edited(logits, [request.penalties() for request in requests])
        logits = self._edited(logits, [self._bans(request) for request in requests])
        if any(each.id in grammars or each.options.allowed_token_ids for each in requests):
            (logits,) = self._mask(logits, upload(self._allowed(len(raw), requests, grammars)))
        if all(request.options.temperature < _GREEDY_BELOW for request in requests):
            (chosen,) = self._likeliest(logits)
        else:
            chosen, logits = self._draw(logits, upload(self._options(len(raw), requests)))

        counts = [request.options.num_logprobs for request in requests]
        if all(count is None for count in counts):
            return Sampled(requests, chosen, list)
        named = [request.options.logprob_token_ids for request in requests]
        scored = logits if self._mode.startswith("processed") else raw
        return Sampled(requests, chosen, self.score(scored, chosen, counts, named))

    def score(
        self, logits: Tensor, chosen: Tensor, counts: list[Any], named: list[list[int] | None]
    ) -> Callable[[], list[Scores]]:
        """For each row its `chosen` token, and those `named`, or else so many of the likeliest."""
        wanted = np.zeros((len(logits), MAX_LOGPROB_TOKEN_IDS), np.int32)
        columns = []
        for row, (count, tokens) in enumerate(zip(counts, named, strict=True)):
            wanted[row, : len(tokens or ())] = tokens or ()
            likeliest = range(1 + wanted.shape[1], 1 + wanted.shape[1] + self._most_logprobs)
            others = likeliest if count == -1 else likeliest[: count or 0]
            columns.append([0, *(range(1, 1 + len(tokens)) if tokens else others)])
        results = self._score(logits, chosen, upload(wanted))

        def read() -> list[Scores]:
            tokens, values, ranks = (each.cpu().numpy() for each in results)
            return [
                Scores(tokens[row, at], values[row, at], ranks[row])
                for row, at in enumerate(columns)
            ]

        return read

    def _score_on_device(self, logits: Tensor, chosen: Tensor, wanted: Tensor) -> list[Tensor]:
        scores = logits if self._mode.endswith("logits") else logits.log_softmax(1)
        likeliest = logits.topk(self._most_logprobs).indices.int()
        tokens = torch.cat([chosen[:, None], wanted, likeliest], 1)
        ranks = (logits >= logits.gather(1, chosen[:, None])).sum(1, dtype=torch.int32)
        return [tokens, scores.gather(1, tokens), ranks]

    def _bans(self, request: Request) -> list[Edit]:
        return [Edit(token, 1, -math.inf) for token in request.banned() | self._never]

    def _edited(self, logits: Tensor, by_row: Sequence[Iterable[Edit]]) -> Tensor:
        edits = [
            (row, *edit)
            for row, each in enumerate(by_row)
            for edit in each
            if 0 <= edit.token < self._vocabulary
        ]
        room = _EDITS_FOR_A_ROW * len(logits)
        for chunk in chunks(edits, room):
            # To write one of them again changes nothing.
            table = np.pad(np.array(chunk), [(0, room - len(chunk)), (0, 0)], "edge").T
            places, changes = table[:2].astype(np.int32, "C"), table[2:].astype(np.float32, "C")
            (logits,) = self._edit(logits, upload(places), upload(changes))
        return logits

    def _all_allowed(self, rows: int) -> Integers:
        return np.full((rows, -(-self._vocabulary // 32)), -1, np.int32)

    def _allowed(
        self, rows: int, requests: Sequence[Request], grammars: dict[str, Integers]
    ) -> Integers:
        words = self._all_allowed(rows)
        for row, request in enumerate(requests):
            if (grammar := grammars.get(request.id)) is not None:
                words[row] = grammar[: words.shape[1]]  # A tokenizer may have more tokens.
            if tokens := request.options.allowed_token_ids:
                is_allowed = np.isin(np.arange(32 * words.shape[1]), tokens)
                words[row] &= np.packbits(is_allowed, bitorder="little").view(np.int32)
        return words

    def _options(self, rows: int, requests: Sequence[Request]) -> npt.NDArray[np.float32]:
        options = np.zeros((5, rows), np.float32)
        options[3] = 1
        for row, request in enumerate(requests):
            of = request.options
            top_k = of.top_k if 0 < of.top_k < self._vocabulary else 0
            options[:, row] = of.temperature, of.min_p, top_k, of.top_p, request.draw()
        return options
