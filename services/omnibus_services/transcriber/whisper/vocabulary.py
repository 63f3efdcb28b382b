"""Defines Whisper's special tokens, and the rules for which tokens may come next."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnibus_services.transcriber.whisper.config import GenerationConfig

_MAX_INITIAL_TIMESTAMP = 50  # frames of 20 ms


class WhisperVocabulary:
    def __init__(self, generation_config: GenerationConfig, vocab_size: int, device: torch.device) -> None:
        # The names are those of OpenAI's tokenizer: sot and eot are the start and end of a transcript.
        self.sot: int = generation_config.decoder_start_token_id
        self.eot: int = int(torch.tensor(generation_config.eos_token_id).flatten()[0])
        self.no_timestamps: int = generation_config.no_timestamps_token_id
        self.no_speech = self.no_timestamps - 1
        self.sot_prev = self.no_timestamps - 2
        self.timestamp_begin = self.no_timestamps + 1
        multilingual = generation_config.is_multilingual
        self.languages: dict[str, int] = (
            {name.strip("<|>"): token for name, token in generation_config.lang_to_id.items()}
            if multilingual
            else {}
        )
        self._tasks = generation_config.task_to_id if multilingual else {}
        self._vocab_size = vocab_size
        self._token_ids = torch.arange(vocab_size, device=device)
        self._suppressed = (self._token_ids > self.eot) & (self._token_ids < self.timestamp_begin)
        self._suppressed[list(generation_config.suppress_tokens or ())] = True
        self._suppressed_at_begin = torch.isin(
            self._token_ids, self._token_ids[list(generation_config.begin_suppress_tokens or ())]
        )

    def build_prompt(
        self, previous_tokens: Sequence[int], language: str, task: str, with_timestamps: bool
    ) -> list[int]:
        language_and_task = [self.languages[language], self._tasks[task]] if self.languages else []
        return [
            *([self.sot_prev, *previous_tokens] if previous_tokens else []),
            self.sot,
            *language_and_task,
            *([] if with_timestamps else [self.no_timestamps]),
        ]

    def masked_logprobs(
        self, logits: Tensor, recent: Tensor, largest: Tensor, with_timestamps: Tensor
    ) -> Tensor:
        """Return log-probabilities over the tokens that may come next.

        `recent` has each row's last two tokens, or -1 before the first. `largest` is the largest so far.
        """
        begin, tokens = self.timestamp_begin, self._token_ids
        before, last = recent[..., None].unbind(1)
        largest, with_timestamps = largest[:, None], with_timestamps[:, None]
        is_first = last < 0
        has_begun = (last >= begin) & ((before < 0) | (before >= begin))  # Text follows a segment's start.
        has_ended = (last >= begin) & ~has_begun  # The next segment's start or the end follows.
        lowest = (is_first * begin + has_ended * self.eot) * with_timestamps
        earliest = largest + ~has_ended  # A segment must end later than it began.
        latest = torch.where(is_first, begin + _MAX_INITIAL_TIMESTAMP + 1, self._vocab_size)
        latest = latest * (with_timestamps & ~has_begun)
        allowed = torch.where(
            tokens < self.timestamp_begin, tokens >= lowest, (tokens >= earliest) & (tokens < latest)
        )
        logits = logits.float().masked_fill(
            ~allowed | self._suppressed | (self._suppressed_at_begin & is_first), -torch.inf
        )
        # A timestamp's probability is spread over its neighbours, so their sum competes with each text token.
        text_logits, timestamp_logits = logits[:, : self.timestamp_begin], logits[:, self.timestamp_begin :]
        text_logits.masked_fill_(
            timestamp_logits.logsumexp(-1, keepdim=True) > text_logits.amax(-1, keepdim=True), -torch.inf
        )
        return logits.log_softmax(-1)
