"""A thinker whose codes go to their decoders as it writes them. All three have the model's name."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from omnibus import Audio, ChatRequest, Client, Codes, End, Image, OmnibusError
from omnibus.protocol.requests.decoders import ImageDecodingFields
from omnibus_services.pipeline.calling import call
from omnibus_services.pipeline.merging import merged
from omnibus_services.runtime.service import Frames

# The thinker's context is its only bound, so that no decoder holds the thinker up.
_Inbox = asyncio.Queue[Codes | None]


class FanOut:
    def __init__(self, model: str, client: Client) -> None:
        self._model = model
        self._client = client

    async def answer(self, request: ChatRequest, voice: dict[str, Any], must_paint: bool = True) -> Frames:
        """`voice` holds fields for the audio decoder. One that names a speaker wins over the thinker's.

        A caller who never named pictures does without them while their decoder has no worker.
        """
        inboxes = {"audio-decoder": _Inbox(), "image-decoder": _Inbox()}
        end, seconds, pictures = End(), 0.0, 0
        streams = (
            self._think(request, inboxes),
            self._speak(inboxes["audio-decoder"], voice),
            self._paint(inboxes["image-decoder"], request, must_paint),
        )
        async with aclosing(merged(*streams)) as frames:
            async for frame in frames:
                if isinstance(frame, End):
                    end = frame
                    continue
                if isinstance(frame, Image):
                    frame.index, pictures = pictures, pictures + 1
                seconds += frame.seconds if isinstance(frame, Audio) else 0
                yield frame
        end.usage.audio_seconds = seconds or None
        yield end

    async def silence(self, voice: dict[str, Any]) -> list[Audio]:
        """It costs the decoder nothing, and shows a wrong voice before the thinker starts."""
        async with aclosing(call(self._client, "audio-decoder", self._model, voice)) as frames:
            return [frame async for frame in frames if isinstance(frame, Audio)]

    async def _think(self, request: ChatRequest, inboxes: dict[str, _Inbox]) -> Frames:
        fields = request.model_dump() | {"codes": True}
        async with aclosing(call(self._client, "thinker", self._model, fields)) as frames:
            async for frame in frames:
                if isinstance(frame, Codes):
                    inboxes[frame.stage].put_nowait(frame)
                else:
                    yield frame
        for inbox in inboxes.values():
            inbox.put_nowait(None)

    async def _speak(self, inbox: _Inbox, voice: dict[str, Any]) -> Frames:
        while first := await inbox.get():
            named = voice.get("voice") or voice.get("ref_audio")
            fields = ({} if named else first.fields) | {key: value for key, value in voice.items() if value}
            speech = call(self._client, "audio-decoder", self._model, fields, _block(first, inbox))
            async with aclosing(speech):
                async for frame in speech:
                    if isinstance(frame, Audio):
                        yield frame

    async def _paint(self, inbox: _Inbox, request: ChatRequest, must: bool) -> Frames:
        settings = request.model_dump(include={"seed", *ImageDecodingFields.model_fields})
        while first := await inbox.get():
            codes = [code async for piece in _block(first, inbox) for code in piece]
            picture = call(
                self._client, "image-decoder", self._model, first.fields | settings | {"codes": codes}
            )
            try:
                async with aclosing(picture):
                    async for frame in picture:
                        if not isinstance(frame, End):
                            yield frame
            except OmnibusError as error:
                if must or error.code != "no_worker":
                    raise


async def _block(first: Codes, inbox: _Inbox) -> AsyncIterator[list[int]]:
    frame: Codes | None = first
    while frame:
        yield frame.codes
        frame = None if frame.last else await inbox.get()
