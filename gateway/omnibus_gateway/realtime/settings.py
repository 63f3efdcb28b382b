"""Defines a session's settings, and how an update merges into them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from omnibus.errors import format_list, invalid_field, unsupported_field, validate_fields
from omnibus.formats import AudioFormat, get_audio_format
from omnibus.protocol.json_values import MAX_TEXT_BYTES
from omnibus.protocol.kinds import OPENAI_TRANSCRIBERS_WITHOUT_VAD
from omnibus.protocol.requests.base import (
    FREE_FORM,
    MAX_PROMPT_CHARACTERS,
    Name,
    Request,
    SampleRate,
    Speed,
    unwrap_voice_id,
)
from omnibus.protocol.requests.turns import TurnDetectionFields
from omnibus.protocol.subjects import MAX_NAME_LENGTH
from omnibus_gateway.dispatch.speech_plan import OPENAI_PCM_RATE

_FORMAT_NAMES = {"audio/pcm": "pcm", "audio/pcmu": "mulaw", "audio/pcma": "alaw"}
_SWITCHES = ("turn_detection", "transcription")  # Null turns these off, and resets a setting within them.

# A string with a limit is also checked for half of a surrogate pair, which no worker could be sent.
LongText = Annotated[str, Field(max_length=MAX_TEXT_BYTES)]
_ModelName = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
_Language = Annotated[str, Field(max_length=64)]


class _Section(Request):
    """Refuses an unknown key, since the client would believe that it had taken effect."""

    ignored: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, fields: Any) -> Any:
        for key, value in fields.items() if isinstance(fields, dict) else ():
            is_off = value is None or value is False or value == []
            if not (is_off or key in cls.model_fields or key in cls.ignored):
                raise unsupported_field(
                    key[:80], f"This is not served. Leave it out, or use: {format_list(cls.model_fields)}."
                )
        return fields


class Format(_Section):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: SampleRate = None

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        if self.rate not in (None, self.sample_rate):
            raise ValueError(f"{self.type} is always {self.sample_rate} Hz. Leave `rate` out.")
        return self

    @property
    def encoding(self) -> AudioFormat:
        return get_audio_format(_FORMAT_NAMES[self.type])

    @property
    def sample_rate(self) -> int:
        return self.encoding.fixed_rate or self.rate or OPENAI_PCM_RATE

    def describe(self) -> dict[str, Any]:
        return {"type": self.type} | ({} if self.encoding.fixed_rate else {"rate": self.sample_rate})


class Transcription(_Section):
    model: _ModelName = ""
    language: _Language | None = None
    languages: list[_Language] = []
    prompt: str = Field(default="", max_length=MAX_PROMPT_CHARACTERS // 2)
    keywords: list[Annotated[str, Field(max_length=100)]] = Field(default=[], max_length=150)
    delay: Literal["minimal", "low", "medium", "high", "xhigh"] | None = None

    @property
    def request_fields(self) -> dict[str, Any]:
        """With several languages, the transcriber detects which is spoken."""
        language = self.language or (self.languages[0] if len(self.languages) == 1 else None)
        return {"language": language, "prompt": f"{self.prompt} {', '.join(self.keywords)}".strip()}


class TurnDetection(TurnDetectionFields, _Section):
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: int | None = Field(default=None, ge=500, le=120_000)

    @property
    def request_fields(self) -> dict[str, Any]:
        return self.model_dump(include=set(TurnDetectionFields.model_fields))

    def describe(self) -> dict[str, Any]:
        if self.type == "server_vad":
            return self.model_dump(exclude={"eagerness"})
        always = {"type", "eagerness", "create_response", "interrupt_response"}
        return self.model_dump(include=always | self.model_fields_set)


class AudioInput(_Section):
    ignored = ("noise_reduction",)

    format: Format = Format()
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = TurnDetection()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        """Here null turns a feature off."""
        return fields


class AudioOutput(_Section):
    format: Format = Format()
    voice: Annotated[LongText, BeforeValidator(unwrap_voice_id)] = "default"
    speed: Speed = 1.0


class _Audio(_Section):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class Tool(Request):
    type: Literal["function"] = "function"
    name: Name
    description: LongText | None = None
    parameters: Annotated[dict[str, Any] | None, FREE_FORM] = None


class _ForcedTool(Request):
    type: Literal["function"]
    name: Name


class _TokenLimits(_Section):
    post_instructions: PositiveInt | None = Field(default=None, lt=2**31)


class Retention(_Section):
    type: Literal["retention_ratio"] = "retention_ratio"
    # After a cut the whole history is prefilled again, so cuts should be rare.
    retention_ratio: float = Field(default=0.5, ge=0, le=1)
    token_limits: _TokenLimits = _TokenLimits()


def _one_modality(modalities: list[str]) -> list[str]:
    return ["audio" if "audio" in modalities else "text"]


class Settings(_Section):
    ignored = ("tracing", "reasoning", "id", "object", "expires_at")

    type: Literal["realtime", "transcription"] = "realtime"
    model: _ModelName = ""
    instructions: LongText = ""
    output_modalities: Annotated[
        list[Literal["text", "audio"]], Field(min_length=1), AfterValidator(_one_modality)
    ] = ["audio"]
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | Literal["inf"] = "inf"
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _ForcedTool = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] | Retention = "auto"
    audio: _Audio = _Audio()

    def merged(self, update: Any) -> Self:
        """Return the settings after an update. What it leaves out keeps its value."""
        if not isinstance(update, dict):
            raise invalid_field("session", "This must be an object.")
        return validate_fields(type(self), _merge(self.model_dump(exclude_unset=True), update))

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def retention(self) -> Retention | None:
        if self.truncation == "disabled":
            return None
        return Retention() if self.truncation == "auto" else self.truncation

    @property
    def transcription(self) -> Transcription | None:
        """Return the settings of the transcripts that the client wants, if it wants any."""
        return self.audio.input.transcription or (Transcription() if self.type == "transcription" else None)

    @property
    def turn_detection(self) -> TurnDetection | None:
        heard = self.audio.input
        is_default = self.type == "transcription" and "turn_detection" not in heard.model_fields_set
        has_no_vad = heard.transcription and heard.transcription.model in OPENAI_TRANSCRIBERS_WITHOUT_VAD
        return None if is_default and has_no_vad else heard.turn_detection

    def describe(self) -> dict[str, Any]:
        """Return the settings as `session.updated` echoes them."""
        heard = {
            "format": self.audio.input.format.describe(),
            "transcription": self.transcription and self.transcription.model_dump(exclude_defaults=True),
            "turn_detection": self.turn_detection and self.turn_detection.describe(),
        }
        if self.type == "transcription":
            return {"object": "realtime.transcription_session", "type": self.type, "audio": {"input": heard}}
        spoken = self.audio.output.model_dump() | {"format": self.audio.output.format.describe()}
        fields = self.model_dump(exclude={"audio"}, exclude_none=True)
        return {"object": "realtime.session", **fields, "audio": {"input": heard, "output": spoken}}


def _merge(old: dict[str, Any], update: dict[str, Any], null_resets: bool = False) -> dict[str, Any]:
    merged = dict(old)
    for key, value in update.items():
        if isinstance(value, dict) and key in ("audio", "input", "output", *_SWITCHES):
            section = old.get(key) or {}
            keeps_type = value.get("type") in (None, section.get("type") or TurnDetection().type)
            merged[key] = _merge(section if keeps_type else {}, value, key in _SWITCHES)
        elif value is not None or null_resets or key in _SWITCHES:
            merged[key] = value
    return merged
