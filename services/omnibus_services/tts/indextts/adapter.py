"""Implements the adapter of IndexTTS 2.5 and 2, which clone a voice and take its emotion from elsewhere."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import yaml
from pydantic import Field, StrictBool
from torch import Tensor

from omnibus.errors import format_list, invalid_field, quote_text
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.segments import SegmentDecoder
from omnibus_services.engine.loading.device import Placement, make_generator
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.runtime.jobs import Call, Job, Listener, Until
from omnibus_services.spec import ModelSpec, explain_load_errors
from omnibus_services.text.languages import language_code
from omnibus_services.text.spellers import chinese_or_english, spell_chinese_or_english
from omnibus_services.text.stream import SEGMENT_BYTES
from omnibus_services.tts.cloning_adapter import CloningAdapter
from omnibus_services.tts.frame_engine import build_engine, max_slots
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.indextts import files
from omnibus_services.tts.indextts.codec import IndexCodec, IndexCodecState
from omnibus_services.tts.indextts.emotion import MAX_SCORE, MAX_TEXT_BYTES, EmotionBank, EmotionClassifier
from omnibus_services.tts.indextts.gpt import IndexGPT
from omnibus_services.tts.indextts.reference import IndexReference, IndexReferenceEncoder
from omnibus_services.tts.indextts.text import (
    ANNOTATION,
    LANGUAGES,
    MIXED,
    PINYIN,
    MultilingualTokenizer,
    PieceTokenizer,
)
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import Voice

_MAX_CODES = 1500
_MIN_SPEED, _MAX_SPEED = 0.5, 2.0
_Score = Annotated[float, Field(ge=0, le=MAX_SCORE)]


class IndexParams(SpeechSamplingParams):
    repetition_penalty: float = Field(default=10, ge=1, le=20)
    emo_alpha: float = Field(default=1, ge=-10, le=10)
    emo_vector: list[_Score] | None = Field(default=None, min_length=8, max_length=8)
    use_random: StrictBool = False
    use_emo_text: StrictBool = False
    emo_text: str = ""
    lang: str = ""
    text_normalization: StrictBool = True


class IndexTTS(CloningAdapter):
    default_params: IndexParams = IndexParams(temperature=0.8, top_k=30, top_p=0.8)
    needs_transcript, only_clones = False, True
    segment_bytes, segment_pause = 0, 0.2
    max_sentence_bytes = SEGMENT_BYTES  # This is about the makers' limit of 120 tokens.
    tags = f"{ANNOTATION}|{PINYIN}"
    spell = staticmethod(spell_chinese_or_english)

    def __init__(self, name: str, folder: Path, placement: Placement, options: files.Options) -> None:
        with explain_load_errors(folder / files.CONFIG, "YAML"):
            config = yaml.safe_load((folder / files.CONFIG).read_bytes())
        weights = Weights(folder / "gpt.pth", placement)
        weights.rename({r"^model\.": ""})
        self.network = IndexGPT(config["gpt"], weights)
        self.codec = IndexCodec(config["s2mel"], folder, self.network, placement)
        cloner = IndexReferenceEncoder(name, folder, weights, self.codec)
        self._is_version_2 = files.is_version_2(folder)
        self._tokenizer: PieceTokenizer | MultilingualTokenizer
        # Two positions that could set a duration stand between the voice and the text.
        if self._is_version_2:
            self._tokenizer, self._languages = PieceTokenizer(folder / files.PIECES), ["zh", "en"]
            self._free_duration = weights.take("speed_emb.weight").float().flip(0)
        else:
            self._tokenizer = MultilingualTokenizer(folder / files.RANKS)
            self._languages = [language for language in LANGUAGES if language != MIXED]
            self._free_duration = torch.zeros(2, self.network.width)
            weights.skip("conditioning_encoder.", "perceiver_encoder.", "speed_emb.")  # Only 2 reads these.
        weights.check_all_taken(".attn.bias", ".attn.masked_bias")
        self._emotion_bank = EmotionBank(folder, config["emo_num"])
        self.classifier = EmotionClassifier(folder / files.QWEN, placement, max_slots(placement, options))
        engine = build_engine(self.network, SegmentDecoder(self.codec), placement, options)
        super().__init__(engine, cloner, self._languages)
        self.capabilities = replace(self.capabilities, extra_fields=("emo_audio",))

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        params = apply_extra_params(self.default_params, request)
        if self._named_language(request) not in (None, *(known := [*self._languages, MIXED])):
            raise invalid_field(
                "extra_params", f"lang: Send {format_list(known)}, not {quote_text(params.lang)}."
            )
        if len(params.emo_text.encode()) > MAX_TEXT_BYTES:
            raise invalid_field("extra_params", f"emo_text: It may have {MAX_TEXT_BYTES} bytes. Shorten it.")
        if params.use_emo_text and not (params.emo_text or request.input).strip():
            raise invalid_field("extra_params", "use_emo_text: There is no text yet to score. Send emo_text.")

    def language(self, request: SpeechRequest, voice: Voice) -> str:
        if not apply_extra_params(self.default_params, request).text_normalization:
            return "zxx"  # This is ISO's code for no language, so numbers stay as they are.
        language = self._named_language(request)
        return "zh" if language == MIXED else language or "und"

    def own_speed(self, request: SpeechRequest) -> float:
        return 1 if self._is_version_2 else min(max(request.speed, _MIN_SPEED), _MAX_SPEED)

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        params = apply_extra_params(self.default_params, request)
        language = self._named_language(request) or chinese_or_english(text)
        tokens = self._tokenizer(text, language, request.normalize and params.text_normalization)
        reference = voice.features or IndexReference.blank(self.network.width)
        opening = torch.cat([reference.voice + reference.emotion, self._free_duration])
        prompt = self.network.embed_prompt(opening, tokens, LANGUAGES[language])
        state = IndexCodecState(
            prompt=prompt,
            speaker=reference.speaker,
            mels=reference.mels,
            content=reference.content,
            speed=self.own_speed(request),
        )
        limit = min(self.frame_limit(text), _MAX_CODES)
        return replace(self.network.continuation(prompt, params.as_row(), limit), codec_state=state)

    def _speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        if voice.features:
            emotion = yield from self._emotion(request, voice)
            voice = replace(voice, features=replace(voice.features, emotion=emotion))
        yield from super()._speak(request, voice, script, listener)

    def _emotion(self, request: SpeechRequest, voice: Voice) -> Generator[Call | Until, Any, Tensor]:
        """A text overrides a vector, and that overrides a recording."""
        params, own = apply_extra_params(self.default_params, request), voice.features.emotion
        scores = params.emo_vector
        if params.use_emo_text:
            scores = yield from self.classifier(params.emo_text or request.input)
        if scores is None:
            return torch.lerp(own, (voice.second or voice).features.emotion, params.emo_alpha)
        scores = [score * min(max(params.emo_alpha, 0), 1) for score in scores]
        random = make_generator(request.seed) if params.use_random else None
        return self._emotion_bank.mix(scores, own, voice.features.speaker, random)

    def _named_language(self, request: SpeechRequest) -> str | None:
        lang = apply_extra_params(self.default_params, request).lang
        return language_code(lang) or language_code(request.language)


def load(spec: ModelSpec) -> IndexTTS:
    return load_frame_adapter(IndexTTS, spec, files.fetch(spec), files.Options)
