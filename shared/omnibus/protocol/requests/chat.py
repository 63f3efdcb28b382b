"""Defines the request schema of the `thinker` and `pipeline` stages."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from omnibus.errors import invalid_field, unsupported_field, validate_fields
from omnibus.protocol.json_values import MAX_TEXT_BYTES, text_size, too_much_text
from omnibus.protocol.requests.base import (
    FREE_FORM,
    Name,
    Request,
    SampleRate,
    SampleType,
    Seed,
    Speed,
    unwrap_voice_id,
)
from omnibus.protocol.requests.decoders import ImageDecodingFields

_OFF: tuple[Any, ...] = (False, [], "none")
# These tables map each field that would change the answer to its neutral values, which are accepted. No reply
# frame can carry what the first table's fields ask for.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "echo"), _OFF),
    **dict.fromkeys(("functions", "function_call", "web_search_options"), _OFF),
}
# Only an upstream server that requests are proxied to can honour these fields.
CONSTRAINTS: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    **dict.fromkeys(("length_penalty", "repeat_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("structured_outputs", "json_schema", "grammar", "bad_words", "allowed_token_ids"), _OFF),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _OFF),
    **dict.fromkeys(("min_tokens", "stop_token_ids", "include_stop_str_in_output"), _OFF),
    **dict.fromkeys(("chat_template", "continue_final_message", "documents", "truncate_prompt_tokens"), _OFF),
    **dict.fromkeys(("use_beam_search", "mirostat", "dry_multiplier", "xtc_probability"), _OFF),
}
_UNSUPPORTED_FOR_IMAGES: dict[str, tuple[Any, ...]] = {
    "num_outputs_per_prompt": (1,),
    "negative_prompt": ("",),
}


class TextPart(Request):
    type: Literal["text"] = "text"
    text: str


class _RefusalPart(Request):
    """An earlier answer of one of OpenAI's models, which is read as text."""

    type: Literal["refusal"]
    refusal: str


class InputAudio(Request):
    data: bytes = Field(strict=True, description="The bytes of an audio file.")


class AudioPart(Request):
    type: Literal["input_audio"] = "input_audio"
    input_audio: InputAudio


class InputImage(Request):
    data: bytes = Field(strict=True, description="The bytes of an image file.")


class ImagePart(Request):
    type: Literal["input_image"] = "input_image"
    input_image: InputImage


ContentPart = TextPart | AudioPart | ImagePart


def _as_parts(content: Any) -> Any:
    if isinstance(content, list):
        return list(map(_as_part, content))
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_part(part: Any) -> Any:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "refusal"}:
            raise ValueError("A part of type refusal needs its text as `refusal`.")
        # Pydantic's own error would quote the type whole, however large.
        case dict() if part.get("type") not in ("text", "input_audio", "input_image"):
            raise ValueError(
                "A part's `type` must be text, input_audio or input_image (image_url over HTTP)."
            )
    return part


class _Function(Request):
    name: str
    arguments: str = ""


class ToolCall(Request):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class Message(Request):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[ContentPart, Field(discriminator="type")]],
        BeforeValidator(_as_parts, json_schema_input_type=str | list[ContentPart | _RefusalPart]),
    ] = []
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_refusal(cls, fields: Any) -> Any:
        match fields:
            case {"refusal": str(text)} if text and not fields.get("content"):
                return fields | {"content": text}
        return fields

    def to_text_message(self) -> dict[str, Any]:
        """Return the message with plain text content, which every chat template and server accepts."""
        text = "\n".join(part.text for part in self.content if isinstance(part, TextPart))
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": text}


def _as_stops(stop: Any) -> Any:
    return ([stop] if stop else []) if isinstance(stop, str) else stop


_Penalty = Annotated[float | None, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class GenerationFields(Request):
    """The settings of text generation. An absent sampling parameter takes the model's default."""

    max_tokens: int | None = Field(
        default=None,
        ge=1,
        lt=2**31,
        validation_alias=AliasChoices("max_completion_tokens", "max_tokens"),
        description="The default is the model's own limit, or else its context length.",
    )
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31, description="0 and -1 mean no limit.")
    min_p: float | None = Field(default=None, ge=0, le=1)
    frequency_penalty: _Penalty = None
    presence_penalty: _Penalty = None
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default={}, max_length=24_000)
    seed: Seed = None
    stop: Annotated[
        list[_Stop], Field(max_length=16), BeforeValidator(_as_stops, json_schema_input_type=str | list[str])
    ] = []
    ignore_eos: bool = Field(
        default=False, description="Keep generating until `max_tokens`, as a benchmark needs."
    )
    tools: Annotated[list[dict[str, Any]], FREE_FORM] = []
    tool_choice: Annotated[Name | dict[str, Any], FREE_FORM] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[Literal["enable_thinking", "skip_reasoning"], bool] = {}

    @model_validator(mode="before")
    @classmethod
    def _merge_token_limits(cls, fields: Any) -> Any:
        """Give both names one value, since the unused one stays as an extra and wins when forwarded."""
        if isinstance(fields, dict) and fields.get("max_completion_tokens") is not None:
            return fields | {"max_tokens": fields["max_completion_tokens"]}
        return fields


