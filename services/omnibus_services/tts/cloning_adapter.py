"""Implements the base adapter of a family with no built-in voices, which samples a voice or clones one."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.runner.speech_engine import SpeechEngine
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.tts.frame_loader import load_precomputed_voices
from omnibus_services.tts.frame_options import ProfileOptions
from omnibus_services.tts.profiles import Profile, validate_tensor
from omnibus_services.voices.voice import ReferenceEncoder, TTSCapabilities, Voice


class CloningAdapter(FrameAdapter):
    needs_transcript = True
    only_clones = False  # If true, it has no voice without reference audio.

    def __init__(
        self,
        engine: SpeechEngine,
        cloner: ReferenceEncoder,
        languages: Iterable[str],
        instructions: bool = False,
    ) -> None:
        super().__init__(engine)
        self.cloner = cloner
        self._profiles: dict[str, Voice] = {}
        speakers = () if self.only_clones else ("default",)
        self.capabilities = TTSCapabilities(
            speakers, tuple(languages), engine.frame_rate, reference_audio=True, instructions=instructions
        )

    def add_profiles(self, options: ProfileOptions, model_type: str, codebook_sizes: list[int]) -> None:
        """Load the precomputed voices, and check their codes against the sizes of the codebooks."""

        def voice_from_profile(profile: Profile) -> Voice:
            frames = validate_tensor(profile, "ref_code", len(codebook_sizes))
            if frames.min() < 0 or (frames >= codebook_sizes).any():
                raise ValueError("its ref_code has codes that the codec lacks")
            if self.needs_transcript and not profile.ref_text:
                raise ValueError("it has no ref_text")
            return Voice(ref_text=profile.ref_text, features=frames)

        self.use_profiles(load_precomputed_voices(options, model_type, voice_from_profile))

    def use_profiles(self, profiles: dict[str, Voice]) -> None:
        self._profiles = profiles
        self.capabilities = replace(self.capabilities, precomputed_speakers=tuple(self._profiles))

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        if self.only_clones and voice.sample is None and voice.name not in self._profiles:
            raise invalid_field("ref_audio", "This model only clones. Send a sample, or name a stored voice.")
        super().check(request, voice)
        if self.is_unconditioned(voice) and (request.task_type == "Base" or request.ref_text):
            raise invalid_field(
                "ref_audio", "There is nothing to clone. Send a sample, or name a stored voice."
            )
        if request.task_type == "VoiceDesign" and not (request.instructions or "").strip():
            raise invalid_field("instructions", "Describe the voice to design.")
        if self.needs_transcript and request.x_vector_only_mode:
            raise unsupported_field(
                "x_vector_only_mode", "This model needs a sample's words. Send `ref_text`."
            )
        if self.needs_transcript and voice.sample is not None and not (voice.ref_text or "").strip():
            raise invalid_field("ref_text", "Send what the sample says.")

    def reference(self, request: SpeechRequest, voice: Voice) -> tuple[Any, str]:
        """Return the features of the voice to clone, or None, and the transcript of its reference audio."""
        voice = self._profiles.get(voice.name or "", voice)
        return voice.features, "" if request.x_vector_only_mode else (voice.ref_text or "").strip()

    def is_unconditioned(self, voice: Voice) -> bool:
        has_reference = voice.sample is not None or voice.features is not None or voice.name in self._profiles
        return not (self.only_clones or has_reference)
