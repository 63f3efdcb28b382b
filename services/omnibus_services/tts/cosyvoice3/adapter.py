"""CosyVoice3, which has no voice but that of a sample, and goes on from what the sample says."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Qwen2Config, Qwen2Tokenizer

from omnibus.errors import invalid_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import CodecFrame, CodecState
from omnibus_services.engine.codec.token2wav import Token2Wav
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import SpeechEngine, Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.cosyvoice3.codec import NO_REFERENCE, Decoder, Encoder
from omnibus_services.tts.cosyvoice3.files import BACKBONE, Options, fetch
from omnibus_services.tts.cosyvoice3.network import WINDOW, Network
from omnibus_services.tts.cosyvoice3.tags import TAGS
from omnibus_services.tts.frame_inputs import recent_semantic_tokens, to_columns
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.sampling_params import SamplingOptions, apply_extra_params
from omnibus_services.voices.voice import Voice

_LANGUAGES = ("zh", "en", "ja", "ko", "de", "es", "fr", "it", "ru", "yue")
_END_OF_PROMPT = "<|endofprompt|>"
_OPEN_TAGS = r"\[.+\]|</?\w+>"  # sounds and phonemes
_SILENT = {1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323}
_LONGEST_SILENCE = 5  # tokens. The makers drop any more
_FEWEST_A_TOKEN, _MOST_A_TOKEN = 2, 20  # of speech, for each of text


class CosyVoice3(CloningAdapter):
    settings: SamplingOptions = SamplingOptions(temperature=1, top_k=25, top_p=0.8)
    tags = "|".join(re.escape(tag) for tag in TAGS if re.fullmatch(_OPEN_TAGS, tag))

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        weights = Weights(folder / "llm.pt", placement)
        self.codec = Decoder(folder, placement)
        self.network = Network(Qwen2Config.from_pretrained(folder / BACKBONE), weights, options)
        weights.check_all_taken()
        engine = SpeechEngine(self.network, Token2Wav(self.codec, placement), placement)
        super().__init__(engine, Encoder(name, folder), _LANGUAGES)
        self.capabilities = replace(self.capabilities, supported_speakers=())
        tokenizer = Qwen2Tokenizer.from_pretrained(folder / BACKBONE).backend_tokenizer
        tokenizer.add_special_tokens(TAGS)
        self._tokenizer = PromptTokenizer(tokenizer.to_str(), _OPEN_TAGS)

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        if voice.sample is None:
            raise invalid_field("ref_audio", "This model only clones. Send a sample, or name a stored voice.")
        super().check(request, voice)

    def is_unconditioned(self, voice: Voice) -> bool:
        return False

    def utterance(
        self, request: SpeechRequest, voice: Voice, text: str, generator: torch.Generator
    ) -> Utterance:
        reference: CodecState = voice.features or NO_REFERENCE  # as in the warm-up
        task, marked, transcript = (voice.ref_text or "").strip().rpartition(_END_OF_PROMPT)
        template = "{task}" + _END_OF_PROMPT + "{transcript}"
        words = self._tokenizer.encode(text)
        told = self._tokenizer.encode_template(
            template, task=task if marked else "You are a helpful assistant.", transcript=transcript
        )
        start, turn = self.network.first_control, self.network.first_control + 2
        prompt = [(start, False), *((token, True) for token in told + words), (turn, False)]
        if transcript.strip():  # after an instruction alone, the sample gives only its timbre
            prompt += [(token, False) for token in reference.buffers[0].tolist()]
        settings = apply_extra_params(self.settings, request)

        def feed(rows: list[CodecFrame]) -> tuple[NDArray[Any], ...]:
            recent = recent_semantic_tokens(rows, WINDOW)
            token = recent[-1, 0] if rows else prompt[-1][0]
            return (
                np.array(token),
                recent,
                settings.twice(1, generator),
                np.array(len(rows) >= _FEWEST_A_TOKEN * len(words)),
            )

        return Utterance(
            to_columns(prompt[:-1]),
            prompt[:-1],
            feed,
            _MOST_A_TOKEN * len(words),
            reference,
            _without_long_silence,
        )


def _without_long_silence(rows: list[CodecFrame]) -> list[CodecFrame]:
    latest = rows[-1 - _LONGEST_SILENCE :]
    return [] if sum(int(row[0]) in _SILENT for row in latest) > _LONGEST_SILENCE else rows[-1:]


def load(spec: ModelSpec) -> CosyVoice3:
    return load_frame_adapter(CosyVoice3, spec, fetch(spec), Options, "CosyVoice3")
