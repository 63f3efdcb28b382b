"""Implements CosyVoice3's adapter. The model only clones, by continuing the reference audio."""

import re
from dataclasses import replace
from pathlib import Path

from transformers import Qwen2Config, Qwen2Tokenizer

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.decoder import CodecFrame
from omnibus_services.engine.codec.token2wav import Token2Wav
from omnibus_services.engine.layers.s3_tokenizer import OnnxS3Tokenizer
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.text.spellers import spell_multilingual
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.cosyvoice3.codec import CosyVoiceCodecDecoder
from omnibus_services.tts.cosyvoice3.files import BACKBONE, SPEECH_TOKENIZER, Options, fetch
from omnibus_services.tts.cosyvoice3.network import CosyVoiceNetwork
from omnibus_services.tts.cosyvoice3.tags import TAGS
from omnibus_services.tts.cosyvoice3.text import prepare_text
from omnibus_services.tts.flow_reference import FlowReference, FlowReferenceEncoder
from omnibus_services.tts.frame_engine import build_engine
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params
from omnibus_services.voices.voice import Voice

_LANGUAGES = ("zh", "en", "ja", "ko", "de", "es", "fr", "it", "ru", "yue")
_END_OF_PROMPT = "<|endofprompt|>"
_USER_TAGS = r"\[.+\]|</?\w+>"  # Callers may write these: sound effects and phonemes.
_SILENT_TOKENS = {1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323}
_MAX_SILENT_TOKENS = 5  # The reference implementation drops silent tokens beyond this many in a row.
_MIN_TOKEN_RATIO, _MAX_TOKEN_RATIO = 2, 20  # These bound the speech tokens per text token.


class CosyVoice3(CloningAdapter):
    default_params: SpeechSamplingParams = SpeechSamplingParams(temperature=1, top_k=25, top_p=0.8)
    only_clones = True
    spell, prepare_text = staticmethod(spell_multilingual), staticmethod(prepare_text)
    tags = "|".join(re.escape(tag) for tag in TAGS if re.fullmatch(_USER_TAGS, tag))

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        weights = Weights(folder / "llm.pt", placement)
        self.codec = CosyVoiceCodecDecoder(folder, placement)
        self.network = CosyVoiceNetwork(Qwen2Config.from_pretrained(folder / BACKBONE), weights)
        weights.check_all_taken()
        engine = build_engine(self.network, Token2Wav(self.codec), placement, options)
        cloner = FlowReferenceEncoder(name, folder, OnnxS3Tokenizer(folder / SPEECH_TOKENIZER))
        super().__init__(engine, cloner, _LANGUAGES)
        tokenizer = Qwen2Tokenizer.from_pretrained(folder / BACKBONE).backend_tokenizer
        tokenizer.add_special_tokens(TAGS)
        self._tokenizer = PromptTokenizer(tokenizer.to_str(), _USER_TAGS)

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        reference = voice.features or FlowReference()  # Only the warm-up has no features.
        task, separator, transcript = (voice.ref_text or "").strip().rpartition(_END_OF_PROMPT)
        template = "{task}" + _END_OF_PROMPT + "{transcript}"
        text_tokens = self._tokenizer.encode(text)
        prefix_tokens = self._tokenizer.encode_template(
            template, task=task if separator else "You are a helpful assistant.", transcript=transcript
        )
        sos_token, task_token = self.network.first_control_token, self.network.first_control_token + 2
        first_text = self.network.first_text_token
        prompt = [sos_token, *(first_text + token for token in prefix_tokens + text_tokens), task_token]
        if transcript.strip():  # With an instruction alone, the reference gives only its timbre.
            prompt += reference.tokens.tolist()
        utterance = self.network.utterance(
            prompt,
            apply_extra_params(self.default_params, request).ras_rows(),
            limit=_MAX_TOKEN_RATIO * len(text_tokens),
            min_tokens=_MIN_TOKEN_RATIO * len(text_tokens),
            codec_state=reference,
        )
        return replace(utterance, frames_of=_drop_long_silence)


def _drop_long_silence(rows: list[CodecFrame]) -> list[CodecFrame]:
    latest = rows[-1 - _MAX_SILENT_TOKENS :]
    return [] if sum(int(row[0]) in _SILENT_TOKENS for row in latest) > _MAX_SILENT_TOKENS else rows[-1:]


def load(spec: ModelSpec) -> CosyVoice3:
    return load_frame_adapter(CosyVoice3, spec, fetch(spec), Options)