_Voice = Annotated[Name | None, BeforeValidator(unwrap_voice_id)]


class AudioSettings(Request):
    voice: _Voice = None
    format: Name = Field(
        default="wav", description="This applies only over HTTP, since frames hold raw samples."
    )


class SpeechOutputFields(Request):
    """The settings that decide whether and how the answer is spoken."""

    modalities: list[Literal["text", "audio", "image"]] | None = Field(default=None, min_length=1)
    audio: AudioSettings = AudioSettings()
    voice: _Voice = Field(default=None, validation_alias=AliasChoices("voice", "speaker"))
    language: str | None = Field(default=None, max_length=64)
    instructions: str | None = Field(default=None, max_length=4096)
    speed: Speed = 1.0
    sample_rate: SampleRate = None
    dtype: SampleType = "float32"
    sampling_params_list: Annotated[list[dict[str, Any]] | None, FREE_FORM] = Field(
        default=None,
        description="The first entry is the thinker's sampling parameters. No later stage samples tokens.",
    )

    @property
    def chosen_voice(self) -> str | None:
        return self.audio.voice or self.voice

    def wants(self, modality: str, by_default: bool = False) -> bool:
        """Return whether the answer should include `modality`.

        vLLM-Omni's clients, which are recognised by their fields, expect every modality by default.
        """
        if self.modalities:
            return modality in self.modalities
        return by_default or self.voice is not None or self.sampling_params_list is not None


def merge_extra_body(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a copy with the fields of `extra_body`, a key that vLLM-Omni's clients send as it is."""
    extra = fields.get("extra_body")
    return (extra if isinstance(extra, dict) else {}) | {
        key: value for key, value in fields.items() if value is not None
    }


class ChatRequest(GenerationFields, SpeechOutputFields, ImageDecodingFields):
    """A request to the `thinker` or the `pipeline` stage."""

    model_config = ConfigDict(extra="allow")  # Extras are kept so that they can be refused.
    __pydantic_extra__: dict[str, Annotated[Any, FREE_FORM]] = Field(init=False)

    messages: list[Message] = Field(min_length=1)
    codes: bool = Field(
        default=False, description="Whether a thinker sends its speech and images as `codes` frames."
    )
    word_timestamps: bool = Field(
        default=False,
        description="Whether a stack's pipeline also sends the times of the words that it speaks.",
    )
    conversation_id: Name | None = Field(
        default=None,
        description="A thinker on a CPU reuses the memory of this conversation's earlier prompt.",
    )
    stream_interval: int = Field(
        default=1, ge=1, le=256, description="A thinker may hold its text back until it has this many tokens."
    )

    @model_validator(mode="before")
    @classmethod
    def _read_vllm_omni_image_fields(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            fields = merge_extra_body(fields)
        match fields:
            case {"width": int(width), "height": int(height)} if not fields.get("size"):
                return fields | {"size": f"{width}x{height}"}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _merge_first_sampling_params(cls, fields: Any) -> Any:
        match fields:
            case {"sampling_params_list": [dict(first), *_]}:
                return first | {key: value for key, value in fields.items() if value is not None}
        return fields

    @classmethod
    def parse(cls, fields: Any) -> Self:
        if text_size(fields) > MAX_TEXT_BYTES:
            raise too_much_text("messages")
        request = validate_fields(cls, fields)
        request._refuse(_UNSUPPORTED)
        if "image" in (request.modalities or ()):
            request._refuse(_UNSUPPORTED_FOR_IMAGES | ({} if request.size else {"width": (), "height": ()}))
        if any(
            not isinstance(tool.get("function"), dict) or "name" not in tool["function"]
            for tool in request.tools
        ):
            raise invalid_field(
                "tools", "Each is {type: function, function: {name, description, parameters}}."
            )
        if any(message.role in ("user", "system") and not message.content for message in request.messages):
            raise invalid_field("messages", "A message of the user or the system needs `content`.")
        return request

    @property
    def audio_parts(self) -> list[AudioPart]:
        return [part for message in self.messages for part in message.content if isinstance(part, AudioPart)]

    @property
    def template_kwargs(self) -> dict[Literal["enable_thinking", "skip_reasoning"], bool]:
        """Return `chat_template_kwargs`, with thinking off if `reasoning_effort` asks for none."""
        if (self.model_extra or {}).get("reasoning_effort") == "none":
            return {"enable_thinking": False, **self.chat_template_kwargs}
        return self.chat_template_kwargs

    def refuse_images(self) -> None:
        """Refuse image input and output, for a model that supports neither."""
        if any(isinstance(part, ImagePart) for message in self.messages for part in message.content):
            raise unsupported_field("messages", "This model takes no images. Leave them out.")
        if "image" in (self.modalities or ()):
            raise unsupported_field("modalities", "This model makes no images. Ask for text or audio.")

    def refuse_constraints(self) -> None:
        self._refuse(CONSTRAINTS)

    def _refuse(self, neutral_values: dict[str, tuple[Any, ...]]) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in neutral_values and value not in neutral_values[name]:
                raise unsupported_field(
                    name, "This would change the answer, and is not served. Leave it out."
                )
