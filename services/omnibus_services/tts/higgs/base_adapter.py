"""What the versions' adapters share: the codec, and the course of the delay."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import CodecFrame, StreamingDecoder
from omnibus_services.engine.layers.delay_pattern import forced_codes, revert_delay_pattern
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import SpeechEngine, Utterance
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.frame_inputs import Position, to_columns
from omnibus_services.tts.higgs.codec import Decoder
from omnibus_services.tts.higgs.network import AUDIO, WINDOW, Network
from omnibus_services.tts.higgs.reference_encoder import Encoder
from omnibus_services.tts.sampling_params import SamplingOptions, apply_extra_params


class Settings(SamplingOptions):
    # A code that has come this often in the last seven steps is drawn again, from all. 0: never.
    ras_win_max_num_repeat: int = Field(ge=0, le=WINDOW)


class Higgs(CloningAdapter):
    settings: Settings

    def __init__(
        self,
        name: str,
        network: Network,
        codec_weights: Weights,
        placement: Placement,
        languages: Iterable[str],
    ) -> None:
        self.network = network
        self.codec = Decoder(codec_weights, network.num_codebooks, network.cache.num_slots)
        cloner = Encoder(name, codec_weights, network.num_codebooks)
        codec_weights.check_all_taken()
        super().__init__(SpeechEngine(network, StreamingDecoder(self.codec), placement), cloner, languages)

    def words(self, tokens: list[int]) -> list[Position]:
        return [(token, (0,) * self.network.num_codebooks) for token in tokens]

    def sounds(self, rows: NDArray[Any]) -> list[Position]:
        return [(AUDIO, tuple(row)) for row in rows.astype(int).tolist()]

    def speech_after(
        self, prompt: list[Position], request: SpeechRequest, text: str, generator: torch.Generator
    ) -> Utterance:
        network, settings = self.network, apply_extra_params(self.settings, request)
        past = [(network.before,) * network.num_codebooks] * WINDOW + [
            row for token, row in prompt if token == AUDIO
        ]

        def feed(rows: list[CodecFrame]) -> tuple[NDArray[Any], ...]:
            step = len(rows)
            ended = sum(
                row[0] == network.after for row in rows[-network.num_codebooks :]
            )  # so many steps ago
            length = step - ended if ended else np.inf
            token, row = (AUDIO, rows[-1]) if rows else prompt[-1]
            return (
                np.array(token),
                np.array(row, np.int64),
                forced_codes(step, length, network.num_codebooks, network.before, network.after),
                np.array((past[-WINDOW:] + rows[-WINDOW:])[-WINDOW:], np.int64),
                np.array(settings.ras_win_max_num_repeat or WINDOW + 1),
                settings.twice(network.num_codebooks, generator),
                np.array([step >= network.num_codebooks, step == length + network.num_codebooks - 2]),
            )

        frames_of = partial(revert_delay_pattern, num_codebooks=network.num_codebooks)
        return Utterance(
            to_columns(prompt[:-1]), prompt[:-1], feed, self.limit_for(text), frames_of=frames_of
        )
