"""Implements the adapters of MOSS-TTS and of the three models that were tuned from it."""

import json
import re
from dataclasses import replace
from pathlib import Path

from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.tokenizer import PromptTokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import language_name
from omnibus_services.text.words import join_sentences
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.tts.frame_engine import build_engine
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.frame_loader import load_frame_adapter
from omnibus_services.tts.moss_tts import text as rules
from omnibus_services.tts.moss_tts.base_adapter import LANGUAGES, MossCloner, PenalisedParams
from omnibus_services.tts.moss_tts.codec import load_codec
from omnibus_services.tts.moss_tts.files import Options, codec_folder, fetch, is_local, variant_of
from omnibus_services.tts.moss_tts.network import MossDelayNetwork, MossLocalNetwork, MossNetwork
from omnibus_services.tts.moss_tts.prompt import Prompter
from omnibus_services.tts.sampling_params import SpeechSamplingParams, apply_extra_params
from omnibus_services.tts.sound_adapter import SoundFrameAdapter
from omnibus_services.voices.voice import TTSCapabilities, Voice

_MORE_LANGUAGES = "fi he hi mk ms nl ro sw th tl vi yue"
_SPARE_SOUND_SECONDS = 60
_MAX_SOUND_CHARACTERS = 4096


def _load_lm(folder: Path, placement: Placement, penalises: bool) -> tuple[MossNetwork, Prompter]:
    config, weights = json.loads((folder / "config.json").read_bytes()), Weights(folder, placement)
    network = (
        MossLocalNetwork(config, weights)
        if is_local(config)
        else MossDelayNetwork(config, weights, penalises)
    )
    weights.check_all_taken()
    tokenizer = PromptTokenizer((folder / "tokenizer.json").read_bytes())
    config |= {f"{tag}_token_id": tokenizer.tag_id(f"<|{tag}|>") for tag in ("im_start", "im_end")}
    return network, Prompter(network, config, tokenizer.encode)


class MossTTS(MossCloner):
    default_params: SpeechSamplingParams = SpeechSamplingParams(temperature=1.7, top_k=25, top_p=0.8)
    adjusts_level = True
    tags = pause_tags = r"\[pause [\d.]+s\]"

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        penalises = isinstance(self.default_params, PenalisedParams)
        self.network, self._prompter = _load_lm(folder, placement, penalises)
        super().__init__(name, codec_folder(folder, options), placement, options)
        languages = tuple(sorted([*self.capabilities.supported_languages, *_MORE_LANGUAGES.split()]))
        self.capabilities = replace(self.capabilities, supported_languages=languages, instructions=True)

    def prepare_text(self, text: str) -> str:
        """The makers give the local variant its text as it is written."""
        return text if isinstance(self.network, MossLocalNetwork) else rules.prepare_speech(text)

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        frames, params = self.reference(request, voice)[0], apply_extra_params(self.default_params, request)
        fields = {
            "Instruction": (request.instructions or "").strip(),
            "Language": language_name(request.language),
        }
        references = [] if frames is None else [frames]
        return self._prompter.utterance(text, fields, params, self.frame_limit(text), references)


class MossDialogue(MossTTS):
    default_params = PenalisedParams(temperature=1.1, top_k=50, top_p=0.9, repetition_penalty=1.1)
    only_clones = True
    tags, pause_tags, lasting_tags = rules.SPEAKER_TAG, FrameAdapter.pause_tags, (rules.SPEAKER_TAG,)

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        super().__init__(name, folder, placement, options)
        self.capabilities = replace(
            self.capabilities,
            supported_languages=tuple(LANGUAGES.split()),
            instructions=False,
            extra_fields=("ref_audio_2",),
        )

    def prepare_text(self, text: str) -> str:
        return rules.prepare_dialogue(text)

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        clips = (self.reference(request, voice)[0], voice.second.features if voice.second else None)
        return self._prompter.utterance(
            text if re.match(rules.SPEAKER_TAG, text) else f"[S1]{text}",
            {"Language": language_name(request.language), "Scene": None},
            apply_extra_params(self.default_params, request),
            self.frame_limit(text),
            [frames for frames in clips if frames is not None],
        )


