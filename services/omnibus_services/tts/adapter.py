"""What a TTS family provides: all that is particular to it, and nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from omnibus.errors import OmnibusError, listed, quoted
from omnibus.requests import SpeechRequest
from omnibus_services.runtime.jobs import Job, Listener
from omnibus_services.tts.script import Script


@dataclass(frozen=True)
class TTSCapabilities:
    """Published on the worker's card."""

    supported_speakers: tuple[str, ...]  # the first is the default
    supported_languages: tuple[str, ...]


class TTSAdapter(ABC):
    capabilities: TTSCapabilities
    threads: int
    max_jobs: int

    def check(self, request: SpeechRequest) -> None:
        """Refuse what the model cannot do. This runs on the event loop, before the request queues."""
        for name in ("ref_audio", "references", "speaker_embedding"):
            if getattr(request, name) is not None:
                message = f"{name}: This model cannot clone a voice. Name one of its own in `voice`."
                raise OmnibusError("unsupported", message, name)
        if request.word_timestamps:
            message = "word_timestamps: This model does not time words. Leave the field out."
            raise OmnibusError("unsupported", message, "word_timestamps")
        self.speaker(request)

    def speaker(self, request: SpeechRequest) -> str:
        """The request's voice, as the capabilities spell it."""
        speakers = self.capabilities.supported_speakers
        wanted = (request.voice or speakers[0]).casefold()
        for speaker in speakers:
            if speaker.casefold() == wanted:
                return speaker
        message = f"voice: There is no voice {quoted(request.voice or '')}. Choose from: {listed(speakers)}."
        raise OmnibusError("unknown_voice", message, "voice")

    @abstractmethod
    def sample_rate(self, request: SpeechRequest) -> int:
        """The model's own rate for this request."""

    @abstractmethod
    def speak(self, request: SpeechRequest, script: Script, listener: Listener) -> Job:
        """Yield mono float32 `Audio` at the model's own rate and pace, then an `End`."""
