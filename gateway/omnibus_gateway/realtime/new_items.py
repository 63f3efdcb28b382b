"""Builds items from what a client has sent."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from omnibus.errors import invalid_field, unsupported_field
from omnibus_gateway.dispatch.media import decode_data_uri
from omnibus_gateway.realtime.events import ItemReference, NewCall, NewItem, NewMessage, NewOutput, NewPart
from omnibus_gateway.realtime.input_buffer import InputBuffer, decode_audio
from omnibus_gateway.realtime.items import FunctionCall, FunctionOutput, Item, Message, Part
from omnibus_gateway.realtime.outbox import new_id
from omnibus_gateway.realtime.state import SessionState
from omnibus_gateway.realtime.user_turn import UserTurn

_Recordings = list[tuple[UserTurn, int]]  # Each recording has its length in milliseconds.


@asynccontextmanager
async def build_items(
    state: SessionState, sent: list[NewItem]
) -> AsyncIterator[tuple[list[Item], _Recordings]]:
    """Yield the items, and their recordings, whose transcription stops if the block fails."""
    recordings: _Recordings = []
    try:
        yield [await _build_item(state, item, recordings) for item in sent], recordings
    except BaseException:
        for turn, _ in recordings:
            turn.abandon()
        raise


async def _build_item(state: SessionState, sent: NewItem, recordings: _Recordings) -> Item:
    item_id = sent.id or new_id("item")
    match sent:
        case ItemReference():
            return state.conversation.find(item_id, "input")
        case NewCall():
            call_id = sent.call_id or new_id("call")
            return FunctionCall(id=item_id, call_id=call_id, name=sent.name, arguments=sent.arguments)
        case NewOutput():
            return FunctionOutput(id=item_id, call_id=sent.call_id, output=sent.output)
        case NewMessage():
            message = Message(id=item_id, role=sent.role, content=[])
            for part in sent.content:
                await _add_part(state, message, part, recordings)
            return message


async def _add_part(state: SessionState, message: Message, part: NewPart, recordings: _Recordings) -> None:
    allowed = {"user": "input_", "system": "input_text", "assistant": "output_"}[message.role]
    if not part.type.startswith(allowed):
        raise invalid_field("content", f"A message of the {message.role} cannot hold {part.type}.")
    text = part.text if part.type.endswith("text") else part.transcript
    if part.type == "input_image":
        model = state.models.known(state.settings)
        if not (model and model.is_omni):
            raise unsupported_field("content", "This model takes no images. Leave them out.")
        file = await asyncio.to_thread(decode_data_uri, part.image_url, "image_url", "image/png")
        message.content.append(Part(part.type, file=file))
    elif part.type == "input_audio" and part.audio:
        audio_format = state.settings.audio.input.format
        buffer = InputBuffer(audio_format.sample_rate)
        buffer.append(await decode_audio(part.audio, audio_format))
        recordings.append((turn := UserTurn(state, buffer, 0, message), buffer.end_ms))
        turn.end(buffer.end_ms)
    elif text is None:
        needed = "text" if part.type.endswith("text") else "transcript"
        raise invalid_field("content", f"A part of the type {part.type} needs `{needed}`.")
    else:
        message.content.append(Part(part.type, text))
