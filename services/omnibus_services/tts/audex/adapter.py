"""Audex: a chat model that answers with speech codes, with optional guidance."""

from pathlib import Path

from pydantic import Field

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.layers.guided_lm import GuidedLM
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.audex.codec import SpeechDecoder
from omnibus_services.tts.audex.files import DECODER_FOLDER, Options, fetch
from omnibus_services.tts.audex.network import Prompts, load_lm
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.tts.frame_engine import build_engine, max_slots, set_aside
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params
from omnibus_services.voices.voice import TTSCapabilities, Voice

MAX_CFG_SCALE = 10
_TASK = "<|text to speech|> Generate speech for this transcription."
_GUIDED_TEMPERATURE = 0.05


class ExtraParams(SpeechSamplingParams):
    cfg_scale: float = Field(ge=1, le=MAX_CFG_SCALE)


class Audex(FrameAdapter):
    default_params: ExtraParams = ExtraParams(temperature=0.1, top_k=80, top_p=1, cfg_scale=1)
    cloning_advice = "It has one voice, `default`."

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        self.codec = codec = SpeechDecoder(folder / DECODER_FOLDER, placement.as_fp32)
        self.prompts = Prompts(folder, _TASK, "speech")
        self._lm = load_lm(GuidedLM, folder, placement, self.prompts.tokens(codec.num_codes, "<|im_end|>"))
        options = set_aside(codec.frame_bytes * options.max_context, self._lm, placement, options)
        codec.allocate(max_slots(placement, options), options.max_context)
        # A CPU spends a pass on reading the decoder's weights, and is too slow to play live in any case.
        decoder = StreamingDecoder(codec, shortest_chunk=8 if placement.device.type == "cpu" else 1)
        super().__init__(build_engine(self._lm, decoder, placement, options))
        self.capabilities = TTSCapabilities(("default",), ("en",), self.engine.frame_rate)

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        params = apply_extra_params(self.default_params, request)
        if params.cfg_scale > 1 and request.extra_params.get("temperature") is None:
            params.temperature = _GUIDED_TEMPERATURE
        return self._lm.guided_utterance(
            *self.prompts(text), params.cfg_scale, params.as_row(), self.frame_limit(text), min_tokens=1
        )


def load(spec: ModelSpec) -> Audex:
    return load_frame_adapter(Audex, spec, fetch(spec), Options)
