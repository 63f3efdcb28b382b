"""The start of a text in an invented voice, from which the rest is cloned."""

from dataclasses import dataclass, field

from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import CodecFrame, CodecState
from omnibus_services.engine.runner.speech_engine import SpeechOutput
from omnibus_services.text.stream import join_sentences


@dataclass
class Opening:
    enough: float  # frames
    text: str = ""
    frames: list[CodecFrame] = field(default_factory=list)
    state: CodecState | None = None  # the codec's, until these frames have been made the reference

    @property
    def is_short(self) -> bool:
        return len(self.frames) < self.enough

    def key(self, request: SpeechRequest, text: str) -> tuple[str, ...]:
        """Stands for how this text would sound next."""
        return self.text, text, repr(request.model_dump(exclude={"input", "opening"}))

    def add(self, text: str, spoken: SpeechOutput) -> None:
        if not spoken.cut:  # a runaway's sound does not fit its words
            self.text, self.state = join_sentences(self.text, text), spoken.codec_state
            self.frames = self.frames + spoken.frames
