"""Implements the `pipeline` stage, which chains a transcriber, a thinker and a TTS model through the public
client.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterable
from contextlib import aclosing
from typing import Any, Literal

from cachetools import LRUCache
from pydantic import BaseModel, Field

from omnibus import Audio, Client, End, Text
from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.requests.chat import AudioPart, ChatRequest, SpeechOutputFields, TextPart
from omnibus_services.pipeline.sentence_buffer import SentenceBuffer
from omnibus_services.pipeline.stage_call import call_stage
from omnibus_services.runtime.merge import merge_streams
from omnibus_services.runtime.service import Frames, NextInput, Service, refuse_more

# Each turn of a chat sends the recordings of the earlier ones again.
_TRANSCRIPT_CACHE_SIZE = 1024


class PipelineConfig(BaseModel):
    """Names the model of each stage, and the defaults for a request."""

    transcriber: str | None = None
    thinker: str
    tts: str | None = None
    voice: str | None = None
    modalities: list[Literal["text", "audio"]] = Field(default=["text"], min_length=1)

    @property
    def models(self) -> dict[str, str]:
        """Map each stage to its model."""
        return self.model_dump(include={"transcriber", "thinker", "tts"}, exclude_none=True)


class _SpeechTruncated(End):
    """Marks that the TTS model reached its length limit. The thinker's `End` has the usage."""


class PipelineStage:
    stage = "pipeline"
    max_jobs = 64  # This stage only relays frames, and the others have their own queues.

    def __init__(self, chain: PipelineConfig, client: Client) -> None:
        self.capabilities: dict[str, Any] = chain.models
        self._chain = chain
        self._models = chain.models
        self._client = client
        self._transcripts: LRUCache[bytes, str] = LRUCache(_TRANSCRIPT_CACHE_SIZE)

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = await asyncio.to_thread(ChatRequest.parse, fields)
        request.refuse_images()
        if request.audio_parts and not self._chain.transcriber:
            raise unsupported_field("messages", "This pipeline has no transcriber. Send text.")
        if "audio" in (request.modalities or ()) and not self._chain.tts:
            raise unsupported_field("modalities", "This pipeline has no speech model. Ask for text.")
        return self._answer(request)

    async def _answer(self, request: ChatRequest) -> Frames:
        wants_audio = self._chain.tts and request.wants("audio", by_default="audio" in self._chain.modalities)
        ends_with_audio = any(isinstance(part, AudioPart) for part in request.messages[-1].content)
        # A full stop costs a TTS model nothing, and reveals a wrong voice before any text has been sent.
        voice_check = (
            [self._call("tts", self._speech_fields(request) | {"input": "."})] if wants_audio else []
        )
        async with aclosing(merge_streams(self._transcribe_recordings(request), *voice_check)) as frames:
            transcripts = [frame.text async for frame in frames if isinstance(frame, Text)]

        if ends_with_audio and not request.messages[-1].to_text_message()["content"].strip():
            raise invalid_field("messages", "No speech was heard in the recording. Check the microphone.")

        sentences, end, seconds, truncated = SentenceBuffer(), End(), 0.0, False
        tts_streams = [self._run_tts(request, sentences)] if wants_audio else []
        async with aclosing(merge_streams(self._run_thinker(request, sentences), *tts_streams)) as frames:
            async for frame in frames:
                if isinstance(frame, _SpeechTruncated):
                    truncated = True
                elif isinstance(frame, End):
                    end = frame
                else:
                    seconds += frame.seconds if isinstance(frame, Audio) else 0
                    yield frame
        end.finish_reason = "length" if truncated else end.finish_reason
        end.usage.audio_seconds = seconds or None
        end.result = {"heard": transcripts} if transcripts else None
        yield end

    async def _transcribe_recordings(self, request: ChatRequest) -> Frames:
        """Replace each recording in the request with its transcript, and yield the transcripts."""
        for parts in (message.content for message in request.messages):
            for index, part in enumerate(parts):
                if isinstance(part, AudioPart):
                    parts[index] = TextPart(text=(text := await self._transcribe(part.input_audio.data)))
                    yield Text(text=text)

    async def _transcribe(self, file: bytes) -> str:
        digest = (await asyncio.to_thread(hashlib.sha256, file)).digest()
        if (text := self._transcripts.get(digest)) is None:
            async with aclosing(self._call("transcriber", {"file": file})) as frames:
                text = "".join([frame.text async for frame in frames if isinstance(frame, Text)])
            self._transcripts[digest] = text
        return text

    async def _run_thinker(self, request: ChatRequest, sentences: SentenceBuffer) -> Frames:
        fields = request.model_dump(exclude=set(SpeechOutputFields.model_fields))
        async with aclosing(self._call("thinker", fields)) as frames:
            async for frame in frames:
                # Reasoning and tool calls are not in `text`, so they are not spoken.
                if isinstance(frame, Text):
                    sentences.add(frame.text)
                yield frame
        sentences.finish()

    async def _run_tts(self, request: ChatRequest, sentences: SentenceBuffer) -> Frames:
        # Take no admission slot on the TTS worker until there is text.
        await sentences.ready.wait()
        if not sentences.is_empty:
            fields = self._speech_fields(request) | {"input": "", "word_timestamps": request.word_timestamps}
            async with aclosing(self._call("tts", fields, sentences.pieces())) as frames:
                async for frame in frames:
                    if isinstance(frame, Audio):
                        yield frame
                    elif isinstance(frame, Text):
                        yield Text(text="", words=frame.words)  # The thinker has sent the text itself.
                    elif isinstance(frame, End) and frame.finish_reason == "length":
                        yield _SpeechTruncated()

    def _speech_fields(self, request: ChatRequest) -> dict[str, Any]:
        fields = request.model_dump(
            include={"language", "instructions", "speed", "sample_rate", "dtype", "seed"}
        )
        voice = request.chosen_voice
        return fields | {"voice": self._chain.voice if voice in (None, "default") else voice}

    def _call(self, stage: str, fields: dict[str, Any], more: AsyncIterable[str] | None = None) -> Frames:
        return call_stage(self._client, stage, self._models[stage], fields, more)


def create_service(model: Any, client: Client) -> list[Service]:
    """Build an omni family's services for the registry. A stack file's pipelines need no family."""
    # The import is late because every process imports this module to read stack files.
    from omnibus_services.pipeline.omni_services import omni_services

    return omni_services(model, client)
