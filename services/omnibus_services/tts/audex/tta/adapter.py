"""Audex TTA: the same chat model answers a caption with XCodec's codes, under guidance."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.requests.sound import SoundRequest
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.codec.xcodec import XCodecDecoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.audex.adapter import MAX_CFG_SCALE, ExtraParams
from omnibus_services.tts.audex.network import Prompts, load_lm
from omnibus_services.tts.audex.tta.files import Options, codec_folder, fetch
from omnibus_services.tts.audex.tta.network import NUM_CODEBOOKS, InterleavedLM
from omnibus_services.tts.frame_engine import build_engine, max_slots
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.tts.sound_adapter import SoundFrameAdapter
from omnibus_services.voices.voice import TTSCapabilities, Voice

_TASK = "<|text to audio|> Generate audio for this caption."
_MAX_CAPTION_CHARACTERS = 4096  # A longer caption is refused before it is tokenized on the event loop.
_ENCODER = ("acoustic_encoder.", "encoder_semantic.", "decoder_semantic.", "semantic_model.", "fc.", "fc1.")


class AudexTTA(SoundFrameAdapter):
    default_params: ExtraParams = ExtraParams(temperature=1, top_k=80, top_p=1, cfg_scale=3)
    full_frames: int = 500  # NVIDIA's own script decodes no more than these.

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        weights = Weights(source := codec_folder(folder, options), placement.as_fp32)
        self.sound_rate = json.loads((source / "config.json").read_bytes())["sample_rate"]
        self.codec = XCodecDecoder(weights, NUM_CODEBOOKS, max_slots(placement, options), self.sound_rate)
        weights.skip(*_ENCODER, "quantizer.")  # The model draws only the first codebooks.
        weights.check_all_taken()
        self.prompts = Prompts(folder, _TASK, "audio")
        tokens = self.prompts.tokens(sum(self.codec.codebooks.sizes))
        self._lm = load_lm(InterleavedLM, folder, placement, tokens)
        super().__init__(build_engine(self._lm, StreamingDecoder(self.codec), placement, options))
        self.capabilities = TTSCapabilities(("default",), ("en",), self.engine.frame_rate)
        self.max_sound_seconds = self.full_frames / self.engine.frame_rate

    def speech_fields(self, request: SoundRequest, seconds: float) -> dict[str, Any]:
        for field in ("negative_prompt", "num_inference_steps"):
            if getattr(request, field):
                raise unsupported_field(field, "This model is no diffusion model. Leave the field out.")
        if (scale := request.guidance_scale) is not None and not 1 <= scale <= MAX_CFG_SCALE:
            raise invalid_field("guidance_scale", f"This model takes 1 to {MAX_CFG_SCALE}.")
        return {
            "input": request.input,
            "seed": request.seed,
            "max_new_tokens": math.ceil(round(seconds * self.engine.frame_rate, 6)),
            "extra_params": {"cfg_scale": scale},
        }

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        if len(request.input) > _MAX_CAPTION_CHARACTERS:
            raise invalid_field("input", f"A caption may have at most {_MAX_CAPTION_CHARACTERS} characters.")
        length, steps = len(self.prompts(request.input)[0]), NUM_CODEBOOKS * self._frames(request)
        if length + steps > self.engine.context:
            raise invalid_field(
                "input",
                f"The prompt takes {length} of the model's {self.engine.context} positions, and the sound "
                f"{steps}. Shorten either, or raise the model's max_context.",
            )

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        params = apply_extra_params(self.default_params, request)
        utterance = self._lm.guided_utterance(
            *self.prompts(text), params.cfg_scale, params.as_row(), self._frames(request), min_tokens=1
        )
        return replace(utterance, steps_per_frame=NUM_CODEBOOKS)

    def _frames(self, request: SpeechRequest) -> int:
        return min(request.max_new_tokens or self.full_frames, self.full_frames)


def load(spec: ModelSpec) -> AudexTTA:
    return load_frame_adapter(AudexTTA, spec, fetch(spec), Options)
