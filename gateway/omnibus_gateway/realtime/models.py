"""Finds the models behind a session, and calls them."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from cachetools import LRUCache

from omnibus import ChatRequest, Frame, OmnibusError, Text
from omnibus.errors import unsupported_field, validate_fields
from omnibus.protocol.kinds import CHAT, SPEECH, THINKER, TRANSCRIPTION
from omnibus.transcripts import TranscriptionRequest
from omnibus_gateway.dispatch.calls import WorkerCall
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.speech_plan import OPENAI_VOICES, SpeechDispatcher, SpeechParams
from omnibus_gateway.realtime.input_buffer import to_wav
from omnibus_gateway.realtime.items import Item
from omnibus_gateway.realtime.live_transcript import Segments
from omnibus_gateway.realtime.prompt import thinker_fields
from omnibus_gateway.realtime.settings import Settings, Transcription

# The instructions before this mark tell a chat model to read aloud; only the rest describe the style.
_STYLE_MARK = "Delivery instructions: "
_MAX_CONCURRENT_TRANSCRIPTIONS = 4  # A recording that is sent at once must not fill a worker's queue.
_MAX_KNOWN_MODELS = 8
_CHECK_SECONDS = 5.0
_SILENCE = to_wav(bytes(1600), 8000)
_CHAT_OR_SPEECH = replace(CHAT, stages=(*CHAT.stages, *SPEECH.stages))


@dataclass(frozen=True)
class ChatModel:
    name: str
    reloads: int  # The stack had been reloaded this often when the cards were read.
    is_omni: bool  # It takes recordings and images itself.
    transcriber: str  # This is empty for the stack's default one.
    tts: str | None
    times_words: bool
    parts: tuple[str, ...]  # A turn calls these models, this one included.
    thinker: dict[str, Any]  # These capabilities are empty for a thinker that forwards to another server.


class Models:
    def __init__(self, dispatcher: SpeechDispatcher, catalog: Catalog) -> None:
        self._dispatcher = dispatcher
        self._catalog = catalog
        # A call goes on while a worker is replaced, so it keeps what it has learned from the cards.
        self._known: LRUCache[str, ChatModel] = LRUCache(_MAX_KNOWN_MODELS)
        self._transcribing = asyncio.Semaphore(_MAX_CONCURRENT_TRANSCRIPTIONS)

    def known(self, settings: Settings) -> ChatModel | None:
        return self._known.get(settings.model) if settings.type == "realtime" else None

    async def find_chat_model(self, settings: Settings) -> ChatModel:
        known = self._known.get(settings.model)
        if not known or known.reloads != self._catalog.routing.reloads:
            self._known[settings.model] = await self._describe(settings.model)
        return self._known[settings.model]

    async def wake(self, model: ChatModel) -> None:
        await self._catalog.wake(model.parts)

    async def is_speech_model(self, settings: Settings) -> bool:
        """Return whether the session names a speech model, or one that is not known to chat."""
        if not settings.model or SPEECH.is_openai_name(settings.model):
            return True
        name = await self._catalog.resolve_model(SPEECH, settings.model)
        return bool(await self._catalog.find_card(SPEECH, name)) or not await self._catalog.find_card(
            CHAT, name
        )

    async def check_update(self, old: Settings, new: Settings) -> None:
        """Refuse at once what would otherwise fail every turn. A worker that is down refuses nothing."""
        if new.model != old.model:
            await _raise_refusal(self._check_name(new.model))
        if new.transcription and new.transcription != old.transcription:
            await _raise_refusal(self.transcribe(new, _SILENCE))
        if new.audio.output.voice not in (old.audio.output.voice, *OPENAI_VOICES):
            await _raise_refusal(self._check_voice(new))
        await self.check_tools(new)

    async def check_tools(self, settings: Settings) -> None:
        if settings.tools and settings.tool_choice != "none":
            thinker = (await self.find_chat_model(settings)).thinker
            if thinker and not thinker.get("tools"):
                problem = "This thinker cannot call tools. Leave them out, or serve another with --thinker."
                raise unsupported_field("tools", problem)
            if thinker and settings.tool_choice != "auto":
                raise unsupported_field("tool_choice", "A call cannot be forced. Set it to auto or none.")

    async def transcribe(self, settings: Settings, file: bytes) -> Segments:
        asked = settings.transcription or Transcription()
        chat_model = self.known(settings) and await self.find_chat_model(settings)
        name = asked.model
        if chat_model and chat_model.transcriber and (not name or TRANSCRIPTION.is_openai_name(name)):
            name = chat_model.transcriber
        request = validate_fields(TranscriptionRequest, {"file": file, **asked.request_fields})
        call = WorkerCall(
            TRANSCRIPTION, name, await self._catalog.resolve_model(TRANSCRIPTION, name), request
        )
        async with self._transcribing:
            return await self._dispatcher.collect_response(call, _collect_segments)

    async def chat(
        self, settings: Settings, items: list[Item], conversation_id: str | None
    ) -> AsyncGenerator[Frame, None]:
        model = await self.find_chat_model(settings)
        fields = thinker_fields(settings, items) | {
            "modalities": ["text"],
            "conversation_id": conversation_id,
        }
        if settings.speaks:
            if not model.tts:
                problem = f"{model.name} has no speech. Set this to text, or talk to a pipeline."
                raise unsupported_field("output_modalities", problem)
            output = settings.audio.output
            is_openai = await self._dispatcher.is_openai_voice(output.voice, model.tts)
            fields |= {
                "modalities": ["text", "audio"],
                "voice": self._dispatcher.resolve_voice(output.voice, is_openai),
                "speed": output.speed,
                "sample_rate": output.format.sample_rate,
                "dtype": "int16",
                "word_timestamps": model.times_words,
            }
        request = await asyncio.to_thread(ChatRequest.parse, fields)
        async with self._dispatcher.open_stream(
            WorkerCall(CHAT, settings.model, model.name, request)
        ) as frames:
            async for frame in frames:
                yield frame

    async def read_aloud(self, settings: Settings, text: str) -> AsyncGenerator[Frame, None]:
        output = settings.audio.output
        fields = {
            "model": settings.model,
            "input": text,
            "voice": output.voice,
            "speed": output.speed,
            "instructions": settings.instructions.partition(_STYLE_MARK)[2] or None,
            "response_format": output.format.encoding.name,
            "sample_rate": output.format.sample_rate,
        }
        plan = await self._dispatcher.plan(validate_fields(SpeechParams, fields))
        async with self._dispatcher.open_stream(plan) as frames:
            yield Text(text=text)
            async for frame in frames:
                yield frame

    async def _check_name(self, name: str) -> None:
        is_openai = CHAT.is_openai_name(name) or SPEECH.is_openai_name(name)
        if name and not is_openai and not await self._catalog.knows_name(name):
            raise await self._catalog.explain_no_worker(_CHAT_OR_SPEECH, name, name)

    async def _check_voice(self, settings: Settings) -> None:
        """A full stop costs a speech model nothing."""
        if not await self.is_speech_model(settings):
            if not (tts := (await self.find_chat_model(settings)).tts):
                return
            settings = settings.model_copy(update={"model": tts})
        async with aclosing(self.read_aloud(settings, ".")) as frames:
            await anext(frames)

    async def _describe(self, requested: str) -> ChatModel:
        reloads, name = self._catalog.routing.reloads, await self._catalog.resolve_model(CHAT, requested)
        if not (card := await self._catalog.find_card(CHAT, name)):
            raise await self._catalog.explain_no_worker(CHAT, requested, name)
        is_omni = len(card.stages) > 1
        tts = name if is_omni else card.capabilities.get("tts")
        speech = await self._catalog.find_card(SPEECH, tts) if tts else None
        thinker = await self._catalog.find_card(THINKER, card.capabilities.get("thinker", name))
        return ChatModel(
            name=name,
            reloads=reloads,
            is_omni=is_omni,
            transcriber=card.capabilities.get("transcriber", ""),
            tts=tts,
            parts=(name, *filter(None, map(card.capabilities.get, ("transcriber", "thinker", "tts")))),
            times_words=bool(speech and speech.capabilities.get("times_words")),
            thinker=thinker.capabilities if thinker else {},
        )


async def _raise_refusal(check: Awaitable[object]) -> None:
    """A worker refuses a request without queueing it, so one that is slow to answer has accepted it."""
    try:
        await asyncio.wait_for(check, _CHECK_SECONDS)
    except TimeoutError:
        pass
    except OmnibusError as error:
        if error.status in (400, 404):
            raise


async def _collect_segments(frames: AsyncIterator[Frame]) -> Segments:
    texts = [frame async for frame in frames if isinstance(frame, Text)]
    return [{"start": 0, "end": 0, **(text.segments or [{}])[0], "text": text.text} for text in texts]
