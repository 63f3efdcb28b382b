"""The `pipeline` stage: a transcriber, a thinker and a speech model, called through the public client."""

import asyncio
import hashlib
from collections.abc import AsyncIterable
from contextlib import aclosing
from typing import Any, Literal

from cachetools import LRUCache
from pydantic import BaseModel, Field

from omnibus import Audio, Client, End, Text
from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.requests.chat import AudioPart, ChatRequest, SpeakingFields, TextPart
from omnibus_services.pipeline.calling import call
from omnibus_services.pipeline.merging import merged
from omnibus_services.pipeline.sentence_buffer import SentenceBuffer
from omnibus_services.runtime.service import Frames, NextInput, Service, refuse_more

# Each turn of a chat sends the recordings of the earlier ones again.
_REMEMBERED_TRANSCRIPTS = 1024


class Chain(BaseModel):
    """The model of each stage, and what a request gets that does not say."""

    transcriber: str | None = None
    thinker: str
    tts: str | None = None
    voice: str | None = None
    modalities: list[Literal["text", "audio"]] = Field(default=["text"], min_length=1)

    @property
    def models(self) -> dict[str, str]:
        """By stage."""
        return self.model_dump(include={"transcriber", "thinker", "tts"}, exclude_none=True)


class _SpeechCut(End):
    """The speech model ran on, and was stopped. The thinker's `End` has the usage."""


class Pipeline:
    stage = "pipeline"
    max_jobs = 64  # it only passes frames on, and the stages have queues of their own

    def __init__(self, chain: Chain, client: Client) -> None:
        self.capabilities: dict[str, Any] = chain.models
        self._chain = chain
        self._models = chain.models
        self._client = client
        self._transcripts: LRUCache[bytes, str] = LRUCache(_REMEMBERED_TRANSCRIPTS)

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = await asyncio.to_thread(ChatRequest.parse, fields)
        request.refuse_images()
        if request.recordings and not self._chain.transcriber:
            raise unsupported_field("messages", "This pipeline has no transcriber. Send text.")
        if "audio" in (request.modalities or ()) and not self._chain.tts:
            raise unsupported_field("modalities", "This pipeline has no speech model. Ask for text.")
        return self._answer(request)

    async def _answer(self, request: ChatRequest) -> Frames:
        speaks = self._chain.tts and request.wants("audio", by_default="audio" in self._chain.modalities)
        asked_aloud = any(isinstance(part, AudioPart) for part in request.messages[-1].content)
        # A full stop costs a speech model nothing, and shows a wrong voice before any text has gone out.
        trial = [self._call("tts", self._speech(request) | {"input": "."})] if speaks else []
        async with aclosing(merged(self._hear(request), *trial)) as frames:
            heard = [frame.text async for frame in frames if isinstance(frame, Text)]

        if asked_aloud and not request.messages[-1].as_text()["content"].strip():
            raise invalid_field("messages", "No speech was heard in the recording. Check the microphone.")

        dictation, end, seconds, cut = SentenceBuffer(), End(), 0.0, False
        speaking = [self._speak(request, dictation)] if speaks else []
        async with aclosing(merged(self._think(request, dictation), *speaking)) as frames:
            async for frame in frames:
                if isinstance(frame, _SpeechCut):
                    cut = True
                elif isinstance(frame, End):
                    end = frame
                else:
                    seconds += frame.seconds if isinstance(frame, Audio) else 0
                    yield frame
        end.finish_reason = "length" if cut else end.finish_reason
        end.usage.audio_seconds = seconds or None
        end.result = {"heard": heard} if heard else None
        yield end

    async def _hear(self, request: ChatRequest) -> Frames:
        """Puts each recording's words in its place, and yields them."""
        for parts in (message.content for message in request.messages):
            for index, part in enumerate(parts):
                if isinstance(part, AudioPart):
                    parts[index] = TextPart(text=(text := await self._transcript(part.input_audio.data)))
                    yield Text(text=text)

    async def _transcript(self, file: bytes) -> str:
        digest = (await asyncio.to_thread(hashlib.sha256, file)).digest()
        if (text := self._transcripts.get(digest)) is None:
            async with aclosing(self._call("transcriber", {"file": file})) as frames:
                text = "".join([frame.text async for frame in frames if isinstance(frame, Text)])
            self._transcripts[digest] = text
        return text

    async def _think(self, request: ChatRequest, dictation: SentenceBuffer) -> Frames:
        fields = request.model_dump(exclude=set(SpeakingFields.model_fields))
        async with aclosing(self._call("thinker", fields)) as frames:
            async for frame in frames:
                if isinstance(frame, Text):  # its reasoning and its tool calls are not in `text`
                    dictation.add(frame.text)
                yield frame
        dictation.finish()

    async def _speak(self, request: ChatRequest, dictation: SentenceBuffer) -> Frames:
        await dictation.begun.wait()  # until then, it needs no slot of the speech worker's
        if not dictation.is_empty:
            async with aclosing(
                self._call("tts", self._speech(request) | {"input": ""}, dictation.pieces())
            ) as frames:
                async for frame in frames:
                    if isinstance(frame, Audio):
                        yield frame
                    elif isinstance(frame, End) and frame.finish_reason == "length":
                        yield _SpeechCut()

    def _speech(self, request: ChatRequest) -> dict[str, Any]:
        fields = request.model_dump(
            include={"language", "instructions", "speed", "sample_rate", "dtype", "seed"}
        )
        voice = request.chosen_voice
        return fields | {"voice": self._chain.voice if voice in (None, "default") else voice}

    def _call(self, stage: str, fields: dict[str, Any], more: AsyncIterable[str] | None = None) -> Frames:
        return call(self._client, stage, self._models[stage], fields, more)


def serving(model: Any, client: Client) -> list[Service]:
    """What the registry asks of a stage. A stack file's chains need no family."""
    from omnibus_services.pipeline.omni_services import fan_out  # here, since every process reads stack files

    return fan_out(model, client)
