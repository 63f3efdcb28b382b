"""Implements Fish Speech S2's adapter. The prompt is a chat whose system turn holds the voice to clone."""

import json
import re
from pathlib import Path
from typing import Any

from omnibus.errors import invalid_field, quote_text
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import EVERY_LANGUAGE
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.fish_speech.codec import FishCodecDecoder, FishReferenceEncoder, load_quantizer
from omnibus_services.tts.fish_speech.files import CODEC, Options, fetch
from omnibus_services.tts.fish_speech.network import AUDIO_TOKEN, FishSpeechNetwork
from omnibus_services.tts.frame_engine import build_engine, max_slots
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.frame_inputs import Position, to_columns
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params
from omnibus_services.voices.voice import Voice

_TASK = "convert the provided text to speech"
_USER_TAGS = r"<\|(speaker:\d+|phoneme_start|phoneme_end)\|>"
_SPEAKER_TAG = r"<\|speaker:\d+\|>"
_ANY_TAG = re.compile(r"<\|[^|<>]+\|>")


class FishSpeech(CloningAdapter):
    default_params: SpeechSamplingParams = SpeechSamplingParams(temperature=0.8, top_k=30, top_p=0.9)
    tags = r"<\|phoneme_start\|>.*?<\|phoneme_end\|>|" + _SPEAKER_TAG
    lasting_tags = (_SPEAKER_TAG,)

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        config, weights = json.loads((folder / "config.json").read_bytes()), Weights(folder, placement)
        self._tokenizer = PromptTokenizer((folder / "tokenizer.json").read_bytes(), _USER_TAGS)
        self.network = FishSpeechNetwork(config, self._tokenizer.tag_id("<|im_end|>"), weights)
        weights.check_all_taken()
        codec_weights = Weights(folder / CODEC, placement.as_fp32)
        quantizer = load_quantizer(codec_weights)
        self.codec = FishCodecDecoder(codec_weights, quantizer, max_slots(placement, options))
        cloner = FishReferenceEncoder(name, codec_weights, quantizer)
        codec_weights.check_all_taken()
        super().__init__(
            build_engine(self.network, StreamingDecoder(self.codec), placement, options),
            cloner,
            EVERY_LANGUAGE,
        )
        # All codebooks share one head, so the model also makes codes that the codec lacks.
        sizes = [config["audio_decoder_config"]["vocab_size"]] * self.network.num_codebooks
        self.frame_format = FrameFormat.of_codes(sizes)
        self.add_profiles(options, "fish_speech", list(self.codec.codebooks.sizes))

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        for field, text in (("input", request.input), ("ref_text", voice.ref_text or "")):
            for tag in _ANY_TAG.findall(text):
                if not re.fullmatch(_USER_TAGS, tag):
                    raise invalid_field(
                        field, f"Take out {quote_text(tag)}. Only speaker and phoneme tags are taken."
                    )

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        frames, transcript = self.reference(request, voice)
        prompt = self._text_positions("<|im_start|>system\n")
        if frames is None:
            prompt += self._text_positions(_TASK)
        else:
            prompt += self._text_positions(f"{_TASK} reference to the following:\n\nText:\n")
            prompt += self._text_positions(
                "{text}", transcript if "<|speaker:" in transcript else f"<|speaker:0|>{transcript}"
            )
            prompt += self._text_positions("\n\nSpeech:\n") + [
                (AUDIO_TOKEN, tuple(frame)) for frame in frames.astype(int).tolist()
            ]
        prompt += self._text_positions("<|im_end|>\n<|im_start|>user\n") + self._text_positions(
            "{text}", text
        )
        prompt += self._text_positions("<|im_end|>\n<|im_start|>assistant\n<|voice|>")
        params = apply_extra_params(self.default_params, request)
        steps: dict[str, list[Any]] = {
            "tokens": [prompt.pop()[0], AUDIO_TOKEN],
            "params": [params.ras_rows(params.top_k, top_p=0.9)],
        }
        return Utterance(
            to_columns(prompt, "tokens", "frames"), prompt, steps, self.frame_limit(text), history=-1
        )

    def _text_positions(self, template: str, text: str = "") -> list[Position]:
        return [
            (token, (0,) * self.network.num_codebooks)
            for token in self._tokenizer.encode_template(template, text=text)
        ]


def load(spec: ModelSpec) -> FishSpeech:
    return load_frame_adapter(FishSpeech, spec, fetch(spec), Options)
