"""Implements the base adapter of both versions, which loads the codec and drives the delay pattern."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from numpy.typing import NDArray
from pydantic import Field

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.layers.delay_pattern import revert_delay_pattern
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.frame_engine import build_engine, max_slots
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.frame_inputs import Position, to_columns
from omnibus_services.tts.frame_options import FrameOptions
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
        options: FrameOptions,
        languages: Iterable[str],
    ) -> None:
        self.network = network
        self.codec = HiggsCodecDecoder(codec_weights, network.num_codebooks, max_slots(placement, options))
        self.frame_format = FrameFormat.of_codes(self.codec.codebooks.sizes)
        cloner = HiggsReferenceEncoder(name, codec_weights, network.num_codebooks)
        codec_weights.check_all_taken()
        super().__init__(
            build_engine(network, StreamingDecoder(self.codec), placement, options), cloner, languages
        )

    def text_positions(self, tokens: list[int]) -> list[Position]:
        return [(token, (0,) * self.network.num_codebooks) for token in tokens]

    def audio_positions(self, rows: NDArray[Any]) -> list[Position]:
        return [(AUDIO_TOKEN, tuple(row)) for row in rows.astype(int).tolist()]

    def utterance_from_prompt(self, prompt: list[Position], request: SpeechRequest, text: str) -> Utterance:
        network, params = self.network, apply_extra_params(self.default_params, request)
        length = network.history_shape[0]
        history = [(network.bos_code,) * network.num_codebooks] * length
        history += [row for token, row in prompt if token == AUDIO_TOKEN]
        steps: dict[str, list[Any]] = {
            "tokens": [prompt[-1][0], AUDIO_TOKEN],
            "max_repeats": [params.ras_win_max_num_repeat or RAS_WINDOW + 1],
            "params": [params.ras_rows()],
        }
        return Utterance(
            to_columns(prompt[:-1], "tokens", "rows"),
            prompt[:-1],
            steps,
            self.frame_limit(text),
            history[-length:],
            frames_of=partial(revert_delay_pattern, num_codebooks=network.num_codebooks),
        )
