"""One window of audio to tokens, as calls that recordings share."""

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
from omnibus_services.media.vad import RATE
from omnibus_services.runtime.jobs import Batched, Call
from omnibus_services.transcriber.whisper.network import Network
from omnibus_services.transcriber.whisper.vocabulary import Vocabulary
from omnibus_services.transcriber.whisper.words import token_starts


@dataclass
class Hypothesis:
    """One attempt at a window's text."""

    slot: int
    opening: list[int]
    timed: bool
    sampling: SamplingParams
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    finished: bool = False  # by the model, and not by the end of its context

    @property
    def mean_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)


class WindowDecoder:
    def __init__(self, model: Any, extractor: Any, placement: Placement, slots: int) -> None:
        self.vocabulary = Vocabulary(model.generation_config, model.config.vocab_size, placement.device)
        self.alignment_heads: list[list[int]] = (
            getattr(model.generation_config, "alignment_heads", None) or []
        )
        self._extractor = extractor
        self._device = placement.device
        self._network = Network(model, placement, slots)
        self._sampler = Sampler(placement, slots, model.config.vocab_size)
        padding = ([[0]], [self.vocabulary.rule([], timed=False)], [SamplingParams().as_row(0)])
        self._decode_runner = DecodeRunner(
            self._step, self._network.cache, placement, list(map(torch.tensor, padding))
        )
        self._advance = Batched(self._decode_batch, max_batch=slots, stateless=True)

    @torch.inference_mode()
    def hear(self, slot: int, samples: Samples) -> tuple[str, float]:
        """Encodes a window into its slot. Gives its likeliest language, and the chance of no speech."""
        features = self._extractor(samples, sampling_rate=RATE, return_tensors="pt", device=str(self._device))
        self._network.hear(features.input_features, slot)
        chances = (
            self._network.head(self._read(slot, [self.vocabulary.start]))[0, 0]
            .float()
            .softmax(-1)
            .cpu()
            .numpy()
        )
        languages = self.vocabulary.languages
        language = max(languages, key=lambda code: chances[languages[code]], default="en")
        return language, float(chances[self.vocabulary.no_speech])

    def write(self, draft: Hypothesis) -> Generator[Call, Any, Hypothesis]:
        yield Call(partial(self._read, draft.slot), draft.opening)
        while not draft.finished and len(draft.opening) + len(draft.tokens) < self._network.cache.context:
            token, logprob = yield Call(self._advance, draft)
            draft.logprob += logprob
            if token == self.vocabulary.end:
                draft.finished = True
            else:
                draft.tokens.append(int(token))
        return draft

    @torch.inference_mode()
    def align(self, slot: int, opening: list[int], frames: int, tokens: list[int]) -> list[int]:
        """The frame at which each token begins, and that at which the last one ends."""
        scores = []

        def spy(layer: int, queries: Tensor) -> None:
            for head in (head for at, head in self.alignment_heads if at == layer):
                keys = self._network.heard[layer, slot, 0, head, :frames]
                scores.append(queries[0, len(opening) - 1 :, head] @ keys.T / keys.shape[-1] ** 0.5)

        self._read(slot, [*opening, *tokens], spy)
        return token_starts(torch.stack(scores))

    @torch.inference_mode()
    def _read(self, slot: int, tokens: Sequence[int], spy: Any = None) -> Tensor:
        attention = EagerAttention(self._network.cache, [slot], [0], len(tokens))
        return self._network(torch.tensor([tokens], device=self._device), attention, spy)

    def _decode_batch(self, drafts: list[Hypothesis]) -> list[list[float]]:
        return self._decode_runner(
            [draft.slot for draft in drafts],
            [len(draft.opening) + len(draft.tokens) - 1 for draft in drafts],
            torch.tensor([(draft.tokens or draft.opening)[-1:] for draft in drafts]),
            torch.tensor([self.vocabulary.rule(draft.tokens, draft.timed) for draft in drafts]),
            torch.tensor([draft.sampling.as_row(len(draft.tokens)) for draft in drafts]),
        ).tolist()

    def _step(self, attention: CachedAttention, tokens: Tensor, rules: Tensor, settings: Tensor) -> Tensor:
        logprobs = self.vocabulary.allowed(self._network.head(self._network(tokens, attention)[:, 0]), rules)
        chosen = self._sampler(logprobs, attention.slots, settings)[:, None]
        return torch.cat([chosen, logprobs.gather(1, chosen)], 1)
