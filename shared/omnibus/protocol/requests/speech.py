"""Defines the request schema of the `tts` stage."""

from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from omnibus.protocol.requests.base import (
    UNBATCH_EMBEDDING,
    Name,
    Request,
    SampleRate,
    SampleType,
    Seed,
    Speed,
    Volume,
    voice_name,
)
from omnibus.protocol.tensors import Tensor

MAX_INPUT_CHARACTERS = 100_000
MAX_OPENING_PIECES, MAX_OPENING_CHARACTERS = 8, 1024
MAX_SPOKEN_CHARACTERS, MAX_OPENING_SECONDS = 4096, 120
MAX_DURATION_SECONDS = 300
SECOND_RECORDINGS = ("ref_audio_2", "emo_audio")
# To ignore one of these fields would give other audio than was asked for, so a model takes it or refuses it.
EXTRA_FIELDS = ("ambient_sound", "duration_seconds", *SECOND_RECORDINGS)
_MAX_NUMBERS = 64


def _check_setting(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """The union's own error would name only its first member."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"Send a boolean, a number, a text, or up to {_MAX_NUMBERS} numbers.") from None


_Numbers = Annotated[list[float], Field(max_length=_MAX_NUMBERS)]
_Setting = Annotated[bool | float | str | _Numbers | None, WrapValidator(_check_setting)]


class VoiceAlias(Request):
    """A voice, and a factor on `speed` that goes with it."""

    voice: Name
    rate: Speed = 1.0


class SpeechFields(Request):
    """The fields of a speech request that HTTP and NATS share."""

    input: str = Field(max_length=MAX_INPUT_CHARACTERS, description="The text to speak.")
    voice: str | None = Field(
        default=None,
        validation_alias=AliasChoices("voice", "speaker"),
        description="One of the model's voices, in any case. `default`, or no value, selects the first.",
    )
    instructions: str | None = Field(
        default=None,
        max_length=4096,
        description="How to speak. A model that takes no instructions ignores them.",
    )
    ambient_sound: str | None = Field(
        default=None,
        max_length=4096,
        description="The sound to make, for a model of sound effects. `input` may then be empty.",
    )
    duration_seconds: float | None = Field(
        default=None,
        gt=0,
        le=MAX_DURATION_SECONDS,
        description="How long the audio should be at speed 1, for a model that can aim at a length.",
    )
    speed: Speed = 1.0
    seed: Seed = None
    sample_rate: SampleRate = None
    language: str | None = Field(
        default=None,
        max_length=64,
        description="A name in English, or a code. `Auto`, or no value, selects the voice's language.",
    )
    normalize: bool = Field(
        default=True, description="False speaks Markdown and numbers as they are written."
    )
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None
    ref_text: str | None = Field(default=None, max_length=4096, description="The transcript of `ref_audio`.")
    speaker_embedding: Annotated[list[float] | None, UNBATCH_EMBEDDING] = Field(
        default=None, max_length=8192, description="A voice, for a model that takes an embedding."
    )
    x_vector_only_mode: bool = Field(
        default=False, description="Clone from the speaker embedding alone, without a transcript."
    )
    non_streaming_mode: bool | None = Field(
        default=None,
        description="Whether the model prefills a segment's whole text. It does not affect delivery.",
    )
    max_new_tokens: int | None = Field(
        default=None,
        ge=1,
        le=4096,
        description="The most codec frames to generate. The default follows from the text's length.",
    )
    initial_codec_chunk_frames: int | None = Field(
        default=None,
        ge=0,
        le=4096,
        description="The codec frames in the first chunk of audio. 0, or no value, means one.",
    )
    extra_params: dict[str, _Setting] = Field(
        default={}, max_length=64, description="The model's own settings, such as `temperature`."
    )
    word_timestamps: bool = Field(default=False, description="Also say when each word of `input` is spoken.")
    volume_multiplier: Volume = 1.0
    allow_voice_tags: bool = Field(
        default=False, description="Follow `[voice:NAME]` and `[rate:1.2]` in `input`."
    )
    ssml: bool = Field(default=False, description="`input` is SSML.")
    voice_aliases: dict[Name, Name | VoiceAlias] = Field(
        default={}, description="Further names for `voice` and `[voice:NAME]`, in any case."
    )

    @property
    def has_voice_marks(self) -> bool:
        """Return whether `input` may change the voice and the rate."""
        return self.allow_voice_tags or self.ssml

    @field_validator("voice", mode="before")
    @classmethod
    def _voice_name(cls, voice: Any) -> Any:
        return voice_name(voice)

    @field_validator("voice_aliases")
    @classmethod
    def _lower_aliases(cls, aliases: dict[str, Any]) -> dict[str, Any]:
        return {alias.lower(): target for alias, target in aliases.items()}

    @model_validator(mode="before")
    @classmethod
    def _lift_emo_audio(cls, fields: Any) -> Any:
        """vLLM-Omni's clients send this recording among the `extra_params`."""
        params = fields.get("extra_params") if isinstance(fields, dict) else None
        if not isinstance(params, dict) or "emo_audio" not in params:
            return fields
        rest = {key: value for key, value in params.items() if key != "emo_audio"}
        return fields | {"extra_params": rest, "emo_audio": fields.get("emo_audio") or params["emo_audio"]}


class SpokenText(Request):
    """A text and the frames in which a model spoke it, as a worker returns them."""

    text: str = Field(max_length=MAX_SPOKEN_CHARACTERS, pattern=r"\S")
    frames: Tensor = Field(description=f"float32, a row for each frame, up to {MAX_OPENING_SECONDS} s.")
    model: Name = Field(description="The model that made the frames, as its subject names it.")


# Choosing by type makes an error name the field at fault, and not the other member of the union.
_EarlierSpeech = Annotated[
    Annotated[str, Field(max_length=MAX_OPENING_CHARACTERS), Tag("text alone")]
    | Annotated[SpokenText, Tag("with frames")],
    Discriminator(lambda value: "text alone" if isinstance(value, str | bytes) else "with frames"),
]


class SpeechRequest(SpeechFields):
    """A request to the `tts` stage."""

    dtype: SampleType = "float32"
    ref_audio: bytes | None = Field(
        default=None, strict=True, description="The bytes of an audio file with the voice to clone."
    )
    ref_audio_2: bytes | None = Field(
        default=None, strict=True, description="The same, for the second speaker of a dialogue."
    )
    emo_audio: bytes | None = Field(
        default=None, strict=True, description="The bytes of an audio file with the emotion to copy."
    )
    opening: list[_EarlierSpeech] = Field(
        default=[],
        max_length=MAX_OPENING_PIECES,
        description="What a text's first requests said, so that this one keeps their sampled voice: the "
        "`opening` of the latest result, or else their `input`.",
    )

    @property
    def extra_fields(self) -> list[str]:
        """Return those of `EXTRA_FIELDS` that are set."""
        return [name for name in EXTRA_FIELDS if getattr(self, name) not in (None, "")]

    @property
    def spoken_opening(self) -> list[SpokenText]:
        """Return the parts of `opening` that come with their frames."""
        return [earlier for earlier in self.opening if isinstance(earlier, SpokenText)]
