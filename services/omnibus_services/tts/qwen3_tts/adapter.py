"""Implements Qwen3-TTS's adapter. A checkpoint does one task: built-in speakers, voice design or cloning."""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from omnibus.errors import SetupError, invalid_field, unsupported_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import Utterance
from omnibus_services.runtime.jobs import Call
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import language_code
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.tts.frame_engine import build_engine, max_slots
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.frame_loader import load_frame_adapter, load_precomputed_voices
from omnibus_services.tts.qwen3_tts.codec import Qwen3CodecDecoder
from omnibus_services.tts.qwen3_tts.files import CODEC_FOLDER, Options, fetch
from omnibus_services.tts.qwen3_tts.prompts import ExtraParams, PromptBuilder
from omnibus_services.tts.qwen3_tts.reference_encoder import Qwen3Reference, Qwen3ReferenceEncoder
from omnibus_services.tts.qwen3_tts.talker import Talker
from omnibus_services.tts.sampling_params import apply_extra_params
from omnibus_services.voices.voice import TTSCapabilities, Voice

_TASKS = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}


class Qwen3TTS(FrameAdapter):
    default_params: ExtraParams

    def __init__(self, name: str, folder: Path, placement: Placement, options: Options) -> None:
        config, codec_config = (_read_json(path / "config.json") for path in (folder, folder / CODEC_FOLDER))
        if codec_config["model_type"] != "qwen3_tts_tokenizer_12hz":
            raise SetupError(f"{folder} is not one of the 12 Hz models, which are those that are served.")
        weights, codec_weights = Weights(folder, placement), Weights(folder / CODEC_FOLDER, placement)
        self._talker_config = talker_config = config["talker_config"]
        self._task = _TASKS[config["tts_model_type"]]
        self.talker = Talker(talker_config, weights, max_slots(placement, options))
        self.codec = Qwen3CodecDecoder(codec_config, codec_weights, max_slots(placement, options))
        self.frame_format = FrameFormat.of_codes([self.codec.codebook_size] * self.codec.frame_width)
        self._profiles: dict[str, Voice] = {}
        if self._task == "Base":
            self.cloner = Qwen3ReferenceEncoder(
                name, (config, codec_config), (weights, codec_weights), self.codec
            )
            self._profiles = load_precomputed_voices(options, "qwen3_tts", self.cloner.voice_from_profile)
        elif options.custom_voice_dir:
            raise SetupError(
                f"{name} cannot clone, so it takes no custom_voice_dir. {_suggest_checkpoint('Base')}"
            )
        weights.check_all_taken()
        codec_weights.check_all_taken("input_proj.weight", under="decoder.")
        super().__init__(build_engine(self.talker, StreamingDecoder(self.codec), placement, options))

        self._prompt_builder = PromptBuilder(
            config, transformers.Qwen2Tokenizer.from_pretrained(folder), self.talker
        )
        generation = folder / "generation_config.json"
        self.default_params = ExtraParams.model_validate(
            _read_json(generation) if generation.exists() else {}
        )
        languages = [name for name in talker_config["codec_language_id"] if "dialect" not in name]
        self._languages = {language_code(name) or name: name for name in languages}
        self.cloning_advice = _suggest_checkpoint("Base")
        self.speaker_advice = "" if self._task == "CustomVoice" else _suggest_checkpoint("CustomVoice")
        self.capabilities = TTSCapabilities(
            supported_speakers=("default",)
            if self._task == "VoiceDesign"
            else tuple(talker_config.get("spk_id") or ()),
            supported_languages=tuple(self._languages),
            codec_frame_rate=self.engine.frame_rate,
            precomputed_speakers=tuple(self._profiles),
            reference_audio=self._task == "Base",
            embedding_length=self.talker.width if self._task == "Base" else None,
            # The small model was not trained on instructions.
            instructions=self._task != "Base" and config["tts_model_size"] != "0b6",
        )

    def check_task(self, request: SpeechRequest) -> None:
        if request.task_type not in (None, self._task):
            raise unsupported_field(
                "task_type", f"This checkpoint does {self._task}. {_suggest_checkpoint(request.task_type)}"
            )
        # A clone is refused later, with a more exact error.
        clones = request.ref_audio is not None or request.speaker_embedding is not None
        if self._task == "VoiceDesign" and not (request.instructions or "").strip() and not clones:
            raise invalid_field(
                "instructions", f"Describe the voice to design. {_suggest_checkpoint('CustomVoice')}"
            )

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        super().check(request, voice)
        if self._task != "Base":
            if request.x_vector_only_mode:
                raise unsupported_field(
                    "x_vector_only_mode", f"This model cannot clone a voice. {self.cloning_advice}"
                )
        elif voice.name is None and voice.sample is None and voice.embedding is None:
            problem = "This model only clones: send `ref_audio` or `speaker_embedding`, or name an upload."
            raise invalid_field("voice", f"{problem} {_suggest_checkpoint('CustomVoice')}")
        elif request.ref_audio is not None and not (
            (voice.ref_text or "").strip() or request.x_vector_only_mode
        ):
            raise invalid_field(
                "ref_text", "Send what `ref_audio` says, or set `x_vector_only_mode` to true."
            )

    def utterance(self, request: SpeechRequest, voice: Voice, text: str) -> Utterance:
        voice = self._profiles.get(voice.name or "", voice)
        reference: Qwen3Reference = voice.features or Qwen3Reference(voice.embedding)
        if request.x_vector_only_mode:
            reference = Qwen3Reference(reference.xvector)
        language = self._languages.get(language_code(request.language) or "")
        speaker: int | Qwen3Reference = reference
        if self._task == "CustomVoice":
            speaker = self._talker_config["spk_id"][voice.name]
            if language in (None, "chinese"):
                language = self._talker_config["spk_is_dialect"].get(voice.name) or language
        instructions = (request.instructions or "").strip() if self.capabilities.instructions else None
        prefix = self._prompt_builder.prefix(
            instructions, self._talker_config["codec_language_id"].get(language), speaker
        )
        whole_text_first = (
            self._task != "Base" if request.non_streaming_mode is None else request.non_streaming_mode
        )
        params = apply_extra_params(self.default_params, request)
        return self._prompt_builder.utterance(
            prefix, text, reference, (voice.ref_text or "").strip(), whole_text_first, params
        )

    def is_unconditioned(self, voice: Voice) -> bool:
        return self._task == "VoiceDesign"

    def features_of(self, frames: NDArray[np.float32]) -> Generator[Call, Any, Qwen3Reference]:
        codec_state = yield Call(self.codec.codec_state, torch.from_numpy(frames))
        return Qwen3Reference(frames=frames, codec_state=codec_state)


def load(spec: ModelSpec) -> Qwen3TTS:
    return load_frame_adapter(Qwen3TTS, spec, fetch(spec), Options)


def _suggest_checkpoint(task: str | None) -> str:
    purpose = {"CustomVoice": "built-in speakers", "VoiceDesign": "a described voice", "Base": "cloning"}
    return f"For {purpose[task or '']}, serve Qwen/Qwen3-TTS-12Hz-1.7B-{task}."


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
