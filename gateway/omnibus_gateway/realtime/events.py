"""Defines the schemas of the events that a client sends, but for its settings."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, NonNegativeInt, Tag

from omnibus.protocol.requests.base import Request
from omnibus_gateway.realtime.settings import LongText

_Id = Annotated[str, Field(min_length=1, max_length=256)]


class NewPart(Request):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: LongText | None = None
    transcript: LongText | None = None
    audio: str | None = None
    image_url: str = ""


class NewMessage(Request):
    id: _Id | None = None
    role: Literal["system", "user", "assistant"] = "user"
    content: list[NewPart] = Field(max_length=64)


class NewCall(Request):
    id: _Id | None = None
    call_id: _Id | None = None
    name: _Id
    arguments: LongText


class NewOutput(Request):
    id: _Id | None = None
    call_id: _Id
    output: LongText


class ItemReference(Request):
    id: _Id


def _item_type(item: Any) -> str | None:
    return str(item.get("type") or "message") if isinstance(item, dict) else None


NewItem = Annotated[
    Annotated[NewMessage, Tag("message")]
    | Annotated[NewCall, Tag("function_call")]
    | Annotated[NewOutput, Tag("function_call_output")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(
        _item_type,
        custom_error_type="item_type",
        custom_error_message="An item's `type` is message, function_call or function_call_output.",
    ),
]


class CreateItem(Request):
    item: NewItem
    previous_item_id: _Id | None = None


class NameItem(Request):
    item_id: _Id


class TruncateItem(NameItem):
    content_index: Literal[0] = 0
    audio_end_ms: NonNegativeInt = Field(lt=2**53)


class ResponseFields(Request):
    """A response's other fields override the session's settings."""

    conversation: Literal["auto", "none"] = "auto"
    input: list[NewItem] | None = None
    metadata: dict[str, Any] | None = None

    @property
    def text(self) -> str | None:
        """Return the input, if it is nothing but text."""
        parts = [part for item in self.input or () if isinstance(item, NewMessage) for part in item.content]
        only_messages = self.input and all(isinstance(item, NewMessage) for item in self.input)
        if only_messages and all(part.type == "input_text" for part in parts):
            return "\n".join(part.text or "" for part in parts)
        return None