class _Described(FrameAdapter):
    """These models follow a description and take no reference audio, so the codec's encoder is not loaded."""

    default_params: PenalisedParams

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        self.network, self._prompter = _load_lm(folder, placement, penalises=True)
        self.codec, weights = load_codec(
            codec_folder(folder, options), self.network.num_codebooks, placement, options
        )
        weights.skip("encoder.", "quantizer.input_proj.")
        weights.check_all_taken()
        super().__init__(build_engine(self.network, StreamingDecoder(self.codec), placement, options))
        self.frame_format = FrameFormat.of_codes(self.codec.codebooks.sizes)
        self.capabilities = TTSCapabilities(("default",), ("en", "zh"), self.engine.frame_rate)

    def check_task(self, request: SpeechRequest) -> None:
        super().check_task(request)
        if request.task_type == "Base":
            raise unsupported_field("task_type", f"This model cannot clone a voice. {self.cloning_advice}")


class MossVoiceGenerator(_Described):
    default_params = PenalisedParams(temperature=1.5, top_k=50, top_p=0.6, repetition_penalty=1.1)
    cloning_advice = "Describe a voice in `instructions`."

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        super().__init__(name, folder, placement, options)
        self.capabilities = replace(self.capabilities, instructions=True)

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        if not _description(request):
            raise invalid_field("instructions", "Describe the voice to design, outside brackets.")

    def is_unconditioned(self, voice: Voice) -> bool:
        return voice.features is None

    def prepare_text(self, text: str) -> str:
        return rules.prepare_described_speech(text)

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        """It was not trained to clone, so a later segment keeps the voice by continuing the opening."""
        opening = self.prepare_text(voice.ref_text or "") if request.normalize else voice.ref_text or ""
        return self._prompter.utterance(
            join_sentences(opening, text),
            {"Instruction": _description(request), "Language": language_name(request.language)},
            apply_extra_params(self.default_params, request),
            self.frame_limit(text),
            earlier_frames=voice.features,
        )


def _description(request: SpeechRequest) -> str:
    instructions = (request.instructions or "").strip()
    return rules.prepare_description(instructions) if request.normalize else instructions


class MossSoundEffect(SoundFrameAdapter, _Described):
    default_params = PenalisedParams(temperature=1.5, top_k=50, top_p=0.6, repetition_penalty=1.2)

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        super().__init__(name, folder, placement, options)
        self.capabilities = replace(self.capabilities, extra_fields=("ambient_sound", "duration_seconds"))

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        if not (request.ambient_sound or "").strip():
            raise invalid_field("ambient_sound", "Describe the sound to make.")
        if len(request.input) > _MAX_SOUND_CHARACTERS:
            raise invalid_field(
                "input", f"This model takes {_MAX_SOUND_CHARACTERS} characters. Leave it empty."
            )
        length, frames = len(self.utterance(request, voice, request.input).keys), self._frames(request) or 1
        if length + frames + self.network.num_codebooks > self.engine.context:
            sizes = {field: len(getattr(request, field).encode()) for field in ("ambient_sound", "input")}
            sizes["duration_seconds" if request.duration_seconds else "max_new_tokens"] = frames
            raise invalid_field(
                max(sizes, key=sizes.__getitem__),
                f"The prompt takes {length} of the model's {self.engine.context} positions, and the sound "
                f"{frames}. Shorten either, or raise the model's max_context.",
            )

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        """The model only aims at the length in its prompt, so the default limit lies well beyond it."""
        frames, params = self._frames(request), apply_extra_params(self.default_params, request)
        fields = {"Tokens": frames, "Ambient Sound": (request.ambient_sound or "").strip()}
        limit = request.max_new_tokens or (frames or 0) + round(_SPARE_SOUND_SECONDS * self.engine.frame_rate)
        return self._prompter.utterance(text.strip() or "None", fields, params, limit)

    def _frames(self, request: SpeechRequest) -> int | None:
        seconds = request.duration_seconds
        return max(1, int(seconds * self.engine.frame_rate)) if seconds else request.max_new_tokens


_ADAPTERS: dict[str, type[MossTTS | _Described]] = {
    "tts": MossTTS,
    "ttsd": MossDialogue,
    "voice-generator": MossVoiceGenerator,
    "sound-effect": MossSoundEffect,
}


def load(spec: ModelSpec) -> FrameAdapter:
    return load_frame_adapter(_ADAPTERS[variant_of(spec)], spec, fetch(spec), Options)
