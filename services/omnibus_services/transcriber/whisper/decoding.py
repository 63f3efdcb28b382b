"""Decodes one window of audio to tokens, in steps that concurrent requests share as a batch."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.sizing import size_kv_cache, whole_blocks
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.onnx_session import RunOptions
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.engine import Engine
from omnibus_services.engine.runner.model import NO_FRAME, AutoregressiveModel, StepOutput
from omnibus_services.engine.runner.sequence import SequenceInputs
from omnibus_services.engine.sampling import Sampler, SamplingParams
from omnibus_services.runtime.jobs import Call, Until
from omnibus_services.transcriber.whisper.config import GenerationConfig, ModelConfig
from omnibus_services.transcriber.whisper.dtw import token_starts
from omnibus_services.transcriber.whisper.encoder import Encoder
from omnibus_services.transcriber.whisper.network import WhisperNetwork
from omnibus_services.transcriber.whisper.quantized_encoder import QuantizedEncoder
from omnibus_services.transcriber.whisper.spectrogram import LogMelSpectrogram
from omnibus_services.transcriber.whisper.vocabulary import WhisperVocabulary
from omnibus_services.transcriber.window import WINDOW_FRAMES

_CPU_WARM_UP_FRAMES = 50


@dataclass
class Hypothesis:
    """Holds one attempt at decoding a window."""

    slot: int
    prompt: list[int]
    with_timestamps: bool
    sampling: SamplingParams
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    finished: bool = False  # The model ended the text before its limit of tokens.

    @property
    def mean_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)


class _DecoderModel(AutoregressiveModel):
    """A step outputs its token, that token's log-probability, and the largest token so far."""

    history_shape = (2, 3)

    def __init__(self, network: WhisperNetwork, vocabulary: WhisperVocabulary, placement: Placement) -> None:
        self._network, self._vocabulary = network, vocabulary
        self._sampler = Sampler(placement)
        self.cache_shape = network.shape
        self.prefill_padding = {"tokens": torch.tensor(0)}
        self.decode_padding = {
            "first_token": 0,
            "with_timestamps": False,
            "params": SamplingParams().as_row(),
            "uniform": np.float32(0),
        }

    def read(self, attention: CachedAttention, tokens: Tensor) -> Tensor:
        return self._network(tokens, attention)

    def step(
        self,
        attention: CachedAttention,
        history: Tensor,
        first_token: Tensor,
        with_timestamps: Tensor,
        params: Tensor,
        uniform: Tensor,
    ) -> StepOutput:
        recent, largest = history[:, :, 0].long(), history[:, -1, 2].long()
        tokens = torch.where(recent[:, -1] < 0, first_token, recent[:, -1])
        hidden = self._network(tokens[:, None], attention)[:, 0]
        logprobs = self._vocabulary.masked_logprobs(
            self._network.head(hidden), recent, largest, with_timestamps
        )
        chosen = self._sampler.sample(logprobs, params, uniform)[:, None]
        values = torch.cat([chosen, logprobs.gather(1, chosen), chosen.maximum(largest[:, None])], 1)
        return StepOutput(values, hidden, (chosen[:, 0] == self._vocabulary.eot) * NO_FRAME)


