"""What every speech route shares: the fields, the defaults of each kind of client, and the call."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from pydantic import Field

from omnibus import Client, OmnibusError, SpeechRequest, Stream
from omnibus.audio import Encoding, Recording, record
from omnibus.errors import invalid_field
from omnibus.formats import FORMATS, AudioFormat, format_named
from omnibus.requests import Request, SpeechFields
from omnibus.voice_store import StoreUnavailableError, VoiceStore
from omnibus.voices import folded
from omnibus_gateway.catalog import Catalog, is_openai_model

OPENAI_PCM_RATE = 24_000
OPENAI_VOICES = {"alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"}
OPENAI_VOICES |= {"marin", "nova", "onyx", "sage", "shimmer", "verse"}


class _Reference(Request):
    audio_path: str
    text: str | None = None


class SpeechOrder(SpeechFields):
    ref_audio: str | list[str] | None = Field(
        default=None, description="A recording to clone, as a `data:` URI."
    )
    references: list[_Reference] | None = Field(
        default=None, max_length=1, description="`ref_audio` and `ref_text`."
    )
    model: str = Field(default="", description="Absent, or one of OpenAI's names: the default speech model.")
    response_format: str | None = Field(default=None, description=f"One of: {', '.join(FORMATS)}.")


@dataclass(frozen=True)
class Plan:
    asked_for: str
    model: str
    request: SpeechRequest
    format: AudioFormat
    chunked: bool  # unless the request says otherwise


class Speaker:
    def __init__(self, client: Client, catalog: Catalog) -> None:
        self._client = client
        self._catalog = catalog
        self._uploads = VoiceStore(client.broker, client.namespace)

    async def plan(self, order: SpeechOrder) -> Plan:
        """OpenAI's clients and vLLM-Omni's expect different defaults of format, pcm rate and chunking."""
        model = await self._catalog.speech_model(order.model)
        openai_voice = await self._is_openai_voice(order.voice, model)
        openai_style = openai_voice or is_openai_model(order.model)
        audio_format = format_named(order.response_format or ("mp3" if openai_style else "wav"))
        usual_rate = (
            OPENAI_PCM_RATE if openai_style and audio_format.name == "pcm" else audio_format.only_rate
        )
        if audio_format.only_rate and order.sample_rate not in (None, usual_rate):
            raise invalid_field(
                "sample_rate", f"{audio_format.name} is always {usual_rate} Hz. Leave this out."
            )

        request = SpeechRequest.model_construct(
            **{name: getattr(order, name) for name in SpeechFields.model_fields}
        )
        request.dtype = "int16"
        reference = order.references[0] if order.references else None
        request.ref_text = order.ref_text or (reference.text if reference else None)
        if uri := order.ref_audio or (reference and reference.audio_path):
            request.ref_audio = await asyncio.to_thread(_inline_audio, uri)
        request.sample_rate = order.sample_rate or usual_rate
        aliases = self._catalog.routing.voice_aliases
        request.voice = aliases.get((order.voice or "").lower(), None if openai_voice else order.voice)
        chunked = openai_style or audio_format.name not in ("wav", "flac")
        return Plan(order.model, model, request, audio_format, chunked)

    @asynccontextmanager
    async def encoding(self, plan: Plan) -> AsyncIterator[Encoding]:
        """The speech as it comes, once its first audio has."""
        async with self._frames(plan) as frames:
            encoding = Encoding(frames, plan.format.name)
            await encoding.start()
            yield encoding

    @asynccontextmanager
    async def _frames(self, plan: Plan) -> AsyncIterator[Stream]:
        try:
            async with self._client.run("tts", plan.model, plan.request) as frames:
                yield frames
        except OmnibusError as error:
            if error.code != "no_worker":
                raise
            raise await self._catalog.absence(plan.asked_for, plan.model) from None

    @asynccontextmanager
    async def recording(self, plan: Plan) -> AsyncIterator[Recording]:
        """The whole speech. Its caller has had nothing yet, so after a lost worker it starts again."""
        async with AsyncExitStack() as files:

            async def attempt() -> Recording:
                async with self._frames(plan) as frames:
                    return await files.enter_async_context(record(frames, plan.format.name))

            try:
                recording = await attempt()
            except OmnibusError as error:
                if error.code != "worker_lost" or not await self._catalog.has_worker("tts", plan.model):
                    raise
                recording = await attempt()
            yield recording

    async def _is_openai_voice(self, voice: str | None, model: str) -> bool:
        if voice is None or voice.lower() not in OPENAI_VOICES:
            return False
        card = await self._catalog.card("tts", model)
        if card and folded(voice) in map(folded, card.voices):
            return False
        with suppress(StoreUnavailableError):  # a broker without JetStream has no uploads
            return not await self._uploads.find(voice)
        return True


def _inline_audio(uri: str | list[str]) -> bytes:
    """The gateway opens no path and no URL that a caller names."""
    if isinstance(uri, list):
        if len(uri) != 1:
            raise invalid_field("ref_audio", "Send one recording.")
        return _inline_audio(uri[0])
    header, _, data = uri.partition(",")
    with suppress(ValueError):
        if header.startswith("data:") and header.endswith(";base64") and (audio := base64.b64decode(data)):
            return audio
    raise invalid_field("ref_audio", "Send the recording inline, as data:audio/wav;base64,...")
