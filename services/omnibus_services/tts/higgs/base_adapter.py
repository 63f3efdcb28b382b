"""Implements the base adapter of both versions, which loads the codec and drives the delay pattern."""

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
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.frame_inputs import Position, to_columns
from omnibus_services.tts.higgs.codec import HiggsCodecDecoder
from omnibus_services.tts.higgs.network import AUDIO_TOKEN, RAS_WINDOW, HiggsNetwork
from omnibus_services.tts.higgs.reference_encoder import HiggsReferenceEncoder
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params


class ExtraParams(SpeechSamplingParams):
    # A code that occurs this often in the last `RAS_WINDOW` steps is sampled again, from all codes. 0 turns
    # RAS off.
    ras_win_max_num_repeat: int = Field(ge=0, le=RAS_WINDOW)


class HiggsAdapter(CloningAdapter):
    default_params: ExtraParams

    def __init__(
        self,
        name: str,
        network: HiggsNetwork,
        codec_weights: Weights,
        placement: Placement,
        languages: Iterable[str],
    ) -> None:
        self.network = network
        self.codec = HiggsCodecDecoder(codec_weights, network.num_codebooks, network.cache.num_slots)
        self.frame_format = FrameFormat.of_codes(self.codec.codebooks.sizes)
        cloner = HiggsReferenceEncoder(name, codec_weights, network.num_codebooks)
        codec_weights.check_all_taken()
        super().__init__(SpeechEngine(network, StreamingDecoder(self.codec), placement), cloner, languages)

    def text_positions(self, tokens: list[int]) -> list[Position]:
        return [(token, (0,) * self.network.num_codebooks) for token in tokens]

    def audio_positions(self, rows: NDArray[Any]) -> list[Position]:
        return [(AUDIO_TOKEN, tuple(row)) for row in rows.astype(int).tolist()]

    def utterance_from_prompt(
        self, prompt: list[Position], request: SpeechRequest, text: str, generator: torch.Generator
    ) -> Utterance:
        network, params = self.network, apply_extra_params(self.default_params, request)
        history = [(network.bos_code,) * network.num_codebooks] * RAS_WINDOW + [
            row for token, row in prompt if token == AUDIO_TOKEN
        ]

        def feed(rows: list[CodecFrame]) -> tuple[NDArray[Any], ...]:
            step = len(rows)
            steps_since_end = sum(row[0] == network.eos_code for row in rows[-network.num_codebooks :])
            length = step - steps_since_end if steps_since_end else np.inf
            token, row = (AUDIO_TOKEN, rows[-1]) if rows else prompt[-1]
            return (
                np.array(token),
                np.array(row, np.int64),
                forced_codes(step, length, network.num_codebooks, network.bos_code, network.eos_code),
                np.array((history[-RAS_WINDOW:] + rows[-RAS_WINDOW:])[-RAS_WINDOW:], np.int64),
                np.array(params.ras_win_max_num_repeat or RAS_WINDOW + 1),
                params.ras_param_rows(network.num_codebooks, generator),
                np.array([step >= network.num_codebooks, step == length + network.num_codebooks - 2]),
            )

        frames_of = partial(revert_delay_pattern, num_codebooks=network.num_codebooks)
        return Utterance(
            to_columns(prompt[:-1]), prompt[:-1], feed, self.frame_limit(text), frames_of=frames_of
        )