class WindowDecoder:
    def __init__(
        self, weights: Weights, config: ModelConfig, generation: GenerationConfig, slots: int
    ) -> None:
        placement = weights.placement
        self.vocabulary = WhisperVocabulary(generation, config.vocab_size, placement.device)
        self.alignment_heads = generation.alignment_heads or []
        self._log_mel = LogMelSpectrogram(config.num_mel_bins, placement.device)
        self._device = placement.device
        # Languages are detected in one more slot, so that a job keeps the window that it has encoded.
        self.job_slots = self.scratch_slot = slots
        slots += 1
        self._encoder = (QuantizedEncoder if placement.quantized else Encoder)(weights, config)
        self._network = WhisperNetwork(weights, config, slots)
        weights.check_all_taken()
        # The context is short, so every slot has room for all of it and no window waits for pages.
        context = config.max_target_positions
        size = size_kv_cache(placement, slots, context, tokens=slots * whole_blocks(context))
        self.engine = Engine(_DecoderModel(self._network, self.vocabulary, placement), placement, size)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """A GPU prepares for each shape. On a CPU, a whole window would only take time and memory."""
        frames = _CPU_WARM_UP_FRAMES if self._device.type == "cpu" else WINDOW_FRAMES
        self._first_logits(0, self._log_mel(np.zeros(0, np.float32), frames))

    @torch.inference_mode()
    def encode(
        self, slot: int, samples: Samples, options: RunOptions | None = None
    ) -> tuple[dict[str, float], float]:
        """Encode a window into a slot, and return the probabilities of each language and of no speech."""
        logits = self._first_logits(slot, self._spectrogram(samples), options)
        return self._languages(logits), float(logits.float().softmax(-1)[self.vocabulary.no_speech])

    @torch.inference_mode()
    def detect_languages(
        self, samples: Samples, spans: Sequence[tuple[int, int]], options: RunOptions | None = None
    ) -> list[dict[str, float]]:
        """Return the probability of each language in each span of a window.

        Each span is encoded alone, since the encoder hears a window as if it were all in one language.
        """
        spectrogram = self._spectrogram(samples)
        return [
            self._languages(
                self._first_logits(self.scratch_slot, spectrogram[:, 2 * start : 2 * stop], options)
            )
            for start, stop in spans
        ]

    def _first_logits(self, slot: int, spectrogram: Tensor, options: RunOptions | None = None) -> Tensor:
        self._network.store(slot, self._encoder(spectrogram, options))
        return self._network.head(self._run_whole(slot, [self.vocabulary.sot]))[0, 0]

    def _spectrogram(self, samples: Samples) -> Tensor:
        return self._log_mel(samples, WINDOW_FRAMES)

    def _languages(self, logits: Tensor) -> dict[str, float]:
        languages = self.vocabulary.languages
        probs = logits[list(languages.values())].float().softmax(-1).tolist()
        return dict(zip(languages, probs, strict=True)) or {"en": 1.0}

    def decode(self, hypothesis: Hypothesis, max_tokens: int) -> Generator[Call | Until, Any, Hypothesis]:
        prompt, max_tokens = (
            hypothesis.prompt,
            min(max_tokens, self.engine.size.context - len(hypothesis.prompt)),
        )
        steps: dict[str, list[Any]] = {
            "first_token": prompt[-1:],
            "with_timestamps": [hypothesis.with_timestamps],
            "params": [hypothesis.sampling.as_row()],
        }
        inputs = SequenceInputs(
            prompt[:-1],
            lambda span: {"tokens": torch.tensor(prompt[span])},
            steps,
            history=-1,
            num_steps=max_tokens,
            seed=hypothesis.sampling.seed,
            shares_prefix=False,  # The keys and values depend on the audio too.
        )
        with self.engine.open_sequence(hypothesis.slot, inputs) as sequence:
            yield from self.engine.prefill(sequence)
            while not hypothesis.finished and len(hypothesis.tokens) < max_tokens:
                token, logprob, _ = (yield from self.engine.next_output(sequence)).tolist()
                hypothesis.logprob += logprob
                if token == self.vocabulary.eot:
                    hypothesis.finished = True
                else:
                    hypothesis.tokens.append(int(token))
        return hypothesis

    @torch.inference_mode()
    def align(self, slot: int, prompt: list[int], frames: int, tokens: list[int]) -> list[int]:
        """Return the frame at which each token begins, followed by the frame at which the last one ends."""
        queries: list[Tensor] = []
        self._run_whole(slot, [*prompt, *tokens], queries)
        scores = []
        for layer, head in sorted(self.alignment_heads):
            keys = self._network.cross_kv[layer, slot, 0, head, :frames]
            own = queries[layer].flatten(0, 1)[len(prompt) - 1 : len(prompt) + len(tokens), head]
            scores.append(own @ keys.T / keys.shape[-1] ** 0.5)
        return token_starts(torch.stack(scores))

    def _run_whole(self, slot: int, tokens: Sequence[int], queries: list[Tensor] | None = None) -> Tensor:
        with self.engine.scratch_attention(slot, len(tokens)) as attention:
            padded = [*tokens, *[0] * (attention.positions.numel() - len(tokens))]
            by_row = torch.tensor(padded, device=self._device).view_as(attention.positions)
            return self._network(by_row, attention, queries)
