"""What the runner keeps of a request, and what its options mean for the next token."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple


class Edit(NamedTuple):
    """A logit is moved towards minus infinity by `factor`, and then has `shift` added."""

    token: int
    factor: float
    shift: float


class Request:
    def __init__(self, new: Any, seeds: random.Random) -> None:
        self.id: str = new.req_id
        self.options = new.sampling_params
        self.adapter = new.lora_request
        self.prompt_length: int = new.prompt_len
        self.tokens: list[int] = list(new.prefill_token_ids)
        """Until the last has been read, it is the complement of its row on the device."""
        self.blocks: list[int] = list(new.block_ids[0])
        self.computed: int = new.num_computed_tokens
        self.prompt_scores: list[Any] = []
        self.is_seeded = self.options.seed is not None
        # As text, since Random takes an integer without its sign.
        self._draws = random.Random(str(self.options.seed) if self.is_seeded else seeds.random())
        for _ in range(self.output_length):  # It was preempted.
            self.draw()

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def draw(self) -> float:
        """One for each token."""
        return self._draws.random()

    def positions_to_score(self) -> range:
        """Those whose logits give the prompt's logprobs."""
        if self.options.prompt_logprobs is None or self.output_length:
            return range(0)
        return range(self.options.prompt_logprob_start or 0, self.prompt_length - 1)

    def biases(self) -> Iterator[Edit]:
        for token, bias in (self.options.logit_bias or {}).items():
            yield Edit(token, 1, bias)

    def penalties(self) -> Iterator[Edit]:
        """Repetition counts the prompt too, and the other two only the output."""
        repetition = self.options.repetition_penalty
        presence, frequency = self.options.presence_penalty, self.options.frequency_penalty
        if repetition == 1 and presence == frequency == 0:
            return
        counts = Counter(self.tokens[self.prompt_length :])
        for token in counts if repetition == 1 else set(self.tokens):
            count = counts[token]
            yield Edit(token, repetition, -presence * bool(count) - frequency * count)

    def banned(self) -> set[int]:
        is_too_short = self.output_length < self.options.min_tokens
        banned = set(self.options.all_stop_token_ids if is_too_short else ())
        for *start, last in self.options.bad_words_token_ids or ():
            at = len(self.tokens) - len(start)
            if at >= self.prompt_length and self.tokens[at:] == start:
                banned.add(last)
        return banned
