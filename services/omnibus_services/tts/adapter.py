"""Defines the interface that every TTS family implements."""

import os
import re
from abc import ABC, abstractmethod

from omnibus.errors import format_list, quote_text, unsupported_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.runtime.jobs import Job, Listener
from omnibus_services.runtime.scheduler import HEADROOM_SECONDS, MAX_CALL_SECONDS
from omnibus_services.runtime.service import NextInput
from omnibus_services.text.languages import language_code
from omnibus_services.text.phrases import NO_TAGS
from omnibus_services.text.spellers import spell_by_language
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import HasVoices, TTSCapabilities, Voice

__all__ = ["TTSAdapter", "TTSCapabilities", "Voice"]


class TTSAdapter(HasVoices, ABC):
    """An adapter warms its model up in its constructor, and the worker is ready only after that."""

    threads: int = 1
    max_jobs: int = 8
    cache_slots: int | None = None  # The model has memory for this many jobs, if it limits them.
    max_call_seconds: float = MAX_CALL_SECONDS
    headroom: float = HEADROOM_SECONDS
    tags: str = NO_TAGS  # This regex, which has no groups, matches the tags that steer the model.
    pause_tags: str = NO_TAGS  # This matches those of them that ask for a pause.
    spell = staticmethod(spell_by_language)  # This writes out the numbers of a sentence, given its language.
    max_sentence_bytes: int | None = None  # A longer sentence is spoken in parts.
    reads_text = True  # A model that answers its input, or makes a sound of it, has no marks or word times.
    levelled = False  # If true, `speak` brings its voices to `TARGET_LUFS`, and the stage limits their peaks.

    def check_task(self, request: SpeechRequest) -> None:
        """Refuse an unsupported task before the voice is looked up, since that would fail less clearly."""
        if request.task_type == "VoiceDesign" and not self.capabilities.instructions:
            raise unsupported_field(
                "task_type", "This model takes no instructions, so it cannot design a voice."
            )

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        """Refuse what the model cannot do. This runs on the event loop, before the request queues."""
        for field in () if self.reads_text else ("word_timestamps", "allow_voice_tags", "ssml"):
            if getattr(request, field):
                raise unsupported_field(
                    field, "This model does not read its input aloud. Leave the field out."
                )
        if request.spoken_opening and not (self.is_unconditioned(voice) or request.has_voice_marks):
            raise unsupported_field(
                "opening", "Its frames keep only a voice that a model samples. Leave it out."
            )
        languages = self.capabilities.supported_languages
        if language_code(request.language) not in (None, *languages):
            raise unsupported_field(
                "language",
                f"This model speaks {format_list(languages)}, not {quote_text(request.language or '')}.",
            )

    def check_ipa(self, voice: Voice, ipa: str) -> None:
        """Refuse a pronunciation that the voice cannot say. A model without phonemes says the word."""
        return

    def is_unconditioned(self, voice: Voice) -> bool:
        """Return whether the model would sample a new voice for each segment."""
        return False

    def leading_tags(self, text: str) -> str:
        """Return the tags that stand before the first word."""
        leading = re.match(rf"(?:\s*(?:{self.tags}))*", text)
        return leading[0] if leading else ""

    def starts_with_pause(self, text: str) -> bool:
        return bool(re.search(self.pause_tags, self.leading_tags(text)))

    def script(
        self, request: SpeechRequest, voice: Voice, text: str, next_input: NextInput | None = None
    ) -> Script:
        language = self.language(request, voice) if request.normalize else None
        return Script(
            text,
            next_input,
            language,
            self.tags,
            self.spell,
            self.max_sentence_bytes,
            marks=self.reads_text,
            voice_marks=request.has_voice_marks,
            ssml=request.ssml,
        )

    def prepare_transcript(self, transcript: str) -> str:
        """Rewrite `ref_text` as the model expects it. This runs once a request, off the device thread."""
        return transcript

    def own_speed(self, request: SpeechRequest) -> float:
        """Return the factor of `speed` that the model applies itself. The stage applies the rest."""
        return 1

    def min_first_seconds(self, request: SpeechRequest) -> float:
        """Return how much audible audio the first chunk must have."""
        return 0

    @abstractmethod
    def language(self, request: SpeechRequest, voice: Voice) -> str:
        """Return the code of the language in which numbers and abbreviations are read."""

    @abstractmethod
    def sample_rate(self, voice: Voice) -> int:
        """Return the model's native sample rate."""

    @abstractmethod
    def speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        """Yield mono float32 `Audio` at the model's native rate and its `own_speed`, then an `End`."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
