"""Streams a thinker's codes to its audio and image decoders. All three stages have the same model name."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from omnibus import Audio, ChatRequest, Client, Codes, End, Image, OmnibusError
from omnibus.protocol.requests.decoders import ImageDecodingFields
from omnibus_services.pipeline.stage_call import call_stage
from omnibus_services.runtime.merge import merge_streams
from omnibus_services.runtime.service import Frames

# The queue is bounded only by the thinker's context, so that a slow decoder never stalls the thinker.
_CodeQueue = asyncio.Queue[Codes | None]


class FanOut:
    def __init__(self, model: str, client: Client) -> None:
        self._model = model
        self._client = client

    async def answer(
        self, request: ChatRequest, voice: dict[str, Any], require_images: bool = True
    ) -> Frames:
        """Stream the reply. `voice` holds the audio decoder's fields, and overrides the thinker's speaker.

        Unless `require_images` is set, images are left out while the image decoder has no worker.
        """
        queues = {"audio-decoder": _CodeQueue(), "image-decoder": _CodeQueue()}
        end, seconds, num_images = End(), 0.0, 0
        streams = (
            self._run_thinker(request, queues),
            self._decode_audio(queues["audio-decoder"], voice),
            self._decode_images(queues["image-decoder"], request, require_images),
        )
        async with aclosing(merge_streams(*streams)) as frames:
            async for frame in frames:
                if isinstance(frame, End):
                    end = frame
                    continue
                if isinstance(frame, Image):
                    frame.index, num_images = num_images, num_images + 1
                seconds += frame.seconds if isinstance(frame, Audio) else 0
                yield frame
        end.usage.audio_seconds = seconds or None
        yield end

    async def check_voice(self, voice: dict[str, Any]) -> list[Audio]:
        """Decode no units, which reveals a wrong voice before the thinker starts. Return the silence."""
        async with aclosing(call_stage(self._client, "audio-decoder", self._model, voice)) as frames:
            return [frame async for frame in frames if isinstance(frame, Audio)]

    async def _run_thinker(self, request: ChatRequest, queues: dict[str, _CodeQueue]) -> Frames:
        fields = request.model_dump() | {"codes": True}
        async with aclosing(call_stage(self._client, "thinker", self._model, fields)) as frames:
            async for frame in frames:
                if isinstance(frame, Codes):
                    queues[frame.stage].put_nowait(frame)
                else:
                    yield frame
        for queue in queues.values():
            queue.put_nowait(None)

    async def _decode_audio(self, queue: _CodeQueue, voice: dict[str, Any]) -> Frames:
        while first := await queue.get():
            has_speaker = voice.get("voice") or voice.get("ref_audio")
            fields = ({} if has_speaker else first.fields) | {
                key: value for key, value in voice.items() if value
            }
            speech = call_stage(
                self._client, "audio-decoder", self._model, fields, _read_code_block(first, queue)
            )
            async with aclosing(speech):
                async for frame in speech:
                    if isinstance(frame, Audio):
                        yield frame

    async def _decode_images(self, queue: _CodeQueue, request: ChatRequest, require_images: bool) -> Frames:
        settings = request.model_dump(include={"seed", *ImageDecodingFields.model_fields})
        while first := await queue.get():
            codes = [code async for chunk in _read_code_block(first, queue) for code in chunk]
            stream = call_stage(
                self._client, "image-decoder", self._model, first.fields | settings | {"codes": codes}
            )
            try:
                async with aclosing(stream):
                    async for frame in stream:
                        if not isinstance(frame, End):
                            yield frame
            except OmnibusError as error:
                if require_images or error.code != "no_worker":
                    raise


async def _read_code_block(first: Codes, queue: _CodeQueue) -> AsyncIterator[list[int]]:
    frame: Codes | None = first
    while frame:
        yield frame.codes
        frame = None if frame.last else await queue.get()
