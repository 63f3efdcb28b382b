"""Whisper's control tokens, and which tokens may come next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from omnibus.errors import SetupError

TICK_SECONDS = 0.02  # of a time token, and of a frame of the encoder
_LATEST_START = 50  # in ticks


class Vocabulary:
    def __init__(self, generation: Any, size: int, device: torch.device) -> None:
        if not hasattr(generation, "no_timestamps_token_id"):
            raise SetupError(
                "The checkpoint's generation_config.json is too old. Copy that of its base model."
            )
        self.start: int = generation.decoder_start_token_id
        self.end: int = int(torch.tensor(generation.eos_token_id).flatten()[0])
        self.untimed: int = generation.no_timestamps_token_id
        self.no_speech = self.untimed - 1
        self.context = self.untimed - 2
        self.time_zero = self.untimed + 1
        multilingual = getattr(generation, "is_multilingual", True)
        self.languages: dict[str, int] = (
            {name.strip("<|>"): token for name, token in generation.lang_to_id.items()}
            if multilingual
            else {}
        )
        self._tasks = generation.task_to_id if multilingual else {}
        self._size = size
        self._tokens = torch.arange(size, device=device)
        self._never = (self._tokens > self.end) & (self._tokens < self.time_zero)
        self._never[list(generation.suppress_tokens or ())] = True
        self._not_first = torch.isin(self._tokens, self._tokens[list(generation.begin_suppress_tokens or ())])

    def opening(self, context: Sequence[int], language: str, task: str, timed: bool) -> list[int]:
        asked = [self.languages[language], self._tasks[task]] if self.languages else []
        return [
            *([self.context, *context] if context else []),
            self.start,
            *asked,
            *([] if timed else [self.untimed]),
        ]

    def rule(self, written: Sequence[int], timed: bool) -> list[int]:
        """For `allowed`: whether this is the first token, the lowest other token, and the range of times."""
        if not timed:
            return [not written, 0, 0, 0]
        if not written:
            return [True, self.time_zero, self.time_zero, self.time_zero + _LATEST_START + 1]
        latest = max(written)
        if written[-1] < self.time_zero:  # within a segment, which ends later than it began
            return [False, 0, latest + 1, self._size]
        if len(written) == 1 or written[-2] >= self.time_zero:  # one has just begun
            return [False, 0, 0, 0]
        return [False, self.end, latest, self._size]

    def allowed(self, logits: Tensor, rules: Tensor) -> Tensor:
        """Log-probabilities over the tokens that each row's rule allows."""
        first, lowest, earliest, latest = rules[..., None].unbind(1)
        tokens = self._tokens
        fits = torch.where(
            tokens < self.time_zero, tokens >= lowest, (tokens >= earliest) & (tokens < latest)
        )
        logits = logits.float().masked_fill(~fits | self._never | (self._not_first & (first > 0)), -torch.inf)
        # A time's chance is spread over its neighbours, so they count together against each word.
        words, times = logits[:, : self.time_zero], logits[:, self.time_zero :]
        words.masked_fill_(times.logsumexp(-1, keepdim=True) > words.amax(-1, keepdim=True), -torch.inf)
        return logits.log_softmax(-1)
