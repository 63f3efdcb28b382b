"""Decodes one window of audio to tokens, in steps that concurrent requests share as a batch."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.engine.kvcache.attention import CachedAttention, EagerAttention
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.model_runner import DecodeRunner
from omnibus_services.engine.sampling import Sampler, SamplingParams
from omnibus_services.media.vad import SAMPLE_RATE
from omnibus_services.runtime.jobs import Batched, Call
from omnibus_services.transcriber.whisper.network import QueryHook, WhisperNetwork
from omnibus_services.transcriber.whisper.vocabulary import WhisperVocabulary
from omnibus_services.transcriber.whisper.words import token_starts


@dataclass
class Hypothesis:
    """Holds one attempt at decoding a window."""

    slot: int
    prompt: list[int]
    with_timestamps: bool
    sampling: SamplingParams
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    finished: bool = False  # The model ended the text before its context was full.

    @property
    def mean_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)


class WindowDecoder:
    def __init__(self, model: Any, extractor: Any, placement: Placement, slots: int) -> None:
        self.vocabulary = WhisperVocabulary(
            model.generation_config, model.config.vocab_size, placement.device
        )
        self.alignment_heads: list[list[int]] = (
            getattr(model.generation_config, "alignment_heads", None) or []
        )
        self.num_slots = slots
        self._extractor = extractor
        self._device = placement.device
        self._network = WhisperNetwork(model, placement, slots)
        self._sampler = Sampler(placement, slots, model.config.vocab_size)
        padding = (
            [[0]],
            [self.vocabulary.token_rule([], with_timestamps=False)],
            [SamplingParams().as_row(0)],
        )
        self._decode_runner = DecodeRunner(
            self._decode_step, self._network.cache, placement, list(map(torch.tensor, padding))
        )
        self._decode_token = Batched(self._decode_batch, max_batch=slots, stateless=True)

    @torch.inference_mode()
    def encode(self, slot: int, samples: Samples) -> tuple[str, float]:
        """Encode a window into a slot, and return its likeliest language and its no-speech probability."""
        features = self._extractor(
            samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=str(self._device)
        )
        self._network.encode(features.input_features, slot)
        logits = self._network.head(self._prefill(slot, [self.vocabulary.sot]))[0, 0]
        probs = logits.float().softmax(-1).cpu().numpy()
        languages = self.vocabulary.languages
        language = max(languages, key=lambda code: probs[languages[code]], default="en")
        return language, float(probs[self.vocabulary.no_speech])

    def decode(self, hypothesis: Hypothesis) -> Generator[Call, Any, Hypothesis]:
        yield Call(partial(self._prefill, hypothesis.slot), hypothesis.prompt)
        while (
            not hypothesis.finished
            and len(hypothesis.prompt) + len(hypothesis.tokens) < self._network.cache.context
        ):
            token, logprob = yield Call(self._decode_token, hypothesis)
            hypothesis.logprob += logprob
            if token == self.vocabulary.eot:
                hypothesis.finished = True
            else:
                hypothesis.tokens.append(int(token))
        return hypothesis

    @torch.inference_mode()
    def align(self, slot: int, prompt: list[int], frames: int, tokens: list[int]) -> list[int]:
        """Return the frame at which each token begins, followed by the frame at which the last one ends."""
        scores = []

        def collect_scores(layer: int, queries: Tensor) -> None:
            for head in (head for head_layer, head in self.alignment_heads if head_layer == layer):
                keys = self._network.cross_kv[layer, slot, 0, head, :frames]
                scores.append(queries[0, len(prompt) - 1 :, head] @ keys.T / keys.shape[-1] ** 0.5)

        self._prefill(slot, [*prompt, *tokens], collect_scores)
        return token_starts(torch.stack(scores))

    @torch.inference_mode()
    def _prefill(self, slot: int, tokens: Sequence[int], query_hook: QueryHook | None = None) -> Tensor:
        attention = EagerAttention(self._network.cache, [slot], [0], len(tokens))
        return self._network(torch.tensor([tokens], device=self._device), attention, query_hook)

    def _decode_batch(self, hypotheses: list[Hypothesis]) -> list[list[float]]:
        return self._decode_runner(
            [hypothesis.slot for hypothesis in hypotheses],
            [len(hypothesis.prompt) + len(hypothesis.tokens) - 1 for hypothesis in hypotheses],
            torch.tensor([(hypothesis.tokens or hypothesis.prompt)[-1:] for hypothesis in hypotheses]),
            torch.tensor(
                [
                    self.vocabulary.token_rule(hypothesis.tokens, hypothesis.with_timestamps)
                    for hypothesis in hypotheses
                ]
            ),
            torch.tensor([hypothesis.sampling.as_row(len(hypothesis.tokens)) for hypothesis in hypotheses]),
        ).tolist()

    def _decode_step(
        self, attention: CachedAttention, tokens: Tensor, rules: Tensor, sampling_rows: Tensor
    ) -> Tensor:
        logprobs = self.vocabulary.masked_logprobs(
            self._network.head(self._network(tokens, attention)[:, 0]), rules
        )
        chosen = self._sampler(logprobs, attention.slots, sampling_rows)[:, None]
        return torch.cat([chosen, logprobs.gather(1, chosen)], 1)
