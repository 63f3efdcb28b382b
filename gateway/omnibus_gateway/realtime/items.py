"""Defines the items of a conversation."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from omnibus import OmnibusError
from omnibus_gateway.realtime.outbox import new_id
from omnibus_gateway.realtime.spoken_text import SpokenText


@dataclass(eq=False)
class Part:
    type: str
    text: str | None = None  # For audio this is the transcript, once it is known.
    file: bytes | None = None  # A recording or an image is kept only for a model that takes it itself.
    transcribing: asyncio.Task[None] | None = None  # This sets `text`, or else `error`.
    error: OmnibusError | None = None

    def describe(self) -> dict[str, Any]:
        if self.type == "input_image":
            return {"type": self.type}
        return {"type": self.type, "transcript" if self.type.endswith("audio") else "text": self.text}


@dataclass(eq=False, kw_only=True)
class Message:
    role: str
    content: list[Part]
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    speech: SpokenText | None = None  # An answer that was spoken has this.

    def describe(self) -> dict[str, Any]:
        content = [part.describe() for part in self.content]
        return _describe(self, "message", role=self.role, content=content)

    def truncate(self, seconds: float) -> None:
        """Keep only the words of a spoken answer that its first `seconds` hold."""
        if self.speech:
            self.speech.stopped_at = seconds
            self.content[0].text = self.speech.heard


@dataclass(eq=False, kw_only=True)
class FunctionCall:
    call_id: str
    name: str
    arguments: str
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"

    def describe(self) -> dict[str, Any]:
        return _describe(
            self, "function_call", call_id=self.call_id, name=self.name, arguments=self.arguments
        )


@dataclass(eq=False, kw_only=True)
class FunctionOutput:
    call_id: str
    output: str
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"

    def describe(self) -> dict[str, Any]:
        return _describe(self, "function_call_output", call_id=self.call_id, output=self.output)


Item = Message | FunctionCall | FunctionOutput


def _describe(item: Item, item_type: str, **fields: Any) -> dict[str, Any]:
    return {"id": item.id, "object": "realtime.item", "type": item_type, "status": item.status, **fields}


def has_role(item: Item, role: str) -> bool:
    return isinstance(item, Message) and item.role == role


def parts_of(items: list[Item]) -> list[Part]:
    return [part for item in items if isinstance(item, Message) for part in item.content]


def num_characters(item: Item) -> int:
    if isinstance(item, Message):
        return sum(len(part.text or "") for part in item.content)
    return len(item.arguments if isinstance(item, FunctionCall) else item.output)


def num_file_bytes(item: Item) -> int:
    return sum(len(part.file or b"") for part in item.content) if isinstance(item, Message) else 0


async def wait_for_transcripts(items: list[Item]) -> None:
    """Wait for the transcripts that a thinker needs. Cancelling this leaves them under way."""
    if pending := [part.transcribing for part in parts_of(items) if part.transcribing and not part.file]:
        await asyncio.wait(pending)
