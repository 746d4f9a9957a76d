"""A step's results, which are read only once the next step is on its way to the device."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)

from torch_torus.vllm.requests import Request
from torch_torus.vllm.sampler import Sampled, Scores


def _table(scores: Sequence[Scores | None]) -> LogprobsLists:
    width = max(len(each.tokens) for each in scores if each)
    tokens = np.zeros((len(scores), width), np.int32)
    logprobs = np.full(tokens.shape, -np.inf, np.float32)
    ranks = np.zeros(len(scores), np.int32)
    for row, each in enumerate(scores):
        if each:
            tokens[row, : len(each.tokens)], logprobs[row, : len(each.tokens)], ranks[row] = each
    return LogprobsLists(tokens, logprobs, ranks)


class Output(AsyncModelRunnerOutput):
    def __init__(self, scheduled: list[Request], sampled: list[Sampled]) -> None:
        self._scheduled, self._sampled = scheduled, sampled
        self._output: ModelRunnerOutput | None = None
        self._lock = threading.Lock()  # With several ranks, vLLM asks from a thread of its own.

    def get_output(self) -> ModelRunnerOutput:
        with self._lock:
            self._output = self._output or self._read()
            return self._output

    def get_kv_connector_output(self) -> None:
        """There is no connector."""

    def _read(self) -> ModelRunnerOutput:
        tokens: dict[Request, list[int]] = {}
        scores: dict[Request, Scores] = {}
        for requests, chosen, read_scores in self._sampled:
            scores.update(zip(requests, read_scores(), strict=False))
            for request, token in zip(requests, chosen.tolist(), strict=False):
                request.tokens[-1] = token
                tokens[request] = [token]
        output = ModelRunnerOutput(
            req_ids=[each.id for each in self._scheduled],
            sampled_token_ids=[tokens.get(each, []) for each in self._scheduled],
            logprobs=_table([scores.get(each) for each in self._scheduled]) if scores else None,
        )
        for request in tokens:
            if request.prompt_scores:
                table = map(torch.from_numpy, _table(request.prompt_scores)[:3])
                output.prompt_logprobs_dict[request.id] = LogprobsTensors(*table)
                request.prompt_scores = []
        self._sampled = []
        return output
